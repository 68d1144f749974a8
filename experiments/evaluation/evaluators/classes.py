"""Scoring a model that predicts one class for each sample."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from chestlab.datamodules.audit.shortcuts import Baseline
from chestlab.datamodules.class_meanings import positive_class
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection, choose_classes
from chestlab.datamodules.sets import Data
from chestlab.experiments.evaluation.evaluator import Folds, OtherLabels
from chestlab.experiments.evaluation.evaluators.probabilities import ProbabilityEvaluator, operating_point
from chestlab.experiments.evaluation.other_set import find_classes, in_terms_of_data, meanings_of
from chestlab.experiments.metrics.classification import threshold_for
from chestlab.experiments.metrics.intervals import summarise
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Results, Scores
from chestlab.experiments.metrics.verdict import verdict_on_classes
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.model.target import Target
from chestlab.experiments.model.targets.classes import Classes, choices_at
from chestlab.lightning_modules.class_tree import Node


class ClassEvaluator(ProbabilityEvaluator[Predictions]):
    """The `Evaluator` for classes."""

    kind = Classes.kind
    predictions_type = Predictions

    def decision_settings(self, held_out: Predictions, sensitivity: float) -> dict[str, Any]:
        if not held_out.positive:
            return {}
        return {"threshold": threshold_for(held_out, sensitivity), "sensitivity": sensitivity}

    def read_labels(
        self, card: ModelCard, data: Data, selection: Selection, mapping: Mapping[str, list[str]]
    ) -> OtherLabels:
        listed, mapping = find_classes(data, selection, mapping)
        meanings = meanings_of(listed, card.classes, mapping)
        return OtherLabels(listed, choose_classes(listed, list(meanings)), partial(in_terms_of_data, meanings=meanings))

    def of_parts(
        self, target: Target, predictions: Predictions, outputs: list[np.ndarray], without_head: list[np.ndarray] | None
    ) -> dict[str, Any]:
        blocks = super().of_parts(target, predictions, outputs, without_head)
        if len(decisions := target.tree.decisions) > 1:
            by_node = {
                node.name: _at_node(predictions, node, own) for node, own in zip(decisions, outputs, strict=True)
            }
            blocks["nodes"] = {
                name: {"classes": one.classes, "positive": one.positive, **summarise(one)}
                for name, one in by_node.items()
                if len(one.label)
            }
        return blocks

    def guessed_by(self, baseline: Baseline, folds: Folds, model: Predictions, order: np.ndarray) -> Predictions:
        guess = np.searchsorted(model.classes, np.concatenate([baseline(*fold) for fold in folds]))[order]
        return replace(model, predicted=guess, probability=np.eye(len(model.classes))[guess])

    def labelled_as_scored(self, images: ImageSet, model: Predictions) -> ImageSet:
        return images.assign(label=np.array(model.classes, object)[model.label])

    def results(
        self,
        predictions: Predictions,
        images: ImageSet,
        card: ModelCard,
        shortcuts: Mapping[str, Predictions],
        by: list[str],
        facts: dict[str, Any],
    ) -> Results:
        blocks = self._common_blocks(predictions, shortcuts)
        if predictions.positive is None:
            blocks["by_class"] = {name: one.scores() for name, one in predictions.each_against_the_rest().items()}
        else:
            blocks["operating_point"] = operating_point(predictions.at_threshold(), card.threshold, card)
            if len(predictions.classes) > 2:
                blocks["positive_vs_rest"] = predictions.positive_vs_rest().scores()
        if facts["kept_together"] in ("patients", "duplicates only"):
            blocks["per_patient"] = _per_patient(predictions)
        results = Results(**blocks | facts)
        return results.model_copy(update={"verdict": verdict_on_classes(results, predictions, shortcuts)})


def _per_patient(predictions: Predictions) -> Scores | None:
    """Return None if no patient has several samples."""
    patient, scan = (predictions.column(name) for name in ("patient", "scan"))
    named = pd.DataFrame(predictions.attributes).assign(patient=np.where(patient == "", scan, patient))
    patients = replace(predictions, attributes=named).pooled("patient")
    return patients.scores() if len(patients.label) < len(predictions.label) else None


def _at_node(whole: Predictions, node: Node, logits: np.ndarray) -> Predictions:
    """Return one node's own decisions, on the samples that truly lie beneath it."""
    choice = choices_at(node, pd.Series(np.array(whole.classes)[whole.label]))
    beneath, logits = whole.at(np.flatnonzero(choice >= 0)), logits[choice >= 0].astype(float)
    positive = node.choice_of_class.get(whole.positive or "") or positive_class(node.choices)
    decided = logits.argmax(axis=1), softmax(logits, axis=1)
    return Predictions(node.choices, positive, choice[choice >= 0], *decided, beneath.group, left_out=beneath.left_out)
