"""How the classes or findings are spread over the sites, and whether the site alone gives them away."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from chestlab.datamodules.label_kinds import LabelKind
from chestlab.datamodules.samples import class_key, natural_order
from chestlab.errors import some_of

# The site is reported if it alone gets this share of the way from chance to a perfect score: 70% for two classes.
_TELLING = 0.4
_FEWEST = 10  # images of each class, for a score to mean anything


def sites_of(rows: pd.DataFrame) -> pd.Series:
    """Return the site of each of `rows`, with one spelling for each site. An unknown site is an empty string."""
    return rows["source"].groupby(rows["source"].map(class_key)).transform("first")


def classes_by_site(rows: pd.DataFrame, labels: LabelKind) -> pd.DataFrame:
    """Count the images in `rows`, with a row for each site and a column for each class or finding.

    `labels` says how to read their labels. The count is NA for a finding that a site never labels.
    """
    counts = labels.indicators(rows["label"]).groupby(sites_of(rows)).sum(min_count=1)
    return counts.loc[sorted(counts.index, key=natural_order)].astype("Int64")


def site_gives_away(rows: pd.DataFrame, labels: LabelKind) -> list[str]:
    """Return warnings if the site of `rows` predicts their labels, which are of the kind `labels`."""
    rows = rows[(rows["source"] != "") & (rows["label"] != "")]
    sites = sites_of(rows)
    if sites.nunique() < 2:
        return []
    if not labels.are_classes:
        return _of_each_question(sites, labels.indicators(rows["label"]), labels.noun)
    counts = pd.crosstab(sites, rows["label"])
    own = {str(site): {str(name): n for name, n in row.items() if n} for site, row in counts.iterrows()}
    sentences = _classes_with_own_sources(list(counts.columns), own)
    if (score := _telling_score(counts)) is not None:
        sentences.insert(
            0,
            f"The site gives the class away: it alone scores a balanced accuracy of {score:.0%}, against "
            f"{1 / counts.shape[1]:.0%} by chance. A model can learn the site in place of the disease.",
        )
    return sentences


def _classes_with_own_sources(classes: Collection[str], sources: dict[str, dict[str, int]]) -> list[str]:
    """Return a warning for each of `classes` that comes only from sites which have no other class.

    `sources` holds each site's image counts by class.
    """
    if len(classes) < 2:
        return []
    sentences = []
    for name in classes:
        own = [counts for counts in sources.values() if name in counts]
        if own and len(own) < len(sources) and all(len(counts) == 1 for counts in own):
            sentences.append(
                f"{name} shares no source with another class, so a model can learn the source in its place."
            )
    return sentences


def _of_each_question(sites: pd.Series, answers: pd.DataFrame, noun: str) -> list[str]:
    told = []
    for name, truth in answers.items():
        known = truth.notna()
        if (score := _telling_score(pd.crosstab(sites[known], truth[known]))) is not None:
            told.append(f"{name} ({score:.0%})")
    if not told:
        return []
    return [
        f"The site gives {noun} away: it alone scores a balanced accuracy far above 50% for {some_of(told, 8)}. "
        "A model can learn the site in place of the disease."
    ]


def _telling_score(table: pd.DataFrame) -> float | None:
    """The balanced accuracy of guessing a class from the other images of the same site, or None if it is low.

    Each image is left out of its own guess, or else sites with one image each would score 100%.
    """
    counts = table.to_numpy(float)
    totals, classes = counts.sum(axis=0), counts.shape[1]
    if classes < 2 or totals.max() < _FEWEST:
        return None
    recalls = []
    for label in range(classes):
        shares = (counts - np.eye(classes)[label]).clip(0) / totals
        is_guessed = shares[:, label] > np.delete(shares, label, axis=1).max(axis=1)
        recalls.append(counts[is_guessed, label].sum() / totals[label])
    score, chance = float(np.mean(recalls)), 1 / classes
    noise = 2 * np.sqrt((0.25 / totals).sum()) / classes  # two standard errors, at most
    return score if score >= chance + max(_TELLING * (1 - chance), noise) else None
