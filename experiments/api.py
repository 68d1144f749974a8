"""The commands of chestlab as Python functions with typed results.

Each function imports what it needs when it is called, so that `import chestlab` and `--help` stay fast.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from chestlab.errors import ChestlabError
from chestlab.experiments.config.nesting import flatten, merge, nest, unite
from chestlab.experiments.config.options import SHORT_NAMES, by_dotted_key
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
    from chestlab.experiments.tuning.outcome import SearchResult

    Stored: TypeAlias = "Location | RunResult | SegmenterResult | AdaptResult | SearchResult"

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]
LabelNames = Mapping[str, str | Sequence[str] | None]
T = TypeVar("T")
R = TypeVar("R")


class RunResult(NamedTuple):
    """The result of `run` or `evaluate`.

    Attributes:
        path: The output folder.
        results: The contents of metrics.json, as in `results.test.auc`.
        predictions: One prediction for each scored sample. `to_table()` gives the rows of predictions.csv.
    """

    path: Path
    results: "AnyResults"
    predictions: "BasePredictions"


class SegmenterResult(NamedTuple):
    """The result of `run` or `evaluate` when the model is only a lung segmenter.

    Attributes:
        path: The output folder.
        results: The contents of metrics.json.
        predictions: The rows of predictions.csv.
    """

    path: Path
    results: "SegmenterResults"
    predictions: "DataFrame"


class PretrainingResult(NamedTuple):
    """The result of `run` when the recipe only pretrains a backbone.

    Attributes:
        path: The run folder. Give it to another run as `network.checkpoint`.
        results: The contents of metrics.json.
    """

    path: Path
    results: "PretrainingResults"


def run(
    recipe: Location,
    *,
    data: Locations | None = None,
    unlabeled: Locations | None = None,
    pretrain_data: Locations | None = None,
    corrections: Location | None = None,
    lungs: str | None = None,
    mask_data: Location | None = None,
    profile: str | None = None,
    split: str | None = None,
    level: str | None = None,
    folds: int | None = None,
    leave_out: str | None = None,
    seed: int | None = None,
    devices: int | None = None,
    workers: int | None = None,
    wandb: str | None = None,
    out: Location | None = None,
    reuse: Locations = (),
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
) -> RunResult | SegmenterResult | PretrainingResult:
    """Train a recipe and score it on the test split. The same call resumes a run that was interrupted.

    An argument that is left as None keeps the recipe's value.

    Args:
        recipe: The name of a built-in recipe, such as `"robust"`, or the path of a YAML file.
        data: The labelled images: the name of a public set, a folder, a manifest, a sets.yaml, or a list of these.
        unlabeled: Images for MoCo pretraining, in the same forms as `data`.
        pretrain_data: Other labelled images to pretrain on, in the same forms as `data`.
        corrections: A file of labels to change and images to leave out, as review.html saves it.
        lungs: `"crop"` cuts each image to the box around its lungs, and `"mask"` also blacks out the rest of the box.
            `"auto"` masks if a segmenter can be trained or loaded, and `"off"` uses whole images.
        mask_data: For `lungs`: images with lung masks, or a run that has a segmenter. By default the masks of `data`
            are used.
        profile: The size of the recipe: `"full"` for GPUs, `"cpu"`, or `"smoke"` for a quick trial.
        split: `"grouped"` keeps each patient in one split. `"random"` does not, and so leaks.
        level: Whether one sample is an `"image"` or a `"scan"`. By default it is a scan for volumes and CT series.
        folds: The number of cross-validation folds. The model is then the ensemble of the folds.
        leave_out: A column, such as `"site"`. Each of its values is the test set of one fold.
        seed: The seed of the split and of training.
        devices: The number of GPUs, or of CPU processes, to train on. The further processes are started here, and do
            not run the calling script again.
        workers: The number of folds to train at the same time, one on each device.
        wandb: The Weights & Biases project to log to.
        out: The run folder. By default it is under `runs/`, and named by a hash of the settings and data.
        reuse: Runs, studies, or folders of them. Their matching stages are reused instead of being trained again.
        mapping: New names for labels. None leaves a label out, and the key `"*"` stands for every other label.
        settings: Any other settings, nested or with dotted keys.

    Returns:
        A `RunResult`. A recipe that makes only a lung segmenter gives a `SegmenterResult`, and one that only pretrains
        gives a `PretrainingResult`.

    Raises:
        ChestlabError: If the settings or the data cannot be used, or `out` holds a different run.

    Example:
        ```python
        result = chestlab.run("finetune", data="scans", profile="cpu", settings={"stages.finetune.epochs": 3})
        print(result.path, result.results.test.auc)
        ```
    """
    adopt_launcher()
    from chestlab.experiments.config.recipes import load_config
    from chestlab.experiments.evaluation.mask_scoring import read_scores
    from chestlab.experiments.evaluation.pooling import stored_predictions
    from chestlab.experiments.run import runner
    from chestlab.experiments.run.preparation import prepare
    from chestlab.experiments.run.products import PRODUCTS
    from chestlab.experiments.run.sweeps import sweep_defaults

    overrides = _overrides(
        settings,
        mapping,
        data=data,
        unlabeled=unlabeled,
        pretrain_data=pretrain_data,
        corrections=corrections,
        lungs=lungs,
        mask_data=mask_data,
        profile=profile,
        split=split,
        level=level,
        folds=folds,
        leave_out=leave_out,
        seed=seed,
        devices=devices,
        workers=workers,
        wandb=wandb,
    )
    file = Path(recipe)
    config = load_config(os.fspath(recipe), overrides)
    if for_a_sweep := sweep_defaults(config, overrides):
        overrides = merge(overrides, for_a_sweep)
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
    data: Locations | None = None,
    unlabeled: Locations | None = None,
    pretrain_data: Locations | None = None,
    corrections: Location | None = None,
    lungs: str | None = None,
    mask_data: Location | None = None,
    profile: str | None = None,
    split: str | None = None,
    level: str | None = None,
    folds: int | None = None,
    leave_out: str | None = None,
    seed: int | None = None,
    devices: int | None = None,
    workers: int | None = None,
    wandb: str | None = None,
    out: Location | None = None,
    reuse: Locations = (),
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "StudyResult":
    """Run each variant of a recipe over several seeds or folds, and compare the variants.

    The arguments from `data` to `wandb`, and `mapping`, are those of `run`, and apply to every run of the study.

    Args:
        name: The name of a built-in study, such as `"split"`, or the path of a YAML file.
        out: The study's folder, which gets a folder for each variant. By default it is under `runs/`.
        reuse: Runs, studies, or folders of them. Their matching stages are reused instead of being trained again.
        settings: Any other settings, nested or with dotted keys. Those under `study`, such as `study.seeds`, change the
            study itself.

    Returns:
        The study's `path`, the `runs` of each variant, and the tables `means` and `differences`.

    Raises:
        ChestlabError: If the study, the settings of any variant, or the data cannot be used.

    Example:
        ```python
        result = chestlab.study("split", data="scans", profile="cpu", settings={"study.seeds": [0, 1]})
        print(result.means)
        ```
    """
    adopt_launcher()
    os.environ.pop("WANDB_RUN_ID", None)  # it would merge all the study's runs into one
    from chestlab.experiments.study.study import check_study, load_study, read_study, run_study

    overrides = _overrides(
        settings,
        mapping,
        data=data,
        unlabeled=unlabeled,
        pretrain_data=pretrain_data,
        corrections=corrections,
        lungs=lungs,
        mask_data=mask_data,
        profile=profile,
        split=split,
        level=level,
        folds=folds,
        leave_out=leave_out,
        seed=seed,
        devices=devices,
        workers=workers,
        wandb=wandb,
    )
    loaded = load_study(os.fspath(name), overrides)
    return _on_devices(
        loaded.trials[0].config.hardware,
        _command("study", name, overrides, out, reuse),
        check=lambda cluster: check_study(loaded, cluster, _path(out), _paths(reuse)),
        work=lambda cluster: run_study(loaded, cluster, _path(out), _paths(reuse)),
        read=lambda root: read_study(loaded, root),
    )


def tune(
    recipe: Location,
    *,
    trials: int | None = None,
    max_time: float | str | None = None,
    space: Location | Mapping[str, Any] | None = None,
    metric: str | None = None,
    out: Location | None = None,
    reuse: Locations = (),
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> "SearchResult":
    """Search for a recipe's best settings without its test set, and then score the winner on that set once.

    The same call resumes a search that was interrupted, and a larger budget extends one that has ended.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        trials: The number of trials, of which the first has the recipe's own settings. By default it is 20, or has no
            limit if there is a `max_time`.
        max_time: Begin no trial once the trials have taken this long: seconds, `"90min"`, `"2h"` or `"[DD:]HH:MM:SS"`.
        space: A YAML file or a mapping that gives each dotted key a list of values, or a range with `min`, `max` and
            optionally `log` or `step`. By default it is the recipe's built-in space.
        metric: What chooses the winner: `"auc"`, `"balanced_accuracy"`, `"accuracy"` or `"f1"`, and for a number
            `"mae"` or `"rmse"`. By default it is the first of these.
        out: The search's folder. By default it is under `runs/`.
        reuse: Runs, studies, searches, or folders of them, whose matching stages are reused.
        mapping: New names for labels, as in `run`.
        settings: Any other settings, nested or with dotted keys. They apply to every trial, unless the space has them.
        **options: The arguments of `run` from `data` to `wandb`. `folds` is the number of inner folds, 3 by default,
            and `leave_out` makes an inner fold of each site. `workers` trials run at the same time.

    Returns:
        The winner, its results beside those of the recipe's own settings, and the trials.

    Raises:
        ChestlabError: If the settings, the space or the data cannot be used, or `out` holds something else.

    Example:
        ```python
        search = chestlab.tune("robust", data="scans", trials=30, space={"stages.head.alpha": [10, 100, 1000]})
        print(search.verdict[0], search.settings, search.results.test.auc)
        ```
    """
    if unknown := options.keys() - SHORT_NAMES.keys():
        raise TypeError(f"tune() got an unexpected keyword argument '{min(unknown)}'")
    adopt_launcher()
    from chestlab.experiments.tuning.outcome import outcome_of
    from chestlab.experiments.tuning.running import run_search
    from chestlab.experiments.tuning.search import load_search, start_search

    own = {"trials": trials, "max_time": max_time, "space": space, "metric": metric}
    chosen = {"tune": {name: value for name, value in own.items() if value is not None}}
    overrides = _overrides(unite(nest(settings or {}), chosen), mapping, **options)
    search = load_search(os.fspath(recipe), overrides)
    os.environ.pop("WANDB_RUN_ID", None)  # it would merge all the search's runs into one
    return _on_devices(
        search.config.hardware,
        _command("tune", recipe, overrides, out, reuse),
        check=lambda cluster: start_search(search, cluster, _path(out), _paths(reuse)),
        work=lambda cluster: run_search(search, cluster, _path(out), _paths(reuse)),
        read=lambda start: outcome_of(search, start),
    )


def audit(
    data: Locations,
    *,
    against: Location | None = None,
    out: Location = "runs/audit",
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "AuditResult":
    """Check labelled images for duplicates, leaks between splits, and shortcuts to the label.

    Args:
        data: The name of a public set, a folder, a manifest, a sets.yaml, or a list of these.
        against: A second set, to look for images that are in both.
        out: The folder for audit.json and the HTML report.
        mapping: New names for labels, as in `run`.
        settings: The `data` settings that choose rows and columns, such as `data.where` and `data.columns`.

    Returns:
        The contents of audit.json.

    Raises:
        ChestlabError: If the data cannot be read, or `out` holds something else.

    Example:
        ```python
        result = chestlab.audit("scans", against="other-scans")
        print([finding.text for finding in result.findings])
        ```
    """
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
    wandb: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> RunResult | SegmenterResult:
    """Score a trained model on another set. Images and patients that it was trained on are left out.

    Args:
        run: The model's folder, its address in W&B, or the result of `run`, `tune` or `adapt`.
        data: The labelled images, in any form that `run` takes.
        out: The folder for metrics.json, predictions.csv and report.html.
        mapping: For a label of the data, the class or classes of the model that count as right. None leaves the label
            out, and the key `"*"` stands for every other label.
        only: Score only the `"train"`, `"val"` or `"test"` part of the set's own split.
        blank: The fraction of the width and height to hide at the centre of each image. This shows how much the model
            relies on what lies outside the lungs.
        other_patients: The set numbers its patients independently, so an id that the run also has is a different
            person.
        trust: Import the user-defined classes that the model names. Importing runs their code.
        rule: `"most_probable"` or `"threshold"`: how the predicted class is chosen. By default the run's rule is used.
        devices: The number of GPUs, or of CPU threads, to use.
        wandb: The Weights & Biases project to log to.
        settings: The `data` settings that choose rows and columns, `evaluation.by` for results by subgroup, and the
            `wandb` settings.

    Returns:
        A `RunResult`, or a `SegmenterResult` if the model is only a lung segmenter.

    Raises:
        ChestlabError: If the model or the data cannot be read, the labels do not match the model's classes, or `out`
            holds something else.

    Example:
        ```python
        result = chestlab.evaluate("runs/robust", "other-scans", out="runs/external", mapping={"healthy": "normal"})
        print(result.results.test.auc)
        ```
    """
    from chestlab.experiments.commands.evaluate import Evaluation, evaluate_run
    from chestlab.experiments.commands.evaluate_segmenter import evaluate_segmenter
    from chestlab.experiments.config.schema import EvaluationSettings
    from chestlab.experiments.model.card import holds_segmenter
    from chestlab.experiments.reporting.tracking_commands import log_command, settings_for
    from chestlab.validation import validate

    others = deepcopy(unite(nest(settings or {}), nest(by_dotted_key({"wandb": wandb}))))
    tracking = settings_for("evaluate", others.pop("wandb", {}))
    by = validate(EvaluationSettings, {"by": others.get("evaluation", {}).pop("by", [])}, "evaluation").by
    options = Evaluation(*_for_a_model(others, mapping), by, only, blank, other_patients, trust, rule, devices)
    model = _folder(run)
    result: RunResult | SegmenterResult
    if holds_segmenter(model):
        result = SegmenterResult(Path(out), *evaluate_segmenter(model, _data(data), Path(out), options))
    else:
        result = RunResult(Path(out), *evaluate_run(model, _data(data), Path(out), options))
    log_command("evaluate", tracking, model, Path(out), {"only": only, "blank": blank, "rule": rule})
    return result


def adapt(
    run: "Stored",
    data: Locations,
    *,
    out: Location,
    mapping: LabelNames | None = None,
    ignore_labels: bool = False,
    other_patients: bool = False,
    trust: bool = False,
    wandb: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "AdaptResult":
    """Adapt a model to a new site, and save it as a new model. The backbone is not trained.

    The guard, which flags unfamiliar images, learns the site's images. If they have labels, the heads, the calibration
    and the threshold or interval are also refitted.

    Args:
        run: The model's folder, its address in W&B, or the result of `run`, `tune` or `adapt`.
        data: Images from the new site, in any form that `run` takes.
        out: The folder for the adapted model.
        mapping: The model's class for each label of the data. None leaves the label out.
        ignore_labels: Adapt only the guard, and leave all scores as they are.
        other_patients: The set numbers its patients independently, so an id that the run also has is a different
            person.
        trust: Import the user-defined classes that the model names. Importing runs their code.
        wandb: The Weights & Biases project to log to.
        settings: The `data` settings that choose rows and columns, and the `wandb` settings.

    Returns:
        The new model's `path`, the `notices`, and cross-validated `results` if labels were used.

    Raises:
        ChestlabError: If there are too few images, or `out` holds something else.

    Example:
        ```python
        adapted = chestlab.adapt("runs/robust", "new-site", out="runs/new-site")
        table = chestlab.Predictor(adapted.path).predict("new-site-later")
        ```
    """
    from chestlab.experiments.commands.adapt import Adaptation, adapt_run
    from chestlab.experiments.reporting.tracking_commands import log_command, settings_for

    others = unite(nest(settings or {}), nest(by_dotted_key({"wandb": wandb})))
    tracking = settings_for("adapt", others.pop("wandb", {}))
    model, options = _folder(run), Adaptation(*_for_a_model(others, mapping), ignore_labels, other_patients, trust)
    result = adapt_run(model, _data(data), Path(out), options)
    log_command("adapt", tracking, model, Path(out), {"ignore_labels": ignore_labels})
    return result


def compare(first: "Stored", *others: "Stored") -> "Comparison":
    """Compare runs on the test samples that they share.

    Args:
        first: The baseline: a run, an evaluation or a study's variant, as a folder or as a result.
        *others: The runs to compare with it.

    Returns:
        The scores of all `runs`, and the paired `differences` of each other run from the first, with intervals.

    Raises:
        ChestlabError: If a folder holds no results, or the runs predict different kinds of target.

    Example:
        ```python
        (difference,) = chestlab.compare("runs/probe", "runs/finetune").differences
        print(difference.figures["accuracy"])
        ```
    """
    from chestlab.experiments.commands.compare import compare_runs

    return compare_runs([_folder(one) for one in (first, *others)])


def download(name: str, *, out: Location | None = None, yes: bool = False) -> Path:
    """Download a known public set, unless it has been downloaded already. Its name then works as a data path.

    Args:
        name: One of the names that `chestlab data` lists.
        out: The folder in which the set's own folder is made. By default it is `CHESTLAB_DATA`.
        yes: Start a large download without asking.

    Returns:
        The set's folder.

    Raises:
        ChestlabError: If the name is unknown, or the download fails.

    Example:
        ```python
        chestlab.download("sarscov2-ct")
        chestlab.run("robust", data="sarscov2-ct")
        ```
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
    """Do `work` in this process, or run `command` in one new process for each device. Then `read` the result."""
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
    """Return the command line that repeats this call in another process."""
    places = [f"--reuse={path}" for path in _paths(reuse)]
    if out is not None:
        places.append(f"--out={out}")
    return [name, *places, f"--settings={json.dumps(overrides, default=os.fspath)}", os.fspath(subject)]


def _overrides(settings: Mapping[str, Any] | None, mapping: LabelNames | None, **options: Any) -> dict[str, Any]:
    """Combine the arguments into nested settings. `options` are keyed by the names in `SHORT_NAMES`."""
    from chestlab.experiments.config.named_runs import with_local_runs

    # An alias such as `latest` is looked up once here, so that it is one version for all the runs of a command.
    given = with_local_runs(_with_map(unite(nest(by_dotted_key(options)), nest(settings or {})), mapping))
    from_launcher = nest(by_dotted_key({"devices": launched_processes()}))
    return merge(from_launcher, given)


def _with_map(settings: dict[str, Any], mapping: LabelNames | None) -> dict[str, Any]:
    return unite(settings, {"data": {"map": _meanings(mapping)}}) if mapping else settings


def _for_a_model(settings: dict[str, Any], mapping: LabelNames | None) -> tuple["Selection", dict[str, list[str]]]:
    """Return the rows to read, and the model's classes for each label.

    With the key `*`, the mapping renames labels while the data is read, as in `run`.
    """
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
    from chestlab.experiments.hubs.names import locate_run

    return locate_run(run if isinstance(run, str | os.PathLike) else run.path)


def _data(locations: Locations) -> list[Path]:
    from chestlab.datamodules.downloads.store import locate

    return list(map(locate, _paths(locations)))


def _path(location: Location | None) -> Path | None:
    return None if location is None else Path(location)


def _paths(locations: Locations) -> list[Path]:
    return [Path(locations)] if isinstance(locations, str | os.PathLike) else list(map(Path, locations))
