"""Sending a finished run's results to W&B. Images, file names and weights are sent only if `wandb.upload` asks."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import wandb
from PIL import Image

from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.schema import WandbSettings
from chestlab.experiments.evaluation.pooling import headline_scores, read_with_sites
from chestlab.experiments.hubs.wandb_session import in_sweep
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.pretraining import PretrainingResults
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.metrics.segmentation import SegmenterResults
from chestlab.experiments.metrics.stored import predictions_in
from chestlab.experiments.metrics.verdict import FEWEST_IN_SUBGROUP
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.overlays import explain
from chestlab.experiments.reporting.presentation import Panel
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.tracking_models import upload_run
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder

_BLOCKS = (
    "val",
    "before",
    "pooled",
    "network",
    "positive_vs_rest",
    "per_patient",
    "operating_point",
    "calibration",
    "nodes",
    "shortcuts",
    "by_class",
    "unfamiliar",
    "findings",
    "attention",
    "lesions",
)
_MOST_IMAGES = 64


def log_results(run: Any, plan: Plan, folder: RunFolder) -> None:
    """Send the results in `folder`, of the run with this `plan`, to the W&B `run`."""
    if plan.config.product == "classifier":
        _log_classifier(run, plan, folder)
    else:
        {"segmenter": log_overlap, "backbone": _log_backbone}[plan.config.product](run, folder)
    upload_run(run, plan, folder)


def log_overlap(run: Any, folder: RunFolder) -> None:
    """Send the results of the segmenter in `folder` to the W&B `run`."""
    results = SegmenterResults.read(folder / "metrics.json")
    low, high = results.test.intervals["dice"] or (np.nan, np.nan)
    figures = {"dice": results.test.dice, "dice_low": low, "dice_high": high, "n": results.test.n}
    _log_final(run, {f"test/{name}": value for name, value in figures.items()} | {"unfamiliar": results.unfamiliar})


def _log_backbone(run: Any, folder: RunFolder) -> None:
    results = PretrainingResults.read(folder / "metrics.json")
    figures = {f"test/{name.replace('.', '_')}/{score.metric}": score.value for name, score in results.test.items()}
    for name, probe in results.probe.items():
        figures |= {f"probe/{name}_auc": probe.after, f"probe/{name}_gain": probe.after - probe.before}
    _log_final(run, {name: value for name, value in figures.items() if value is not None})


def _log_final(run: Any, figures: dict[str, Any]) -> None:
    """In the history, each figure would get a chart of one point, and dozens of those bury the curves."""
    run.summary.update(figures)
    if in_sweep():  # its charts and early stopping read the history
        run.log(figures)


def _log_classifier(run: Any, plan: Plan, folder: RunFolder) -> None:
    # People pick from a sweep's table, so what a trial is scored on must not pass for the test set.
    part = "inner" if in_sweep() and plan.config.split.nested else "test"
    log_scores(run, folder, plan.config.wandb, part)
    if {"images", "gradcam"} & set(plan.config.wandb.upload) and not plan.folds:  # each fold has its own
        table = read_with_sites(folder)
        run.log({f"{part}/examples": _examples(plan, folder, table, predictions_in(table, folder.results().positive))})


def log_scores(run: Any, folder: RunFolder, settings: WandbSettings, part: str = "test") -> None:
    """Send the figures, charts and predictions of a run, an evaluation or an adaptation.

    Args:
        run: The W&B run.
        folder: Holds the results of a model of classes, findings or a number.
        settings: Say whether file names go up.
        part: What the keys call the scored images.
    """

    def renamed(values: dict[str, Any]) -> dict[str, Any]:
        return {re.sub("^test/", f"{part}/", key): value for key, value in values.items()}

    results = folder.results()
    figures = renamed(_summary(results.model_copy(update={"test": headline_scores(folder)})))
    _log_final(run, figures)
    run.summary.update({"split": results.split_description, "positive": results.positive})

    table = read_with_sites(folder)
    predictions = predictions_in(table, results.positive)
    hidden = ["group", "unfamiliar", "left_out"]
    if not results.folds:
        hidden.append("fold")
    if "file_names" not in settings.upload:
        hidden.append("path")
    shown = table.drop(columns=hidden)
    charts = {key: _chart(panel) for key, panel in PRESENTATIONS[results.kind].panels(predictions).items()}
    run.log(renamed({"test/predictions": wandb.Table(dataframe=shown), **charts, **subgroup_tables(results)}))


def _summary(results: AnyResults) -> dict[str, float]:
    metrics = results.as_stored()
    bounds = {
        f"{name}_{end}": bound
        for name, interval in metrics["intervals"].items()
        for end, bound in zip(("low", "high"), interval or (None, None), strict=True)
    }
    blocks = {"test": metrics["test"] | bounds | {"groups": metrics["groups"]}}
    blocks["findings"] = {name: one | {"by": {}} for name, one in metrics.pop("findings", {}).items()}
    flat = flatten(blocks | {name: metrics[name] for name in _BLOCKS if name in metrics})
    # An undefined figure is NaN, so that every run has the same columns.
    figures = {key.replace(".", "/"): np.nan if value is None else value for key, value in flat.items()}
    return {key: value for key, value in figures.items() if isinstance(value, int | float) and "intervals/" not in key}


def subgroup_tables(results: AnyResults) -> dict[str, Any]:
    """Return the W&B tables of the subgroups, folds and findings in `results`, by key.

    A subgroup of only a few patients is left out, because it is not anonymous and may even be named after one.
    """
    presentation = PRESENTATIONS[results.kind]
    by = {
        f"by/{column}".replace(".", "/"): {
            name: one for name, one in values.items() if one.groups >= FEWEST_IN_SUBGROUP
        }
        for column, values in (results.by or {}).items()
    }
    return {
        key: wandb.Table(
            dataframe=pd.DataFrame(_with_bounds(name, one, presentation.figures) for name, one in rows.items())
        )
        for key, rows in (presentation.tables(results) | by).items()
        if rows
    }


def _with_bounds(name: str, scores: Any, figures: Iterable[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"value": name, "n": scores.n, "groups": scores.groups}
    for figure in figures:
        values = [getattr(scores, figure), *(scores.intervals.get(figure) or (None, None))]
        row |= dict(zip((figure, f"{figure}_low", f"{figure}_high"), np.array(values, float), strict=True))
    return row


def _chart(panel: Panel) -> Any:
    if panel.style == "confusion":
        return wandb.plot.confusion_matrix(**panel.axes)
    plot = getattr(wandb.plot, panel.style)
    return plot(wandb.Table(dataframe=pd.DataFrame(panel.axes)), *panel.axes, title=panel.title)


def _examples(plan: Plan, folder: RunFolder, table: pd.DataFrame, predictions: BasePredictions) -> Any:
    """Return a W&B table of the test images with the largest errors."""
    images = plan.data.split.images
    positions = pd.Index(images.rows["id"]).get_indexer(table["id"])
    model = Model.load(folder.path, trust=True) if "gradcam" in plan.config.wandb.upload else None
    examples = wandb.Table(columns=["id", "label", "predicted", "image"])
    worst_first = np.argsort(-predictions.errors)
    for row in worst_first[positions[worst_first] >= 0][:_MOST_IMAGES]:
        pixels = images.pixels([positions[row]])
        identifier, label, predicted = table.loc[row, ["id", "label", "predicted"]]
        about = plan.target.explained(predictions.probability[row], predictions.predicted[row])
        image = explain(model, pixels, about) if model else Image.fromarray(pixels[0])
        examples.add_data(identifier, label, predicted, wandb.Image(image))
    return examples
