"""A saved view of a W&B project, in which a team compares its runs."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from chestlab.errors import ChestlabError
from chestlab.experiments.config.backbone_card import read_backbone_card
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.model.card import holds_segmenter
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.presentations.classes import ClassPresentation
from chestlab.experiments.reporting.tracking import stage_key
from chestlab.experiments.reporting.tracking_results import subgroup_tables
from chestlab.experiments.store.folder import HISTORY, RunFolder, find_runs
from chestlab.experiments.training.pace import PACE_FIGURES

try:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as views
except ModuleNotFoundError as missing:
    raise ChestlabError(f"A workspace needs {missing.name}: pip install '.[workspace]'") from None


def save_workspace(runs: Sequence[Path], destination: str, name: str) -> str:
    """Save a new W&B view for some runs. An existing view is never overwritten.

    Args:
        runs: Runs, studies, or folders of them.
        destination: The project, as `TEAM/PROJECT`.
        name: The name of the view.

    Returns:
        The view's URL.

    Raises:
        ChestlabError: If `destination` is malformed, a path holds no run, or W&B does not save the view.
    """
    entity, _, project = destination.partition("/")
    if not entity or not project or "/" in project:
        raise ChestlabError(f"--wandb takes TEAM/PROJECT here, not '{destination}'.")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    workspace = build_workspace(find_runs(runs), entity, project, name)
    try:
        return workspace.save().url
    except (wandb.Error, ValueError) as error:
        raise ChestlabError(f"W&B did not save the workspace: {error}") from error


def build_workspace(runs: Sequence[RunFolder], entity: str, project: str, name: str) -> Any:
    """Return an unsaved view called `name` for the `project` of `entity`.

    It has panels for the stages, metrics and subgroups that `runs` have, including those that a user added.
    """
    curves, results = _curves_of(runs), _results_of(runs)
    kinds = [PRESENTATIONS[kind] for kind in dict.fromkeys(one.kind for one in results) or [ClassPresentation.kind]]
    tables = sorted({table for one in results for table in subgroup_tables(one)})
    sections = {
        "Test figures": [
            panels.BarPlot(
                title=f"{figure}, between the ends of its 95% interval",
                metrics=[panels.SummaryMetric(key) for key in _with_interval(figure)],
                aggregate=False,
            )
            for figure in dict.fromkeys(name for one in kinds for name in one.compared)
        ],
        "Sites and folds": [panels.WeavePanelSummaryTable(table_name=table) for table in tables],
        **{
            stage: [_curve(stage, figure) for figure in figures if figure not in PACE_FIGURES]
            for stage, figures in curves.items()
        },
        "Throughput": [
            _curve(stage, figure) for figure in PACE_FIGURES for stage, figures in curves.items() if figure in figures
        ],
    }
    headline = dict.fromkeys(name for one in kinds for name in one.in_subgroups[:2])
    columns = [f"summary:{key}" for figure in headline for key in _with_interval(figure)]
    return views.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[views.Section(name=title, panels=some, is_open=True) for title, some in sections.items() if some],
        runset_settings=views.RunsetSettings(
            # The config is flat. Without `.value` at its end, W&B would look for `fingerprint` inside `data`.
            groupby=[views.Config("data.fingerprint.value")],
            pinned_columns=["config:recipe.value", "config:split.kind.value", *columns],
        ),
    )


def _with_interval(figure: str) -> list[str]:
    return [f"test/{figure}_low", f"test/{figure}", f"test/{figure}_high"]


def _curve(stage: str, figure: str) -> Any:
    key = stage_key(stage, figure)
    return panels.LinePlot(title=key, x=stage_key(stage, "step"), y=[key], aggregate=False)


def _curves_of(runs: Sequence[RunFolder]) -> dict[str, list[str]]:
    curves: dict[str, list[str]] = {}
    for run in runs:
        for history in sorted(run.path.glob(f"stages/*/{HISTORY}"), key=lambda file: file.stat().st_mtime):
            stage = history.parent.name
            known = curves.setdefault(stage, [])
            known += [name for name in run.history(stage) if name not in ("epoch", "step", "seconds", *known)]
    return curves


def _results_of(runs: Sequence[RunFolder]) -> list[AnyResults]:
    return [
        run.results()
        for run in runs
        if run.is_finished and not (holds_segmenter(run.path) or read_backbone_card(run.path))
    ]
