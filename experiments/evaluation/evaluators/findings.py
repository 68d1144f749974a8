"""Scoring a model that predicts several findings for each sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chestlab.datamodules.audit.shortcuts import Baseline
from chestlab.datamodules.findings import truth_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.sets import Data
from chestlab.experiments.evaluation.evaluator import Folds, OtherLabels, scores_by_subgroup
from chestlab.experiments.evaluation.evaluators.probabilities import ProbabilityEvaluator, operating_point
from chestlab.experiments.evaluation.other_set import find_findings, with_findings_of
from chestlab.experiments.metrics.classification import threshold_for
from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.intervals import summarise
from chestlab.experiments.metrics.results import Results
from chestlab.experiments.metrics.verdict import verdict_on_findings
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.model.targets.findings import Findings


class FindingEvaluator(ProbabilityEvaluator[FindingPredictions]):
    """The `Evaluator` for findings. Each finding has its own threshold and scores."""

    kind = Findings.kind
    predictions_type = FindingPredictions

    def decision_settings(self, held_out: FindingPredictions, sensitivity: float) -> dict[str, Any]:
        """Choose a threshold for each finding. One that is too rare for that gets 0.5."""
        each = {name: threshold_for(one, sensitivity) for name, one in held_out.each_against_the_rest().items()}
        return {"threshold": [each.get(name, 0.5) for name in held_out.classes], "sensitivity": sensitivity}

    def read_labels(
        self, card: ModelCard, data: Data, selection: Selection, mapping: Mapping[str, list[str]]
    ) -> OtherLabels:
        listed = find_findings(data, selection)
        return OtherLabels(listed, with_findings_of(listed, card.classes, mapping))

    def guessed_by(
        self, baseline: Baseline, folds: Folds, model: FindingPredictions, order: np.ndarray
    ) -> FindingPredictions:
        scored = model.scored_findings

        def guess(train: ImageSet, test: ImageSet, name: str) -> np.ndarray:
            truth = truth_of(train.rows["label"], [name])[:, 0]
            if name not in scored or not (truth >= 0).any():
                return np.zeros(len(test), int)
            return baseline(train.assign(label=truth.astype(str)).where(truth >= 0), test).astype(int)

        each = [np.column_stack([guess(*fold, name) for name in model.classes]) for fold in folds]
        guesses = np.concatenate(each)[order]
        return replace(model, predicted=guesses, probability=guesses.astype(float))

    def results(
        self,
        predictions: FindingPredictions,
        images: ImageSet,
        card: ModelCard,
        shortcuts: Mapping[str, FindingPredictions],
        by: list[str],
        facts: dict[str, Any],
    ) -> Results:
        blocks = self._common_blocks(predictions, shortcuts)
        thresholds = dict(zip(card.classes, np.ravel(card.threshold).tolist(), strict=True))
        called = replace(predictions, predicted=predictions.probability >= predictions.threshold)
        blocks["operating_point"] = operating_point(called, card.threshold, card)
        blocks["findings"] = {
            name: summarise(one)
            | {
                "present": one.label.sum(),
                "operating_point": operating_point(one.at_threshold(), thresholds[name], card),
                "by": scores_by_subgroup(one, images, by),
            }
            for name, one in predictions.each_against_the_rest().items()
        }
        results = Results(**blocks | facts)
        return results.model_copy(update={"verdict": verdict_on_findings(results, predictions, shortcuts)})
