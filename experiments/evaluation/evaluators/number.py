"""Scoring a model that predicts a number."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import subgroups
from chestlab.datamodules.audit.shortcuts import Baseline
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.sets import Data, find_sets
from chestlab.experiments.evaluation.evaluator import Evaluator, Folds, OtherLabels
from chestlab.experiments.metrics.number_predictions import NumberPredictions
from chestlab.experiments.metrics.number_verdict import verdict_on_number
from chestlab.experiments.metrics.results import NumberResults
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.model.target import Answers
from chestlab.experiments.model.targets.number import Number
from chestlab.validation import validate


class NumberEvaluator(Evaluator[NumberPredictions]):
    """The `Evaluator` for a number."""

    kind = Number.kind

    def predictions(self, card: ModelCard, answers: Answers, images: ImageSet) -> NumberPredictions:
        rows, given = images.rows, {name: getattr(answers, name).numpy() for name in card.target.answer_columns}
        label, group = card.target.encode(rows["label"]), rows.get("group", rows["id"]).to_numpy()
        return NumberPredictions(card.classes, label, group=group, **given).of_images(images)

    def decision_settings(self, held_out: NumberPredictions, sensitivity: float) -> dict[str, Any]:
        """Choose the half-width of the prediction interval from the held-out errors.

        An ensemble has no held-out images, so each member's errors on its own are used. The ensemble's errors are
        smaller than its members' on average, so the interval is slightly too wide.
        """
        return {"margin": held_out.conformal_margin()}

    def read_labels(
        self, card: ModelCard, data: Data, selection: Selection, mapping: Mapping[str, list[str]]
    ) -> OtherLabels:
        settings = selection.model_dump() | {"target": "number", "map": selection.map | dict(mapping)}
        table = find_sets(data, validate(Selection, settings))
        return OtherLabels(table, table)

    def guessed_by(
        self, baseline: Baseline, folds: Folds, model: NumberPredictions, order: np.ndarray
    ) -> NumberPredictions:
        return model.but(predicted=np.concatenate([baseline(*fold) for fold in folds]).astype(float)[order])

    def results(
        self,
        predictions: NumberPredictions,
        images: ImageSet,
        card: ModelCard,
        shortcuts: Mapping[str, NumberPredictions],
        by: list[str],
        facts: dict[str, Any],
    ) -> NumberResults:
        """Score the predictions, also by bins of the true value, because a model pulls them towards the mean."""
        scored = pd.Index(images.rows["id"]).get_indexer(predictions.column("id"))
        bands = subgroups(images.rows["label"])[scored].remove_unused_categories()
        by_value = {band: predictions.at(np.flatnonzero(bands == band)).scores() for band in bands.categories}
        blocks: dict[str, Any] = {
            "by": (facts["by"] or {}) | {f"true {card.classes[0]}": by_value},
            "shortcuts": {name: _errors_of(one) for name, one in shortcuts.items()} or None,
        }
        results = NumberResults(**facts | blocks)
        return results.model_copy(update={"verdict": verdict_on_number(results, predictions, shortcuts)})


def _errors_of(shortcut: NumberPredictions) -> dict[str, Any]:
    scores, kept = shortcut.scores(), ("mae", "rmse")
    return {name: getattr(scores, name) for name in kept} | {
        "intervals": {name: scores.intervals[name] for name in kept}
    }
