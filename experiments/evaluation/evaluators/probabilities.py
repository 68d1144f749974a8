"""The scoring that classes and findings share, because both are predicted as probabilities."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.evaluation.evaluator import Evaluator
from chestlab.experiments.metrics.classification import calibration_figures
from chestlab.experiments.metrics.intervals import summarise
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.model.target import Answers, Target

P = TypeVar("P", bound=Predictions)


class ProbabilityEvaluator(Evaluator[P]):
    """The base of the evaluators for classes and for findings."""

    predictions_type: type[P]

    def predictions(self, card: ModelCard, answers: Answers, images: ImageSet) -> P:
        target, rows = card.target, images.rows
        return self.predictions_type(
            target.classes,
            target.positive,
            target.encode(rows["label"]),
            answers.predicted.numpy(),
            answers.probabilities.numpy(),
            rows.get("group", rows["id"]).to_numpy(),
            tree=target.tree,
            threshold=np.full(answers.predicted.shape, card.threshold) if target.threshold_columns else None,
            by_threshold=card.rule == "threshold",
        ).of_images(images)

    def of_parts(
        self, target: Target, predictions: P, outputs: list[np.ndarray], without_head: list[np.ndarray] | None
    ) -> dict[str, Any]:
        if without_head is None:
            return {}
        probability, predicted = target.decision()([torch.tensor(one).double() for one in without_head])
        alone = replace(predictions, predicted=predicted.numpy(), probability=probability.numpy())
        return {"network": alone.scores()}

    @staticmethod
    def _common_blocks(predictions: P, shortcuts: Mapping[str, P]) -> dict[str, Any]:
        return {
            "positive": predictions.positive,
            "confusion": predictions.for_scoring().confusion.tolist(),
            "calibration": summarise(predictions, calibration_figures),
            "shortcuts": {name: _accuracy(one) for name, one in shortcuts.items()} or None,
        }


def operating_point(called: Predictions, threshold: float | list[float], card: ModelCard) -> dict[str, Any]:
    """Return the scores of the predictions `called` at a `threshold`, with the target sensitivity from `card`."""
    return {"threshold": threshold, "target_sensitivity": card.sensitivity} | summarise(called)


def _accuracy(predictions: Predictions) -> dict[str, Any]:
    block, kept = summarise(predictions), ("accuracy", "balanced_accuracy")
    return {key: block[key] for key in kept} | {"intervals": {key: block["intervals"][key] for key in kept}}
