"""Splitting the sets of a pretraining run, and choosing the sites that its probe is scored on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.datamodules.findings import NO_FINDING, parts_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.samples import class_key
from chestlab.datamodules.splits.groups import Groups
from chestlab.datamodules.splits.settings import SplitSettings
from chestlab.datamodules.splits.splitting import Split, divide_images
from chestlab.errors import ChestlabError, did_you_mean, some_of

HEALTHY, ILL = "healthy", "ill"
_MOST_AT_HELD_OUT_SITE, _MOST_AT_OTHER_SITE, _MOST_SITES = 400, 200, 20
_FEWEST_OF_CLASS, _FEWEST_SITES_TO_SPARE_ONE = 20, 3
_MOST_SPARED = 0.15  # a site that is held out unasked has at most this share of the labelled images


def split_for_pretraining(
    images: ImageSet, groups: Groups, settings: SplitSettings, seed: int, probe_sites: Sequence[str] | None
) -> tuple[Split, ImageSet | None]:
    """Split the images, and choose those of the probe.

    Images without labels are all trained on, unless their set comes with a split or they show a held-out patient.

    Args:
        images: The images, joined from described sets. Those without labels have the label "".
        groups: The groups of `images`.
        settings: The shares of the labelled images for validation and testing.
        seed: The seed of the split.
        probe_sites: The sites that are not trained on. None chooses a small one, if there are three or more.

    Returns:
        The split, and the probe's images or None if no site has two classes. The probe's images are part of the
        validation set. They are labelled healthy or ill where their set allows it, and have a column `held_out`.

    Raises:
        ChestlabError: If a named site does not exist, has only one class, or nothing is left to train on.
    """
    split = divide_images(_without_strata(images), settings, seed, groups)
    rows = split.images.rows.assign(label=images.rows["label"], probe_label=healthy_or_ill(images))
    is_free = ((rows["label"] == "") & (images.rows["split"] == "")).groupby(rows["group"]).transform("all")
    rows["split"] = rows["split"].mask(is_free, "train")

    sites, notices = _held_out_sites(rows, probe_sites), list(split.notices)
    held_out = rows["source"].isin(sites)
    if sites:
        is_given_test = held_out & (images.rows["split"] == "test")  # stays unseen, for a later run to test on
        rows["split"] = rows["split"].mask(held_out.groupby(rows["group"]).transform("any"), "unused")
        rows.loc[_some_of_each_site(rows[held_out & ~is_given_test], _MOST_AT_HELD_OUT_SITE), "split"] = "val"
        notices.append(
            f"Not trained on, so that the probe can score a new hospital: {some_of(sites)}. "
            "--split.probe_sites names other sites, and '[]' trains on all."
        )
    if not (rows["split"] == "train").any():
        raise ChestlabError("--split.probe_sites leaves no image to train on.")

    others = _some_of_each_site(rows[(rows["split"] == "val") & ~held_out], _MOST_AT_OTHER_SITE)
    in_probe = (held_out & (rows["split"] == "val")) | rows.index.isin(others)
    whole = replace(images, rows=rows.drop(columns="probe_label"))
    probe = whole.assign(label=rows["probe_label"], held_out=held_out if sites else True).where(in_probe)
    can_score = bool((probe.rows.groupby("source")["label"].nunique() > 1).any())
    return replace(split, images=whole, notices=notices), probe if can_score else None


def healthy_or_ill(images: ImageSet) -> pd.Series:
    """Return the label of each of `images` as `HEALTHY` or `ILL`, which all sets have in common.

    A set without a healthy class keeps its own classes. The label is "" where it is not known.
    """
    labels = images.rows["label"].copy()
    for table, is_own in images.each_set():
        own = sorted(set(labels[is_own]) - {""})
        if table.findings:
            new = {label: HEALTHY if label == NO_FINDING else ILL if parts_of(label)[0] else "" for label in own}
        elif table.number:
            new = dict.fromkeys(own, "")
        else:
            healthy = [label for label in own if sounds_healthy(label, own)]
            if len(healthy) > 1:  # such as `normal` beside `non_covid`, which is another disease
                healthy = [label for label in healthy if not label.casefold().startswith(("non", "not"))]
            new = {label: HEALTHY if label in healthy else ILL if healthy else label for label in own}
        labels[is_own] = labels[is_own].map(new | {"": ""})
    return labels


def _without_strata(images: ImageSet) -> ImageSet:
    """A rare class of one set need not be in every split, so the split is not stratified by label."""
    return images.assign(label="images")


def _held_out_sites(rows: pd.DataFrame, named: Sequence[str] | None) -> list[str]:
    counts = pd.crosstab(rows["source"], rows["probe_label"]).drop(columns="", errors="ignore")
    if named is None:
        labelled = counts[(counts > 0).sum(axis=1) > 1]
        is_small = labelled.sum(axis=1) <= _MOST_SPARED * counts.to_numpy().sum()
        suitable = labelled[is_small & ((labelled >= _FEWEST_OF_CLASS).sum(axis=1) > 1)]
        can_spare = len(labelled) >= _FEWEST_SITES_TO_SPARE_ONE and len(suitable)
        return [suitable.sum(axis=1).idxmin()] if can_spare else []
    known = {class_key(site): site for site in counts.index}
    for name in named:
        if class_key(name) not in known:
            raise ChestlabError(
                f"--split.probe_sites names '{name}', but the sites are {some_of(counts.index, 25)}."
                + did_you_mean(name, list(counts.index))
            )
        if (counts.loc[known[class_key(name)]] > 0).sum() < 2:
            raise ChestlabError(f"The probe cannot be scored at {name}, because that site does not have two classes.")
    return [known[class_key(name)] for name in named]


def _some_of_each_site(rows: pd.DataFrame, most: int) -> pd.Index:
    """Up to `most` labelled rows of each of the largest sites, in equal shares of its classes where it has enough."""
    rows = rows[rows["probe_label"] != ""]
    rows = rows[rows["source"].isin(rows["source"].value_counts().index[:_MOST_SITES])]
    shuffled = rows.iloc[np.random.default_rng(0).permutation(len(rows))]
    turn = shuffled.groupby(["source", "probe_label"]).cumcount()
    return shuffled.loc[turn.sort_values(kind="stable").index].groupby("source").head(most).index
