"""A run's report.html."""

from typing import Any

import numpy as np

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.results import Results
from chestlab.experiments.inference.batching import as_input
from chestlab.experiments.inference.gradcam import grad_cam, overlay
from chestlab.experiments.inference.model import Model
from chestlab.experiments.reporting import summary
from chestlab.experiments.reporting.charts import prediction_charts, training_charts
from chestlab.experiments.reporting.rendering import image_url, write_page
from chestlab.experiments.run.folder import RunFolder
from chestlab.experiments.run.plan import Plan

_ERRORS_SHOWN, _HITS_SHOWN = 12, 6


def write_report(plan: Plan, folder: RunFolder, results: Results, predictions: Predictions, model: Model) -> None:
    split, curves = plan.data.split, dict[str, str]()
    stages = {step.name: folder.done(step.name) for step in plan.steps}
    for name, record in stages.items():
        if "kept_epoch" in record and len(history := folder.history(name)):
            last = record["kept_epoch"]
            curves |= training_charts(name, history, record.get("averaged_from") or last, last)

    by_confidence = np.argsort(-predictions.confidence, kind="stable")
    wrong = (predictions.label != predictions.predicted)[by_confidence]
    is_positive = predictions.label[by_confidence] == predictions.positive_index if predictions.positive else True
    test = split.part("test")
    write_page(
        folder / "report.html",
        "report.html",
        config=plan.config,
        layout=split.images.table.layout,
        results=results,
        summary=summary,
        charts=prediction_charts(predictions, model.card.threshold),
        curves=curves,
        stages=stages,
        error_count=int(wrong.sum()),
        errors=[_example(row, test, predictions, model) for row in by_confidence[wrong][:_ERRORS_SHOWN]],
        hits=[_example(row, test, predictions, model) for row in by_confidence[~wrong & is_positive][:_HITS_SHOWN]],
    )


def _example(row: int, images: ImageSet, predictions: Predictions, model: Model) -> dict[str, Any]:
    pixels, predicted = images.pixels([row]), predictions.classes[predictions.predicted[row]]
    maps = grad_cam(model, as_input(pixels, next(model.parameters()).device)[0], predicted)
    return {
        "picture": image_url(overlay(pixels[0], maps)),
        "backbones": [name for name, _ in maps],
        "path": images.rows["path"][row],
        "label": predictions.classes[predictions.label[row]],
        "predicted": predicted,
        "confidence": predictions.confidence[row],
    }
