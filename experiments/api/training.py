"""The commands that train: `run`, `study` and `tune`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chestlab.experiments.api.arguments import LabelNames, Location, Locations, as_path, as_paths, overrides_of
from chestlab.experiments.api.processes import command_line, on_devices
from chestlab.experiments.api.results import PretrainingResult, RunResult, SegmenterResult
from chestlab.experiments.config.nesting import merge, nest, unite
from chestlab.experiments.config.options import SHORT_NAMES
from chestlab.experiments.distributed.launch import adopt_launcher

if TYPE_CHECKING:
    from chestlab.experiments.run.preparation import Prepared
    from chestlab.experiments.study.study import StudyResult
    from chestlab.experiments.tuning.outcome import SearchResult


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

    overrides = overrides_of(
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
    places = as_path(out), as_paths(reuse), file.parent if repeats_a_run else None

    def read(done: "Prepared") -> RunResult | SegmenterResult | PretrainingResult:
        if config.product == "backbone":
            return PretrainingResult(done.folder.path, PRODUCTS[config.product].results(done.folder))
        if config.product == "segmenter":
            return SegmenterResult(done.folder.path, *read_scores(done.folder.path))
        predictions = stored_predictions(done.folder, done.plan.data.split.images, done.plan.target.tree)
        return RunResult(done.folder.path, done.folder.results(), predictions)

    return on_devices(
        config.hardware,
        command_line("run", recipe, overrides, out, reuse),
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

    overrides = overrides_of(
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
    return on_devices(
        loaded.trials[0].config.hardware,
        command_line("study", name, overrides, out, reuse),
        check=lambda cluster: check_study(loaded, cluster, as_path(out), as_paths(reuse)),
        work=lambda cluster: run_study(loaded, cluster, as_path(out), as_paths(reuse)),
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
    overrides = overrides_of(unite(nest(settings or {}), chosen), mapping, **options)
    search = load_search(os.fspath(recipe), overrides)
    os.environ.pop("WANDB_RUN_ID", None)  # it would merge all the search's runs into one
    return on_devices(
        search.config.hardware,
        command_line("tune", recipe, overrides, out, reuse),
        check=lambda cluster: start_search(search, cluster, as_path(out), as_paths(reuse)),
        work=lambda cluster: run_search(search, cluster, as_path(out), as_paths(reuse)),
        read=lambda start: outcome_of(search, start),
    )
