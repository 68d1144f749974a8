"""report.html, of a run, an evaluation or an adaptation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.gradcam import backbones_deciding, explain
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.scan_answers import answer_scan
from chestlab.experiments.reporting import formatting
from chestlab.experiments.reporting.charts import forest_plot, training_charts
from chestlab.experiments.reporting.presentation import Example
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.rendering import image_url, write_page
from chestlab.experiments.reporting.summary import member_rows
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder

_ERRORS_SHOWN, _HITS_SHOWN, _SLICES_SHOWN = 12, 6, 2


class Page(NamedTuple):
    """What a report shows besides the results: a subtitle, each stage's done.json, and the training charts."""

    subtitle: str
    stages: dict[str, dict[str, Any]] = {}
    curves: dict[str, str] = {}


class Examples(NamedTuple):
    """The source of a report's example images. Each is explained by the model that predicted it."""

    images: ImageSet
    predictions: BasePredictions  # in the model's own classes
    models: Sequence[Model]  # one, or one for each fold

    def rendered(self, example: Example) -> dict[str, Any]:
        """Return the image, Grad-CAM and caption of `example`. For a scan, the most influential slices are shown."""
        slices = self.images.where(self.images.rows["id"] == example.id).single_images()[0]
        model = self.models[example.fold]
        own = self.predictions.at(np.flatnonzero(self.predictions.column("id") == example.id))
        about = example.about or model.target.explained(own.probability[0], own.predicted[0])
        pixels, is_scan = slices.pixels(slice(None)), self.images.level == "scan"
        shown = _deciding_slices(model, pixels, about) if is_scan else np.zeros(1, int)
        return example._asdict() | {
            "image": image_url(explain(model, pixels[shown], about)),
            "backbones": backbones_deciding(model, about),
            "has_lesion_map": model.nodes[0].card.network.lesion_output,
            "is_masked": any(view.framing.mode == "mask" for view in model.card.lungs),
            "path": ", ".join(slices.rows["path"][shown]),
        }


def run_page(plan: Plan, folder: RunFolder) -> Page:
    """Return the subtitle, stages and training charts for the report of the run with this `plan` and `folder`."""
    config, curves = plan.config, dict[str, str]()
    stages = {step.name: folder.done(step.name) for step in plan.steps}
    for name, record in stages.items():
        if "kept_epoch" in record and len(history := folder.history(name)):
            last = record["kept_epoch"]
            curves |= training_charts(name, history, record.get("averaged_from") or last, last)
    facts = [plan.data.split.images.table.layout, f"{config.profile} profile", f"{config.data.image_size} pixels"]
    if config.lungs != "off":
        facts.append(f"lungs: {config.lungs}")
    return Page(
        " · ".join([*facts, f"seed {config.seed}", f"data fingerprint {plan.data.fingerprint}"]), stages, curves
    )


def write_report(path: Path, page: Page, results: AnyResults, predictions: BasePredictions, examples: Examples) -> None:
    """Write the report on a test set, as one HTML file with all its charts and images.

    Args:
        path: The file to write.
        page: What to show besides the results.
        results: The metrics and the verdict.
        predictions: The predictions that were scored.
        examples: The source of the example images.
    """
    presentation = PRESENTATIONS[results.kind]
    gallery, subgroups = presentation.gallery(predictions, _ERRORS_SHOWN, _HITS_SHOWN), presentation.subgroups(results)
    write_page(
        path,
        presentation.template,
        page=page,
        results=results,
        presentation=presentation,
        text=formatting,
        members=member_rows(results),
        charts=presentation.charts(predictions),
        subgroups={title: (rows, forest_plot(rows, results.test, presentation)) for title, rows in subgroups.items()},
        error_count=gallery.error_count,
        errors=list(map(examples.rendered, gallery.errors)),
        hits=list(map(examples.rendered, gallery.hits)),
    )


def _deciding_slices(model: Model, pixels: np.ndarray, about: str) -> np.ndarray:
    executor = Executor(Cluster(next(model.parameters()).device))
    ((_, slices),) = model.encode_batches([(None, pixels)], executor)
    return answer_scan(model, slices, about).deciding(_SLICES_SHOWN)
