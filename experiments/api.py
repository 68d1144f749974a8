"""What the commands do, as functions with typed results. Each imports what it needs when it runs."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from chestlab.errors import ChestlabError
from chestlab.experiments.config.nesting import flatten, merge, nest, unite
from chestlab.experiments.config.options import by_dotted_key
from chestlab.experiments.distributed.launch import adopt_launcher, launched_processes, relaunch

if TYPE_CHECKING:
    from pandas import DataFrame

    from chestlab.datamodules.audit.result import AuditResult
    from chestlab.datamodules.layouts import Selection
    from chestlab.experiments.commands.adapt import AdaptResult
    from chestlab.experiments.commands.compare import Comparison
    from chestlab.experiments.config.schema import HardwareSettings
    from chestlab.experiments.distributed.cluster import Cluster
    from chestlab.experiments.metrics.base_predictions import BasePredictions
    from chestlab.experiments.metrics.pretraining import PretrainingResults
    from chestlab.experiments.metrics.results import AnyResults
    from chestlab.experiments.metrics.segmentation import SegmenterResults
    from chestlab.experiments.model.target import Rule
    from chestlab.experiments.run.preparation import Prepared
    from chestlab.experiments.study.study import StudyResult

    Stored: TypeAlias = "Location | RunResult | SegmenterResult | AdaptResult"

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]
LabelNames = Mapping[str, str | Sequence[str] | None]
T = TypeVar("T")
R = TypeVar("R")


class RunResult(NamedTuple):
    """Of a run or an evaluation. `path` is its folder."""

    path: Path
    results: "AnyResults"
    predictions: "BasePredictions"


class SegmenterResult(NamedTuple):
    """In place of a `RunResult`, where the model is a lung segmenter alone."""

    path: Path
    results: "SegmenterResults"
    predictions: "DataFrame"  # predictions.csv


class PretrainingResult(NamedTuple):
    """In place of a `RunResult`, where the run made a backbone. Give `path` to another run as `network.checkpoint`."""

    path: Path
    results: "PretrainingResults"


def run(
    recipe: Location,
    *,
    out: Location | None = None,
    reuse: Locations = (),
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> RunResult | SegmenterResult | PretrainingResult:
    """Train and score a recipe, or resume it.

    `options` are the command's: `data`, `unlabeled`, `pretrain_data`, `lungs`, `mask_data`, `profile`, `split`,
    `folds`, `leave_out`, `seed`, `devices`, `workers` and `wandb`. `settings` has any others, by dotted keys or nested.
    The first three take a set, a sets.yaml or a list of these. `mapping` is `--map`: for a label, its new name, or None
    to leave it out.
    """
    adopt_launcher()
    from chestlab.experiments.config.recipes import load_config
    from chestlab.experiments.evaluation.mask_scoring import read_scores
    from chestlab.experiments.evaluation.pooling import stored_predictions
    from chestlab.experiments.run import runner
    from chestlab.experiments.run.preparation import prepare
    from chestlab.experiments.run.products import PRODUCTS

    overrides, file = _overrides(options, settings, mapping), Path(recipe)
    config = load_config(os.fspath(recipe), overrides)
    repeats_a_run = file.name == "config.yaml" and file.with_name("run.json").is_file()
    places = _path(out), _paths(reuse), file.parent if repeats_a_run else None

    def read(done: "Prepared") -> RunResult | SegmenterResult | PretrainingResult:
        if config.product == "backbone":
            return PretrainingResult(done.folder.path, PRODUCTS[config.product].results(done.folder))
        if config.product == "segmenter":
            return SegmenterResult(done.folder.path, *read_scores(done.folder.path))
        predictions = stored_predictions(done.folder, done.plan.data.split.images, done.plan.target.tree)
        return RunResult(done.folder.path, done.folder.results(), predictions)

    return _on_devices(
        config.hardware,
        _command("run", recipe, overrides, out, reuse),
        check=lambda cluster: prepare(config, cluster, *places),
        work=lambda cluster: runner.run(config, cluster, *places),
        read=read,
    )


def study(
    name: Location,
    *,
    out: Location | None = None,
    reuse: Locations = (),
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> "StudyResult":
    """Run a recipe's variants over seeds or folds. The arguments are those of `run`."""
    adopt_launcher()
    os.environ.pop("WANDB_RUN_ID", None)  # it would merge all the study's runs into one
    from chestlab.experiments.study.study import check_study, load_study, read_study, run_study

    overrides = _overrides(options, settings, mapping)
    loaded = load_study(os.fspath(name), overrides)
    return _on_devices(
        loaded.trials[0].config.hardware,
        _command("study", name, overrides, out, reuse),
        check=lambda cluster: check_study(loaded, cluster, _path(out), _paths(reuse)),
        work=lambda cluster: run_study(loaded, cluster, _path(out), _paths(reuse)),
        read=lambda root: read_study(loaded, root),
    )


def audit(
    data: Locations,
    *,
    against: Location | None = None,
    out: Location = "runs/audit",
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "AuditResult":
    """Check one set or several for duplicates, leaks and shortcuts. `settings` chooses rows and columns."""
    from chestlab.experiments.reporting.audit import write_audit

    selection = _selection(_with_map(nest(settings or {}), mapping))
    return write_audit(_data(data), Path(out), _data(against)[0] if against else None, selection)


def evaluate(
    run: "Stored",
    data: Locations,
    *,
    out: Location,
    mapping: LabelNames | None = None,
    only: str | None = None,
    blank: float = 0,
    other_patients: bool = False,
    trust: bool = False,
    rule: "Rule | None" = None,
    devices: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> RunResult | SegmenterResult:
    """Score a model on another set. `mapping` gives the model's classes that are right for a class of the data."""
    from chestlab.experiments.commands.evaluate import Evaluation, evaluate_run
    from chestlab.experiments.commands.evaluate_segmenter import evaluate_segmenter
    from chestlab.experiments.config.schema import EvaluationSettings
    from chestlab.experiments.model.card import holds_segmenter
    from chestlab.validation import validate

    others = deepcopy(nest(settings or {}))
    by = validate(EvaluationSettings, {"by": others.get("evaluation", {}).pop("by", [])}, "evaluation").by
    options = Evaluation(*_for_a_model(others, mapping), by, only, blank, other_patients, trust, rule, devices)
    if holds_segmenter(_folder(run)):
        return SegmenterResult(Path(out), *evaluate_segmenter(_folder(run), _data(data), Path(out), options))
    return RunResult(Path(out), *evaluate_run(_folder(run), _data(data), Path(out), options))


def adapt(
    run: "Stored",
    data: Locations,
    *,
    out: Location,
    mapping: LabelNames | None = None,
    ignore_labels: bool = False,
    other_patients: bool = False,
    trust: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> "AdaptResult":
    """Make a model for the site that `data` comes from. Whatever labels it has are used."""
    from chestlab.experiments.commands.adapt import Adaptation, adapt_run

    options = Adaptation(*_for_a_model(nest(settings or {}), mapping), ignore_labels, other_patients, trust)
    return adapt_run(_folder(run), _data(data), Path(out), options)


def compare(first: "Stored", *others: "Stored") -> "Comparison":
    """Runs, evaluations or a study's variants side by side, with their paired differences from the first."""
    from chestlab.experiments.commands.compare import compare_runs

    return compare_runs([_folder(one) for one in (first, *others)])


def download(name: str, *, out: Location | None = None, yes: bool = False) -> Path:
    """Download a known public set unless it is here, and return its folder. `name` then works as a data path.

    Args:
        name: One of those that `chestlab data` lists.
        out: The folder in which the set's own folder is made; by default `CHESTLAB_DATA`.
        yes: Start a large download without asking.
    """
    from chestlab.datamodules.downloads.command import download_set

    return download_set(name, _path(out), yes)


def _on_devices(
    hardware: "HardwareSettings",
    command: list[str],
    check: Callable[["Cluster"], T],
    work: Callable[["Cluster"], T],
    read: Callable[[T], R],
) -> R:
    from chestlab.experiments.distributed.cluster import Cluster, choose_device, join_cluster
    from chestlab.terminal import notify

    launched = launched_processes()
    if launched is None and hardware.devices > 1:
        # Bad input is reported once, and the cache is built once, before any other process starts.
        device = choose_device(hardware.accelerator, hardware.devices - 1, for_training=True)
        if device.type == "cpu" and hardware.accelerator == "auto":
            notify(f"No GPU was found, so the {hardware.devices} devices are processes on the CPU.")
        checked = check(Cluster(device))
        relaunch(hardware.devices, command)
        return read(checked)
    if launched and hardware.devices not in (1, launched):
        notify(f"The launcher started {launched} processes, which replaces the setting of {hardware.devices} devices.")
    with join_cluster(hardware.accelerator if hardware.slurm is None else "cpu") as cluster:  # a login node has no GPU
        done = work(cluster)
        return cluster.on_leader(lambda: read(done))


def _command(name: str, subject: Location, overrides: dict[str, Any], out: Location | None, reuse: Any) -> list[str]:
    places = [f"--reuse={path}" for path in _paths(reuse)] + [f"--out={out}"] * (out is not None)
    return [name, *places, f"--settings={json.dumps(overrides, default=os.fspath)}", os.fspath(subject)]


def _overrides(
    options: Mapping[str, Any], settings: Mapping[str, Any] | None, mapping: LabelNames | None
) -> dict[str, Any]:
    launched = {"devices": launched_processes()}
    return merge(
        nest(by_dotted_key(launched)), _with_map(unite(nest(by_dotted_key(options)), nest(settings or {})), mapping)
    )


def _with_map(settings: dict[str, Any], mapping: LabelNames | None) -> dict[str, Any]:
    return unite(settings, {"data": {"map": _meanings(mapping)}}) if mapping else settings


def _for_a_model(settings: dict[str, Any], mapping: LabelNames | None) -> tuple["Selection", dict[str, list[str]]]:
    """A map with `*` relabels the data as it is read, as in `run`. Any other says what its labels are to the model."""
    from chestlab.datamodules.layouts.label_map import EVERY_OTHER

    if EVERY_OTHER in (mapping or {}):
        return _selection(_with_map(settings, mapping)), {}
    return _selection(settings), _meanings(mapping)


def _selection(settings: Mapping[str, Any] | None) -> "Selection":
    from chestlab.datamodules.layouts import Selection
    from chestlab.validation import validate

    nested, known = nest(settings or {}), [["data", name] for name in Selection.model_fields]
    if unknown := [key for key in flatten(nested) if key.split(".")[:2] not in known]:
        raise ChestlabError(f"This command has no option --{unknown[0]}. See its --help.")
    return validate(Selection, nested.get("data", {}), "data")


def _meanings(mapping: LabelNames | None) -> dict[str, list[str]]:
    return {name: [ours] if isinstance(ours, str) else list(ours or []) for name, ours in (mapping or {}).items()}


def _folder(run: "Stored") -> Path:
    return Path(run) if isinstance(run, str | os.PathLike) else run.path


def _data(locations: Locations) -> list[Path]:
    from chestlab.datamodules.downloads.store import locate

    return list(map(locate, _paths(locations)))


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def _paths(locations: Locations) -> list[Path]:
    return [Path(locations)] if isinstance(locations, str | os.PathLike) else list(map(Path, locations))
