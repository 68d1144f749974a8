"""From a test set's predictions to its results: the same for a run, its folds, an evaluation and an adaptation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import subgroups_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import Concern
from chestlab.experiments.metrics.classification import calibration_figures
from chestlab.experiments.metrics.intervals import summarise
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Results
from chestlab.experiments.metrics.verdict import with_verdict
from chestlab.experiments.model.card import ModelCard


def assess(
    predictions: Predictions,
    images: ImageSet,
    card: ModelCard,
    shortcuts: Mapping[str, Predictions],
    by: list[str],
    **facts: Any,
) -> Results:
    """`images` are all the pictures, with their split. `facts` are the fields that do not follow from these."""
    blocks: dict[str, Any] = {
        "classes": predictions.classes,
        "positive": predictions.positive,
        "level": card.level,
        "rule": card.rule,
        "test": summarise(predictions),
        "confusion": predictions.for_scoring().confusion.tolist(),
        "calibration": summarise(predictions, calibration_figures),
        "shortcuts": {name: _accuracy(one) for name, one in shortcuts.items()} or None,
        "by": _by_subgroup(predictions, images, by) or None,
        "unfamiliar": None if predictions.unfamiliar is None else predictions.unfamiliar.mean(),
    }
    if predictions.left_out is not None:
        blocks["pooled"] = summarise(replace(predictions, left_out=None))
    point = {"threshold": card.threshold, "target_sensitivity": card.sensitivity}
    if isinstance(card.threshold, list):
        called = replace(predictions, predicted=predictions.probability >= predictions.threshold)
        blocks["operating_point"] = point | summarise(called)
        blocks["findings"] = {
            name: summarise(one)
            | {
                "present": one.label.sum(),
                "operating_point": point
                | {"threshold": card.threshold[card.classes.index(name)]}
                | summarise(one.at_threshold()),
                "by": _by_subgroup(one, images, by) or None,
            }
            for name, one in predictions.each_against_the_rest().items()
        }
    elif predictions.positive is None:
        blocks["by_class"] = {name: summarise(one) for name, one in predictions.each_against_the_rest().items()}
    else:
        blocks["operating_point"] = point | summarise(predictions.at_threshold())
        blocks["positive_vs_rest"] = summarise(predictions.positive_vs_rest()) if len(predictions.classes) > 2 else None
    if facts["kept_together"] in ("patients", "duplicates only") and not card.are_findings:
        patient, scan = (predictions.column(name) for name in ("patient", "scan"))
        named = pd.DataFrame(predictions.attributes).assign(patient=np.where(patient == "", scan, patient))
        patients = replace(predictions, attributes=named).pooled("patient")
        blocks["per_patient"] = summarise(patients) if len(patients.label) < len(predictions.label) else None
    concerns = [notice for notice in facts["notices"] if isinstance(notice, Concern)]
    return with_verdict(Results(**blocks | facts), images.rows, predictions, shortcuts, list(concerns))


def _by_subgroup(predictions: Predictions, images: ImageSet, columns: list[str]) -> dict[str, dict[str, Any]]:
    """Bands are laid over the whole set, so that they do not change with the split."""
    scored = pd.Index(images.rows["id"]).get_indexer(predictions.column("id"))
    subgroups = {column: values[scored] for column, values in subgroups_of(images, columns).items()}
    return {
        column: {
            name: summarise(predictions.at(np.flatnonzero(values == name)))
            for name in values.remove_unused_categories().categories
        }
        for column, values in subgroups.items()
    }


def _accuracy(predictions: Predictions) -> dict[str, Any]:
    block, kept = summarise(predictions), ("accuracy", "balanced_accuracy")
    return {key: block[key] for key in kept} | {"intervals": {key: block["intervals"][key] for key in kept}}
