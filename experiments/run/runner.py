"""Running a recipe: its steps in order, each skipped if done, then the evaluation."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from chestlab.datamodules.snapshot import Snapshot
from chestlab.errors import ChestlabError
from chestlab.experiments.config.recipes import dump_config, load_config
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.distributed.cluster import Cluster, join_cluster
from chestlab.experiments.distributed.workers import Workers, open_workers
from chestlab.experiments.evaluation.mask_scoring import read_scores
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.reporting.summary import print_classes_by_site, print_results
from chestlab.experiments.reporting.tracking import Tracker
from chestlab.experiments.run.ensemble import finish_folds
from chestlab.experiments.run.finish import finish
from chestlab.experiments.run.finish_segmenter import finish_segmenter
from chestlab.experiments.run.folds import repeated_fold
from chestlab.experiments.run.identity import changed_settings, identity_of
from chestlab.experiments.run.lungs_choice import WHOLE_IMAGES
from chestlab.experiments.run.preparation import Prepared, check_available, in_sweep, prepare, stage_to_reuse
from chestlab.experiments.run.repair import is_intact, lacking_results, output_hashes, result_files
from chestlab.experiments.run.side_by_side import Job, run_side_by_side
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import through_lungs
from chestlab.experiments.store.folder import CHECKPOINT, SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.migrations import format_1_key
from chestlab.experiments.store.skipped_rows import write_skipped
from chestlab.experiments.store.stored import StoredRun, split_fingerprint
from chestlab.experiments.store.tables import write_csv
from chestlab.ownership import foreign, make_way, remember
from chestlab.storage import fingerprint, write_file
from chestlab.terminal import notify, say


def run(
    config: RunConfig,
    cluster: Cluster,
    out: Path | None = None,
    reuse: Sequence[Path] = (),
    original: Path | None = None,
    snapshot: Snapshot | None = None,
) -> Prepared:
    """Start the run, or resume it. All ranks call this together."""
    config = config.model_copy(update={"hardware": config.hardware.model_copy(update={"devices": cluster.size})})
    if config.hardware.has_workers and not (config.folds or config.leave_out):
        raise ChestlabError(
            "--workers and --hardware.slurm are for --folds, --leave-out and studies. A single run uses --devices."
        )
    with open_workers(config.hardware) as workers:
        prepared = prepare(config, cluster, out, reuse, original, snapshot)
        run_folds = partial(_folds_side_by_side, workers, reuse, original) if workers else None
        _carry_out(prepared, FeatureStore(cluster), os.environ.get("WANDB_RUN_ID"), run_folds=run_folds)

    def conclude() -> None:
        print_results(read_scores(prepared.folder.path)[0] if config.only_segments else prepared.folder.results())
        say(f"Report: {prepared.folder / 'report.html'}")

    cluster.on_leader(conclude)
    return prepared


def as_job(
    name: str, one: Prepared, siblings: Sequence[Path], reuse: Sequence[Path], original: Path | None = None
) -> Job:
    """The run, for a worker. It may take over the stages that its `siblings` have finished by the time it starts.

    The worker plans it again for its own device, but from the snapshot of the data that `one` was planned from.
    """
    settings = one.plan.config.model_dump()
    settings["hardware"] |= {"workers": 1, "slurm": None}
    work = partial(_run_in_worker, settings, one.folder.path, siblings, reuse, original, one.plan.data.snapshot)
    return Job.of(name, one, work)


def _run_in_worker(
    settings: dict[str, Any],
    out: Path,
    siblings: Sequence[Path],
    reuse: Sequence[Path],
    original: Path | None,
    snapshot: Snapshot,
) -> None:
    os.environ.pop("WANDB_RUN_ID", None)  # it is the whole run's
    config, begun = RunConfig.model_validate(settings), [path for path in siblings if (path / "run.json").is_file()]
    with join_cluster(config.hardware.accelerator) as cluster:
        prepared = prepare(config, cluster, out, [*begun, *reuse], original, snapshot)
        _carry_out(prepared, FeatureStore(cluster), None, is_fold=config.split.member)
    print_results(prepared.folder.results())


def _carry_out(
    prepared: Prepared,
    store: FeatureStore,
    wandb_id: str | None,
    is_fold: bool = False,
    run_folds: Callable[[Sequence[Prepared], RunFolder], None] | None = None,
) -> None:
    (plan, folder, donors, folds), cluster = prepared, store.cluster
    _check_ranks_agree(plan, cluster)
    with ExitStack() as held:

        def begin() -> str:
            held.enter_context(folder.claim(identity_of(plan), wandb_id, lambda: check_available(folder, plan)))
            _write_inputs(plan, folder)
            _introduce(plan, folder, is_fold)
            if not is_fold:
                write_skipped(folder.path, plan.data.skipped)
            return folder.record()["wandb_id"]

        run_id = cluster.on_leader(begin)
        if folds:
            plan = _run_folds(prepared, cluster, run_id, run_folds or partial(_folds_in_turn, store))
        tracker = Tracker(plan, folder)
        cluster.on_leader(lambda: held.enter_context(tracker.session()))
        context = Context(folder, cluster, tracker, store)
        held.callback(_settle, context)
        needs_stages = bool(cluster.on_leader(lambda: lacking_results(folder)))
        for step in plan.steps:
            _run_step(step, plan, context, donors, needs_stages)
        if lacking := cluster.on_leader(lambda: lacking_results(folder)):
            say("\nScoring all folds" if folds else "Scoring", "bold")
            if folds:
                finish_folds(plan, [one.folder for one in folds], context, lacking)
            else:
                (finish_segmenter if plan.config.only_segments else finish)(plan, context, lacking)
        cluster.on_leader(tracker.log_results)
        cluster.on_leader(lambda: [wait() for wait in context.under_way])


def _settle(context: Context) -> None:
    """Even a run that fails keeps its folder locked until nothing more is written there."""
    for wait in context.under_way:
        with suppress(OSError):
            wait()


def _run_folds(
    prepared: Prepared, cluster: Cluster, run_id: str, run_all: Callable[[Sequence[Prepared], RunFolder], None]
) -> Plan:
    """Each may reuse the stages of those before it. Returns the whole run's plan, in the folds' W&B group."""
    plan, folder, _, folds = prepared
    wandb = plan.config.wandb
    name = wandb.name or f"{plan.config.recipe}-{plan.data.split.kind}-{run_id[:6]}"
    wandb = wandb.model_copy(update={"group": wandb.group or name, "name": name})

    def in_wandb(one: Plan, **changes: object) -> Plan:
        return replace(one, config=one.config.model_copy(update={"wandb": wandb.model_copy(update=changes)}))

    # In a sweep, wandb would put every fold into the trial's own run.
    project = None if in_sweep() else wandb.project
    named = [in_wandb(fold.plan, name=f"{name}, fold {number}", project=project) for number, fold in enumerate(folds)]
    run_all([fold._replace(plan=own) for fold, own in zip(folds, named, strict=True)], folder)
    return in_wandb(plan)


def _folds_in_turn(store: FeatureStore, folds: Sequence[Prepared], whole: RunFolder) -> None:
    for number, fold in enumerate(folds):
        say(f"\nFold {number} ({number + 1} of {len(folds)})", "bold")
        earlier = [one.folder for one in folds[:number]]
        before = store.cluster.on_leader(partial(_models_of, [fold]))
        _carry_out(fold._replace(donors=earlier + fold.donors), store, None, is_fold=True)
        if before != store.cluster.on_leader(partial(_models_of, [fold])):
            store.cluster.on_leader(lambda: make_way(result_files(whole), whole.path))


def _folds_side_by_side(
    workers: Workers, reuse: Sequence[Path], original: Path | None, folds: Sequence[Prepared], whole: RunFolder
) -> None:
    jobs, before = [], _models_of(folds)
    for number, fold in enumerate(folds):
        repeated = repeated_fold(original, number)
        jobs.append(as_job(f"fold {number}", fold, [one.folder.path for one in folds[:number]], reuse, repeated))
    try:
        run_side_by_side(jobs, workers, whole.path)
    finally:
        if before != _models_of(folds):
            make_way(result_files(whole), whole.path)


def _models_of(folds: Sequence[Prepared]) -> list[dict[str, str]]:
    return [output_hashes(fold.folder / "model") for fold in folds]


def _check_ranks_agree(plan: Plan, cluster: Cluster) -> None:
    identities = cluster.gather(fingerprint(identity_of(plan)))

    def check() -> None:
        if len(set(identities)) > 1:
            raise ChestlabError(
                "The ranks see different data or settings. Every node needs the same files and command."
            )

    cluster.on_leader(check)


def _write_inputs(plan: Plan, folder: RunFolder) -> None:
    """Their paths are brought up to date. If the user has changed one and it still serves, it stays as it is."""
    config, splits, rows = folder / "config.yaml", folder / "splits.csv", plan.data.split.images.rows
    if not (foreign([config]) and _describes(config, folder)):
        make_way(foreign([config]))
        write_file(config, dump_config(plan.config))
        remember(config)
    if not (foreign([splits]) and StoredRun.read(folder)) and split_fingerprint(rows) == plan.data.fingerprint:
        make_way(foreign([splits]))
        write_csv(splits, rows[SPLIT_COLUMNS])
        remember(splits)


def _describes(config: Path, folder: RunFolder) -> bool:
    try:
        return not changed_settings(folder.record()["identity"]["settings"], load_config(str(config)))
    except ChestlabError:
        return False


def _introduce(plan: Plan, folder: RunFolder, is_fold: bool) -> None:
    split, table = plan.data.split, plan.data.split.images.table
    counts = split.images.rows["split"].value_counts()
    if not is_fold:
        say(f"{plan.config.recipe}, {plan.config.profile} profile -> {folder.path}", "bold")
        classes = ", ".join(split.images.classes)
        say(f"{'Synthetic ' * table.synthetic}{table.layout}: {len(split.images)} {split.images.level}s of {classes}")
        if not plan.config.only_segments:
            print_classes_by_site(split.images.rows, table.label_kind)
    if not plan.folds:
        sizes = ", ".join(f"{counts.get(side, 0)} {side}" for side in ("train", "val", "test"))
        say(f"{split.description[0].upper()}{split.description[1:]}: {sizes}")
    for notice in [] if is_fold else plan.data.notices:
        if notice != WHOLE_IMAGES:  # that was said first of all
            notify(notice)


def _run_step(step: Step, plan: Plan, context: Context, donors: list[RunFolder], is_needed: bool) -> None:
    """Where the results are whole, the stage's output is not needed, and may have been deleted."""
    folder, cluster = context.folder, context.cluster
    record = {"key": step.key, "kind": step.stage.kind, "inputs": {source.name: source.key for source in step.inputs}}

    def is_settled() -> bool:
        if folder.done(step.name).get("key") == step.key and (not is_needed or is_intact(folder, step.name)):
            (folder.stage(step.name) / f".{CHECKPOINT}.partial").unlink(missing_ok=True)  # a kill cut it short
            is_as_new = step.key in (step.key_as_new, format_1_key(step))
            say(f"Stage {step.name}: already done{'' if is_as_new else ', though a new run would make it differently'}")
            return True
        return False

    if cluster.on_leader(is_settled):
        return
    place = folder.stage(step.name)
    before = cluster.on_leader(lambda: folder.done(step.name).get("files") or output_hashes(place))

    def reuse() -> dict[str, Any] | None:
        for donor in donors:
            if (source := stage_to_reuse(donor, step)) and is_intact(donor, source):
                folder.take_over(step.name, donor, source)
                say(f"Stage {step.name}: reused from {donor.path}")
                context.tracker.replay(step)
                return donor.done(source) | {"reused": True}
        return None

    def mark_done(facts: dict[str, Any]) -> None:
        if (files := output_hashes(place)) != before:  # what was built on its earlier output no longer holds
            make_way(result_files(folder), folder.path)
            for later in (other for other in plan.steps if step in other.inputs):
                folder.reopen(later.name)
        folder.mark_done(step.name, facts | record | {"files": files})

    if (facts := cluster.on_leader(reuse)) is None:
        say(f"Stage {step.name}", "bold")
        started = time.perf_counter()
        facts = step.stage.run(through_lungs(step, context), context) | {"seconds": time.perf_counter() - started}
    cluster.on_leader(lambda: mark_done(facts))
