"""What the figures amount to, in words, and what speaks against trusting them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from chestlab.datamodules.audit.checks import count, count_by_class
from chestlab.datamodules.audit.findings import classes_with_own_sources
from chestlab.datamodules.audit.shortcuts import BASELINES, site
from chestlab.datamodules.patient_ids import patient_key
from chestlab.datamodules.splits import Split
from chestlab.errors import Concern
from chestlab.experiments.evaluation.intervals import paired_difference
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.results import Accuracy, Members, Results

_SHORTCUTS = {
    "thumbnail_lookup": "the nearest thumbnail",
    "border": "the image border",
    "file_properties": "file size and format",
    "site": "the site",
}


def shortcut_predictions(split: Split, model: Predictions) -> dict[str, Predictions]:
    """What the audit's baselines predict on the model's own split."""
    train, test = split.part("train"), split.part("test")
    baselines = BASELINES | ({"site": site} if train.rows["source"].nunique() > 1 else {})
    guesses = {name: np.searchsorted(model.classes, baseline(train, test)) for name, baseline in baselines.items()}
    one_hot = np.eye(len(model.classes))
    return {name: replace(model, predicted=guess, probability=one_hot[guess]) for name, guess in guesses.items()}


def members_of(rows: pd.DataFrame) -> dict[str, Members]:
    ids = rows["patient"].mask(rows["patient"] == "", rows["header_patient"]).map(patient_key)
    parts = {name: rows[rows["split"] == name] for name in ("train", "val", "test", "unused")}
    return {
        name: Members(
            images=len(part),
            groups=part["group"].nunique(),
            patients=len(set(ids[part.index]) - {""}),
            by_class=count(part["label"]),
            by_site=count(part["source"]),
        )
        for name, part in parts.items()
        if len(part)
    }


def with_verdict(
    results: Results, rows: pd.DataFrame, model: Predictions, shortcuts: Mapping[str, Predictions], notices: list[str]
) -> Results:
    """`rows` are all the pictures, with their split."""
    chance = 1 / len(set(model.label))
    verdict = [_against_chance(results, chance), *_against_shortcuts(results, model, shortcuts, chance)]
    verdict += classes_with_own_sources(set(rows["label"]), count_by_class(rows, "source"))
    if results.split == "random":
        verdict.append("The split is random, so a patient can be on both sides, which inflates every figure.")
    if results.positive is None:
        verdict.append(
            "The names do not say which class is the positive one, so each is reported, and there is no operating "
            "point. To choose: --evaluation.positive CLASS"
        )
    verdict += [notice for notice in notices if isinstance(notice, Concern)]
    return results.model_copy(update={"verdict": verdict, "members": members_of(rows)})


def _against_chance(results: Results, chance: float) -> str:
    if chance == 1:
        return "The test set has only one class, so it cannot tell whether the model beats chance."
    low, high = _interval(results.test)
    outcome = "beats" if low > chance else "is worse than" if high < chance else "cannot be told from"
    figure = f"{results.test.balanced_accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f})"
    return f"The model {outcome} chance: its balanced accuracy is {figure}, against {chance:.1%}."


def _against_shortcuts(
    results: Results, model: Predictions, shortcuts: Mapping[str, Predictions], chance: float
) -> Iterator[str]:
    outcomes: dict[str, list[str]] = {}
    scores = results.shortcuts or {}
    for name, shortcut in shortcuts.items():
        value, low, high = paired_difference(shortcut, model)["balanced_accuracy"] or (0, 0, 0)
        unclear = "does not beat" if value <= 0 else "cannot be shown to beat"
        outcome = "beats" if low > 0 else "loses to" if high < 0 else unclear
        outcomes.setdefault(outcome, []).append(f"{_SHORTCUTS[name]} ({scores[name].balanced_accuracy:.1%})")
    for outcome in ("loses to", "does not beat", "cannot be shown to beat", "beats"):
        if names := outcomes.get(outcome):
            yield f"It {outcome} the shortcut baseline{'s' * (len(names) > 1)} of {', '.join(names)}."
    if telling := [_SHORTCUTS[name] for name in shortcuts if _interval(scores[name])[0] > chance]:
        yield f"A model can beat chance here without looking at the lungs, from {', '.join(telling)} alone."


def _interval(scores: Accuracy) -> tuple[float, float]:
    return scores.intervals["balanced_accuracy"] or (0, 1)
