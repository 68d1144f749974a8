"""report.html, of a run, an evaluation or an adaptation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Results
from chestlab.experiments.model.gradcam import backbones_deciding, explain
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.scan_answers import answer_scan
from chestlab.experiments.reporting import summary
from chestlab.experiments.reporting.charts import forest_plot, prediction_charts, training_charts
from chestlab.experiments.reporting.rendering import image_url, write_page
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder

_ERRORS_SHOWN, _HITS_SHOWN, _SLICES_SHOWN = 12, 6, 2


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

    def picture(self, row: int) -> dict[str, Any]:
        """`row` counts the predictions as they are scored. Of a scan, the slices that decided are shown."""
        scored, pictures = self.predictions.for_scoring(), self.images
        pictures = pictures.where(pictures.rows["id"] == scored.column("id")[row]).pictures()[0]
        model = self.models[0 if scored.fold is None else scored.fold[row]]
        about = scored.classes[scored.predicted[row]] if scored.finding is None else scored.finding[row]
        pixels, is_scan = pictures.pixels(slice(None)), self.images.level == "scan"
        shown = answer_scan(model, pixels, about).deciding(_SLICES_SHOWN) if is_scan else np.zeros(1, int)
        return {
            "picture": image_url(explain(model, pixels[shown], about)),
            "backbones": backbones_deciding(model, about),
            "is_masked": any(view.framing.mode == "mask" for view in model.card.lungs),
            "path": ", ".join(pictures.rows["path"][shown]),
        }


def run_page(plan: Plan, folder: RunFolder) -> Page:
    config, curves = plan.config, dict[str, str]()
    stages = {step.name: folder.done(step.name) for step in plan.steps}
    for name, record in stages.items():
        if "kept_epoch" in record and len(history := folder.history(name)):
            last = record["kept_epoch"]
            curves |= training_charts(name, history, record.get("averaged_from") or last, last)
    facts = [plan.data.split.images.table.layout, f"{config.profile} profile", f"{config.data.image_size} pixels"]
    facts += [f"lungs: {config.lungs}"] * (config.lungs != "off")
    return Page(
        " · ".join([*facts, f"seed {config.seed}", f"data fingerprint {plan.data.fingerprint}"]), stages, curves
    )


def write_report(path: Path, page: Page, results: Results, predictions: Predictions, examples: Examples) -> None:
    charts, predictions = prediction_charts(predictions), predictions.for_scoring()
    by_confidence = np.argsort(-predictions.confidence, kind="stable")
    wrong = (predictions.label != predictions.predicted)[by_confidence]
    is_positive = predictions.label[by_confidence] == predictions.positive_index if predictions.positive else True

    def example(row: int) -> dict[str, Any]:
        finding = "" if predictions.finding is None else f"{predictions.finding[row]} "
        return examples.picture(row) | {
            "label": finding + predictions.classes[predictions.label[row]],
            "predicted": predictions.classes[predictions.predicted[row]],
            "confidence": predictions.confidence[row],
        }

    write_page(
        path,
        "report.html",
        page=page,
        results=results,
        summary=summary,
        charts=charts,
        subgroups={
            title: (rows, forest_plot(rows, results.test)) for title, rows in summary.subgroups(results).items()
        },
        error_count=int(wrong.sum()),
        errors=list(map(example, by_confidence[wrong][:_ERRORS_SHOWN])),
        hits=list(map(example, by_confidence[~wrong & is_positive][:_HITS_SHOWN])),
    )
