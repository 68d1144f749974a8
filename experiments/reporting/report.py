"""report.html, of a run, an evaluation or an adaptation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.results import Results
from chestlab.experiments.inference.batching import as_input
from chestlab.experiments.inference.gradcam import grad_cam, overlay
from chestlab.experiments.inference.model import Model
from chestlab.experiments.reporting import summary
from chestlab.experiments.reporting.charts import forest_plot, prediction_charts, training_charts
from chestlab.experiments.reporting.rendering import image_url, write_page
from chestlab.experiments.run.folder import RunFolder
from chestlab.experiments.run.plan import Plan

_ERRORS_SHOWN, _HITS_SHOWN = 12, 6


class Page(NamedTuple):
    """What a report says besides the results."""

    subtitle: str
    stages: dict[str, dict[str, Any]] = {}
    curves: dict[str, str] = {}


class Examples(NamedTuple):
    """Pictures with their Grad-CAM, each from the model that predicted it."""

    images: ImageSet
    predictions: Predictions  # in the model's own classes
    models: Sequence[Model]  # one, or one for each fold

    def picture(self, row: int) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
        predictions = self.predictions
        pixels = self.images.pixels(pd.Index(self.images.rows["id"]).get_indexer(predictions.column("id")[[row]]))
        model = self.models[0 if predictions.fold is None else predictions.fold[row]]
        image = as_input(pixels, next(model.parameters()).device)[0]
        return pixels[0], grad_cam(model, image, predictions.classes[predictions.predicted[row]])


def run_page(plan: Plan, folder: RunFolder) -> Page:
    config, curves = plan.config, dict[str, str]()
    stages = {step.name: folder.done(step.name) for step in plan.steps}
    for name, record in stages.items():
        if "kept_epoch" in record and len(history := folder.history(name)):
            last = record["kept_epoch"]
            curves |= training_charts(name, history, record.get("averaged_from") or last, last)
    facts = [plan.data.split.images.table.layout, f"{config.profile} profile", f"{config.data.image_size} pixels"]
    return Page(
        " · ".join([*facts, f"seed {config.seed}", f"data fingerprint {plan.data.fingerprint}"]), stages, curves
    )


def write_report(path: Path, page: Page, results: Results, predictions: Predictions, examples: Examples) -> None:
    by_confidence = np.argsort(-predictions.confidence, kind="stable")
    wrong = (predictions.label != predictions.predicted)[by_confidence]
    is_positive = predictions.label[by_confidence] == predictions.positive_index if predictions.positive else True

    def example(row: int) -> dict[str, Any]:
        pixels, maps = examples.picture(row)
        return {
            "picture": image_url(overlay(pixels, maps)),
            "backbones": [name for name, _ in maps],
            "path": predictions.column("path")[row],
            "label": predictions.classes[predictions.label[row]],
            "predicted": predictions.classes[predictions.predicted[row]],
            "confidence": predictions.confidence[row],
        }

    write_page(
        path,
        "report.html",
        page=page,
        results=results,
        summary=summary,
        charts=prediction_charts(predictions),
        subgroups={
            title: (rows, forest_plot(rows, results.test)) for title, rows in summary.subgroups(results).items()
        },
        error_count=int(wrong.sum()),
        errors=list(map(example, by_confidence[wrong][:_ERRORS_SHOWN])),
        hits=list(map(example, by_confidence[~wrong & is_positive][:_HITS_SHOWN])),
    )
