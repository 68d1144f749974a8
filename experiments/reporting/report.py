"""report.html of a run, an evaluation or an adaptation, with the review page and the figures that go with it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.sets import Data, as_paths
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.reporting import formatting
from chestlab.experiments.reporting.brief import brief_of, title_of
from chestlab.experiments.reporting.charts import forest_plot, training_charts
from chestlab.experiments.reporting.examples import Examples
from chestlab.experiments.reporting.figures import figure_files
from chestlab.experiments.reporting.population import Population
from chestlab.experiments.reporting.presentation import ResultRow, with_interval
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.rendering import render
from chestlab.experiments.reporting.review import review_page
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder

REPORT, REVIEW = "report.html", "review.html"
_ERRORS_SHOWN, _HITS_SHOWN = 12, 6


class Page(NamedTuple):
    """What a report shows besides the results.

    Attributes:
        data: The name of the data, for the title.
        subtitle: The line beneath the title.
        population: The counts of the data.
        by: The columns that the results are broken down by.
        is_final: Whether people will work with this result, so that it gets review.html and figures/.
        stages: Each stage's done.json.
        curves: The charts of training as SVG, by title.
    """

    data: str
    subtitle: str
    population: Population
    by: list[str]
    is_final: bool = True
    stages: dict[str, dict[str, Any]] = {}
    curves: dict[str, bytes] = {}


def run_page(plan: Plan, folder: RunFolder, results: AnyResults) -> Page:
    """Return the `Page` for the run with this `plan`, `folder` and `results`."""
    config, curves, images = plan.config, dict[str, bytes](), plan.data.split.images
    stages = {step.name: folder.done(step.name) for step in plan.steps}
    for name, record in stages.items():
        if "kept_epoch" in record and len(history := folder.history(name)):
            last = record["kept_epoch"]
            curves |= training_charts(name, history, record.get("averaged_from") or last, last)
    facts = [f"recipe {config.recipe}", f"{config.profile} profile", f"{config.data.image_size} pixels"]
    if config.lungs != "off":
        facts.append(f"lungs: {config.lungs}")
    folds = {one.data.split.scheme or f"fold {n}": one.data.split.images for n, one in enumerate(plan.folds)}
    return Page(
        name_of(config.data.path or [], images),
        " · ".join([*facts, f"seed {config.seed}", images.table.layout, f"data fingerprint {plan.data.fingerprint}"]),
        _population(images, folds, results, "set aside by the split, such as to prevent a leak"),
        list(filter(None, [config.leave_out, *config.evaluation.by])),
        not (config.split.member or config.split.nested),  # the whole run, or the one with the chosen settings, is
        stages,
        curves,
    )


def other_set_page(data: Data, images: ImageSet, results: AnyResults, by: list[str]) -> Page:
    """Return the `Page` for `results` on another set, `data`, read as `images` and divided `by` columns."""
    subtitle = f"recipe {results.recipe} · {images.preprocessing.image_size} pixels · {images.table.layout}"
    why_unused = "seen in training, or in another part of the set's split"
    return Page(name_of(data, images), subtitle, _population(images, {}, results, why_unused), by)


def name_of(data: Data, images: ImageSet) -> str:
    """Return a short name for `data`, which was read as `images`: those of its sets, or its folder and file."""
    if images.table.sets:
        return images.table.name
    path = as_paths(data)[0].absolute()
    return f"{path.parent.name}/{path.name}" if path.is_file() else path.name


def report_files(page: Page, results: AnyResults, predictions: BasePredictions, examples: Examples) -> dict[str, bytes]:
    """Return the content of report.html, review.html and the files in figures/, by their paths. The report is last.

    Args:
        page: What to show besides the results.
        results: The metrics and the verdict.
        predictions: The predictions that were scored.
        examples: The source of the example images.
    """
    presentation, title = PRESENTATIONS[results.kind], title_of(results, page.data)
    gallery, subgroups = presentation.gallery(predictions, _ERRORS_SHOWN, _HITS_SHOWN), presentation.subgroups(results)
    charts, stages = presentation.charts(predictions), _training_table(page.stages)
    forests = {heading: forest_plot(rows, results.test, presentation) for heading, rows in subgroups.items()}
    flow = render("flow.svg", **page.population._asdict())
    rendered, files = examples.rendered([*gallery.errors, *gallery.hits]), {}
    if page.is_final:
        drawn = charts | forests | page.curves | {"flow": flow} | _drawn_tables(results)
        files = figure_files(results, drawn, page.population, stages)
        files[REVIEW] = review_page(title, results, predictions, examples, page.by)
    files[REPORT] = render(
        presentation.template,
        title=title,
        brief=brief_of(results),
        page=page,
        results=results,
        presentation=presentation,
        text=formatting,
        charts=charts,
        flow=flow,
        stages=stages,
        subgroups={heading: (rows, forests[heading]) for heading, rows in subgroups.items()},
        error_count=gallery.error_count,
        errors=rendered[: len(gallery.errors)],
        hits=rendered[len(gallery.errors) :],
    )
    return files


def _population(images: ImageSet, folds: Mapping[str, ImageSet], results: AnyResults, why_unused: str) -> Population:
    counted_as = PRESENTATIONS[results.kind].counted_as
    return Population.of(images, folds, results.is_out_of_fold, counted_as, why_unused)


def _drawn_tables(results: AnyResults) -> dict[str, bytes]:
    """The charts that the report draws as tables, which fit any screen."""
    presentation, charts = PRESENTATIONS[results.kind], {}
    if (confusion := presentation.counts(results).get("confusion")) is not None:
        charts["confusion"] = render("confusion.svg", classes=results.classes, counts=confusion.iloc[:, 1:].to_numpy())
    figure = presentation.against_shortcuts
    if results.shortcuts and getattr(results.test, figure) is not None:
        rows = [ResultRow("This model", results.test), *presentation.baseline_rows(results)]
        heading = presentation.spelt_out(figure).capitalize()
        charts["shortcuts"] = render(
            "shortcuts.svg", rows=rows, figure=figure, heading=heading, with_interval=with_interval
        )
    return charts


def _training_table(stages: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    def cells(name: str, done: Mapping[str, Any]) -> dict[str, Any]:
        averaged = f"mean of {done['averaged_from']} to " if done.get("averaged_from") else ""
        return {
            "Stage": f"{name} (reused)" if done.get("reused") else name,
            "Starts from": ", ".join(done["inputs"]),
            "Effective batch": done.get("effective_batch_size", ""),
            "Learning rate": f"{done['effective_lr']:.3g}" if "effective_lr" in done else "",
            "Precision": done.get("precision", ""),
            "Epoch kept": f"{averaged}{done.get('kept_epoch', '')}",
        }

    return pd.DataFrame(cells(*stage) for stage in stages.items())
