"""Preparing a run: finding its folder and the runs that it can reuse, and checking it. No output is written."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from chestlab import __version__
from chestlab.datamodules.sets import places_of, root_of
from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits.protocols import fold_count
from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.config.schema import OTHER_DATA, RunConfig
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.hubs.wandb_session import in_sweep
from chestlab.experiments.run.folds import fold_config, repeated_fold, whole_plan
from chestlab.experiments.run.identity import changed_settings, differences, setting_changes, short_hash
from chestlab.experiments.run.lungs_choice import lungs_notice, settle_lungs
from chestlab.experiments.stages.plan import Plan, make_plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.weights import check_steps
from chestlab.experiments.store.folder import RunFolder, find_runs
from chestlab.experiments.store.migrations import as_it_ran, format_1_stage, format_of
from chestlab.experiments.store.stored import StoredRun
from chestlab.experiments.store.trained_on import saw_other_pixels
from chestlab.ownership import check_outside_data
from chestlab.terminal import notify


class Prepared(NamedTuple):
    """A run that has passed every check, and can begin.

    Attributes:
        plan: Its plan.
        folder: Its run folder.
        source_runs: The runs whose stages it may reuse.
        reuse: The paths that were given as `--reuse`.
        original: The run whose config.yaml it repeats.
        folds: Its folds, each a prepared run of its own.
        is_fold: Whether it is itself a fold of another run.
        is_trial: Whether it is an inner fold of a search, which ends with its scores alone.
    """

    plan: Plan
    folder: RunFolder
    source_runs: list[RunFolder]
    reuse: Sequence[Path]
    original: Path | None
    folds: tuple["Prepared", ...] = ()
    is_fold: bool = False
    is_trial: bool = False


def prepare(
    config: RunConfig,
    cluster: Cluster,
    out: Path | None,
    reuse: Sequence[Path],
    original: Path | None = None,
    snapshot: Snapshot | None = None,
) -> Prepared:
    """Plan a run, choose its folder, and check everything that could fail later. All ranks must call this together.

    Args:
        config: The run's settings.
        cluster: The ranks.
        out: The run folder. By default it is under `runs/`, and named by a hash.
        reuse: Runs, studies, or folders of them, whose matching stages are reused.
        original: The run whose config.yaml this one repeats.
        snapshot: Data that was read before. By default it is read now, once for all folds.

    Raises:
        ChestlabError: If the settings, data or weights cannot be used, or the folder holds something else.
    """
    if in_sweep():  # a sweep may try the same values twice, so each trial gets its own folder
        trial = os.environ["WANDB_RUN_ID"]
        out = out / trial if out else Path("runs") / f"{_name(config)}-{trial}"
    snapshot, resumed = snapshot or Snapshot(), cluster.on_leader(lambda: _stored_settings(out))
    settled = cluster.everywhere(lambda: settle_lungs(config, snapshot, resumed.get("lungs")))
    notice = lungs_notice(config, settled)
    if notice:  # before the images are decoded, which can take long
        snapshot.once(notice, lambda: notify(notice))
    prepare_run = _with_folds if config.folds or config.leave_out else _single
    prepared = prepare_run(settled, cluster, out, reuse, original, snapshot)
    if notice:
        prepared.plan.data.notices.append(notice)
    return prepared


def _stored_settings(run: Path | None) -> dict[str, Any]:
    return RunFolder(run).record()["identity"]["settings"] if run and (run / "run.json").is_file() else {}


def _with_folds(
    config: RunConfig,
    cluster: Cluster,
    out: Path | None,
    reuse: Sequence[Path],
    original: Path | None,
    snapshot: Snapshot,
) -> Prepared:
    out = out or cluster.on_leader(lambda: _find_older_folds(config, snapshot))
    for resumed in filter(None, [out, original]):
        config = _as_it_ran(config, resumed, cluster)
    if out is None:
        first = cluster.everywhere(lambda: make_plan(fold_config(config, 0), snapshot=snapshot))
        out = Path("runs") / f"{_name(config)}-{short_hash(first)}"
    folder = RunFolder(out)
    cluster.on_leader(lambda: _check_is_free(folder, lambda: setting_changes(folder, config)))

    def prepare_fold(number: int) -> Prepared:
        repeated = cluster.on_leader(lambda: repeated_fold(original, number))
        return _single(fold_config(config, number), cluster, folder.fold(number).path, reuse, repeated, snapshot)

    folds = [prepare_fold(0)]
    folds += map(prepare_fold, range(1, fold_count(folds[0].plan.data.split.images, folds[0].plan.config.split)))
    plan = whole_plan(config, [one.plan for one in folds])
    cluster.on_leader(lambda: check_available(folder, plan))
    return Prepared(plan, folder, [], reuse, original, tuple(one._replace(is_fold=True) for one in folds))


def _single(
    config: RunConfig,
    cluster: Cluster,
    out: Path | None,
    reuse: Sequence[Path],
    original: Path | None,
    snapshot: Snapshot,
) -> Prepared:
    name = _name(config)
    out = out or cluster.on_leader(lambda: find_older_run(config, Path("runs").glob(f"{name}-{'?' * 8}"), snapshot))
    for resumed in filter(None, [out, original]):
        config = _as_it_ran(config, resumed, cluster)
    source_runs = cluster.on_leader(lambda: find_runs(reuse))
    own = cluster.on_leader(lambda: _with_these_settings(RunFolder(out), config) if out else None)
    related = [RunFolder(original), *source_runs] if original else source_runs
    relatives = cluster.on_leader(lambda: list(_splits_of(related, config)))
    precision = cluster.precision(config.hardware.precision)
    plan = cluster.everywhere(lambda: make_plan(config, own, relatives, precision, snapshot))
    folder = RunFolder(out or Path("runs") / f"{name}-{short_hash(plan)}")

    def check() -> list[RunFolder]:
        check_outside_data(folder.path, _data_places(plan))
        check_available(folder, plan)
        usable = [source_run for source_run in source_runs if _can_reuse(source_run, plan)]
        check_steps(step for step in plan.steps if not any(stage_to_reuse(one, step) for one in [folder, *usable]))
        for logger in config.loggers:
            logger.load()
        return usable

    return Prepared(plan, folder, cluster.on_leader(check), reuse, original)


def _data_places(plan: Plan) -> Iterator[Path]:
    pretrain = plan.data.pretrain.images if plan.data.pretrain else None
    read = {"path": plan.data.split.images, "unlabeled": plan.data.unlabeled, "pretrain": pretrain}
    for name in ("path", *OTHER_DATA):
        if data := getattr(plan.config.data, name):
            images = read.get(name)
            yield from places_of(data, images.rows["file"] if images else ())


def check_available(folder: RunFolder, plan: Plan) -> None:
    """Check that `folder` is new or empty, or holds the very run of `plan`.

    Raises:
        ChestlabError: If it holds anything else.
    """
    _check_is_free(folder, lambda: differences(folder, plan))


def _check_is_free(folder: RunFolder, find_changes: Callable[[], list[str]]) -> None:
    if (folder / "run.json").is_file():
        if changes := find_changes():
            raise ChestlabError(
                f"{folder.path} holds a different run:{bullet_list(changes)}\n"
                f"Choose another --out. With --reuse {folder.path} it takes over the stages that still match."
            )
    elif not folder.is_empty:
        raise ChestlabError(f"{folder.path} exists and is not a run folder. Choose a new or empty one as --out.")


def stage_to_reuse(source_run: RunFolder, step: Step) -> str | None:
    """Return the name of the finished stage in `source_run` that matches `step`, or None if there is none."""
    return source_run.find_stage(step.key) or format_1_stage(source_run, step)


def find_older_run(config: RunConfig, paths: Iterable[Path], snapshot: Snapshot) -> Path | None:
    """Return the one of `paths` in which another version of chestlab ran `config`, or None.

    That version may have given the folder another name. The data is read through `snapshot`.
    """
    root = root_of(config.data.path or Path())
    for folder in map(RunFolder, sorted(paths)):
        with suppress(ChestlabError):
            then = as_it_ran(config, format_of(folder))
            stored = folder.record()["chestlab"] != __version__ and _with_these_settings(folder, then)
            is_likely = stored and (root / stored.rows["file"][0]).exists()
            if stored and is_likely and not differences(folder, make_plan(then, stored, snapshot=snapshot)):
                return folder.path
    return None


def _find_older_folds(config: RunConfig, snapshot: Snapshot) -> Path | None:
    wholes = {RunFolder(path).fold(0).path: path for path in Path("runs").glob(f"{_name(config)}-{'?' * 8}")}
    first = find_older_run(fold_config(config, 0), [fold for fold in wholes if (fold / "run.json").is_file()], snapshot)
    return first and wholes[first]


def _as_it_ran(config: RunConfig, run: Path, cluster: Cluster) -> RunConfig:
    """Only the leader can read the folder. Each rank keeps its own paths."""
    stored_format = cluster.on_leader(lambda: format_of(RunFolder(run)))
    return as_it_ran(config, stored_format)


def _name(config: RunConfig) -> str:
    return "".join(letter if letter.isalnum() else "-" for letter in config.recipe)


def _with_these_settings(folder: RunFolder, config: RunConfig) -> StoredRun | None:
    if not (folder / "run.json").is_file() or changed_settings(folder.record()["identity"]["settings"], config):
        return None
    return StoredRun.read(folder)


def _splits_of(folders: Iterable[RunFolder], config: RunConfig) -> Iterator[StoredRun]:
    """A run for each different split that was made with the same split settings."""
    seen = set()
    for folder in folders:
        identity = folder.record()["identity"]
        changed = changed_settings(identity["settings"], config)
        differs = any(
            key.startswith(("split.", "folds", "leave_out")) or (key == "seed" and config.split.seed is None)
            for key in changed
        )
        if not differs and identity["data"] not in seen and (stored := StoredRun.read(folder)):
            seen.add(identity["data"])
            yield stored


def _can_reuse(source_run: RunFolder, plan: Plan) -> bool:
    """Return whether a run's stages can be reused. A key does not cover how another version decoded the images."""
    if source_run.record()["chestlab"] == __version__ or not any(
        stage_to_reuse(source_run, step) for step in plan.steps
    ):
        return True
    if saw_other_pixels(source_run, plan.data.split.images):
        notify(f"Nothing is reused from {source_run.path}: it read these files as other images.")
        return False
    return True
