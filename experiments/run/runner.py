"""Running a recipe: each step in order, unless it is done already, and then the evaluation."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from chestlab.datamodules.snapshot import Snapshot
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.distributed.cluster import Cluster, join_cluster
from chestlab.experiments.distributed.workers import Workers, open_workers
from chestlab.experiments.hubs.wandb_session import in_sweep
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.reporting.tracking import Tracker
from chestlab.experiments.run.beginning import check_ranks_agree, introduce, write_inputs
from chestlab.experiments.run.ensemble import finish_folds
from chestlab.experiments.run.finish_trial import finish_trial, is_scored
from chestlab.experiments.run.identity import identity_of
from chestlab.experiments.run.preparation import Prepared, check_available, prepare
from chestlab.experiments.run.products import PRODUCTS
from chestlab.experiments.run.repair import missing_results, output_hashes, result_files
from chestlab.experiments.run.side_by_side import Job, run_side_by_side
from chestlab.experiments.run.steps import run_step
from chestlab.experiments.run.sweeps import sweep_notice
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.skipped_rows import write_skipped
from chestlab.ownership import make_way
from chestlab.terminal import notify, progress, say, time_left


def run(
    config: RunConfig,
    cluster: Cluster,
    out: Path | None = None,
    reuse: Sequence[Path] = (),
    original: Path | None = None,
    snapshot: Snapshot | None = None,
) -> Prepared:
    """Start or resume a run, and print its results. All ranks must call this together.

    The arguments are those of `prepare`.

    Returns:
        The prepared run, whose folder now holds the results.

    Raises:
        ChestlabError: If `prepare` rejects the run, workers are asked for without folds, or training diverges.
    """
    if config.hardware.has_workers and not (config.folds or config.leave_out):
        raise ChestlabError(
            "--workers and --hardware.slurm are for --folds, --leave-out and studies. A single run uses --devices."
        )
    with open_workers(config.hardware) as workers:
        prepared = prepare(on_ranks(config, cluster), cluster, out, reuse, original, snapshot)
        _carry_out(prepared, FeatureStore(cluster), os.environ.get("WANDB_RUN_ID"), workers)
    cluster.on_leader(lambda: _conclude(prepared))
    if notice := sweep_notice(prepared.plan.config, prepared.folder.path):
        notify(notice)
    return prepared


def on_ranks(config: RunConfig, cluster: Cluster) -> RunConfig:
    """Return `config` with the number of devices set to the number of ranks that `cluster` really has."""
    return config.model_copy(update={"hardware": config.hardware.model_copy(update={"devices": cluster.size})})


def run_each(
    runs: Mapping[str, Callable[[], Prepared]],
    root: Path,
    cluster: Cluster,
    workers: Workers | None,
    features: FeatureStore | None = None,
    after_each: Callable[[], None] = lambda: None,
    more_to_come: bool = False,
) -> None:
    """Carry out several runs, such as the folds of a run or the trials of a study. All ranks call this together.

    Args:
        runs: For each run's name, the function that prepares it. Without workers, it is called when the run's turn
            has come, so that it can find what the earlier runs have made.
        root: The folder that holds the runs, and the workers' logs.
        cluster: The ranks on which each run trains in turn.
        workers: If given, the runs go on side by side on these instead.
        features: Shared by runs that go in turn. By default each has its own.
        after_each: Called on the leader after each run or, with workers, once they have all ended.
        more_to_come: Keep the workers for a further call.

    Raises:
        ChestlabError: If a run fails. With workers, the others are finished first.
    """
    if workers:
        planned = {name: prepare_run() for name, prepare_run in progress(runs.items(), "Planning")}
        siblings = [one.folder.path for one in planned.values()]
        try:
            run_side_by_side([as_job(name, one, siblings) for name, one in planned.items()], workers, root)
        finally:
            if not more_to_come:  # this process may score on a worker's GPU next, which exclusive-process mode refuses
                workers.close()
            after_each()
        return
    latest = 0.0  # the first run also does the work that the others reuse, so only the latest says how long one takes
    for number, (name, prepare_run) in enumerate(runs.items(), 1):
        started, left = time.monotonic(), f" ({time_left(latest, 1, len(runs) - number + 1)})" if number > 2 else ""
        say(f"\n[{number}/{len(runs)}] {name}{left}" if len(runs) > 1 else f"\n{name}", "bold")
        prepared = prepare_run()
        _carry_out(prepared, features or FeatureStore(cluster), None)
        cluster.on_leader(after_each)
        if not prepared.is_fold:
            cluster.on_leader(partial(_conclude, prepared))
        latest = time.monotonic() - started


def as_job(name: str, one: Prepared, siblings: Sequence[Path]) -> Job:
    """Return the prepared run `one` as a job called `name`. It may reuse what the runs in `siblings` finish first.

    The worker plans the run again for its own device, but from the same snapshot of the data.
    """
    settings = one.plan.config.model_dump()
    settings["hardware"] |= {"workers": 1, "slurm": None}
    places = one.folder.path, siblings, one.reuse, one.original
    return Job.of(
        name, one, partial(_run_in_worker, settings, *places, one.plan.data.snapshot, one.is_fold, one.is_trial)
    )


def _run_in_worker(
    settings: dict[str, Any],
    out: Path,
    siblings: Sequence[Path],
    reuse: Sequence[Path],
    original: Path | None,
    snapshot: Snapshot,
    is_fold: bool,
    is_trial: bool,
) -> None:
    os.environ.pop("WANDB_RUN_ID", None)  # it is the whole run's
    config, begun = RunConfig.model_validate(settings), [path for path in siblings if (path / "run.json").is_file()]
    with join_cluster(config.hardware.accelerator) as cluster:
        prepared = prepare(config, cluster, out, [*begun, *reuse], original, snapshot)
        _carry_out(prepared._replace(is_fold=is_fold, is_trial=is_trial), FeatureStore(cluster), None)
    if not is_trial:
        _conclude(prepared)


def _carry_out(prepared: Prepared, store: FeatureStore, wandb_id: str | None, workers: Workers | None = None) -> None:
    plan, folder, folds, cluster = prepared.plan, prepared.folder, prepared.folds, store.cluster
    check_ranks_agree(plan, cluster)
    with ExitStack() as held:

        def begin() -> str:
            held.enter_context(folder.claim(identity_of(plan), wandb_id, lambda: check_available(folder, plan)))
            write_inputs(plan, folder)
            introduce(plan, folder, prepared.is_fold)
            if not prepared.is_fold:
                write_skipped(folder.path, plan.data.skipped)
            return folder.record()["wandb_id"]

        run_id = cluster.on_leader(begin)
        if folds:
            plan = _run_folds(prepared, store, run_id, workers)
        tracker = Tracker(plan, folder)
        cluster.on_leader(lambda: held.enter_context(tracker.session()))
        context = Context(folder, cluster, tracker, store)
        held.callback(_settle, context)
        needs_stages = cluster.on_leader(
            lambda: not is_scored(folder) if prepared.is_trial else bool(missing_results(folder))
        )
        for step in plan.steps:
            run_step(step, plan, context, prepared.source_runs, needs_stages)
        if not prepared.is_trial:
            _finish(plan, folds, context)
        elif needs_stages:
            finish_trial(plan, context)
        cluster.on_leader(lambda: [wait() for wait in context.under_way])


def _finish(plan: Plan, folds: Sequence[Prepared], context: Context) -> None:
    if missing := context.cluster.on_leader(lambda: missing_results(context.folder)):
        say("\nScoring all folds" if folds else "Scoring", "bold")
        if folds:
            finish_folds(plan, [one.folder for one in folds], context, missing)
        else:
            PRODUCTS[plan.config.product].finish(plan, context, missing)
    context.cluster.on_leader(context.tracker.log_results)


def _settle(context: Context) -> None:
    """Wait for background writes, so that even a run that fails keeps its folder locked until they end."""
    for wait in context.under_way:
        with suppress(OSError):
            wait()


def _conclude(prepared: Prepared) -> None:
    product = PRODUCTS[prepared.plan.config.product]
    product.show(product.results(prepared.folder))
    say(f"Report: {prepared.folder / 'report.html'}")


def _run_folds(prepared: Prepared, store: FeatureStore, run_id: str, workers: Workers | None) -> Plan:
    """Run the folds, each of which may reuse stages of earlier ones. Return the run's plan, in their W&B group."""
    plan, folder, folds = prepared.plan, prepared.folder, prepared.folds
    name = plan.config.wandb.name or f"{plan.config.recipe}-{plan.data.split.kind}-{run_id[:6]}"
    wandb = plan.config.wandb.model_copy(update={"group": plan.config.wandb.group or name, "name": name})

    def in_wandb(one: Plan, **changes: object) -> Plan:
        return replace(one, config=one.config.model_copy(update={"wandb": wandb.model_copy(update=changes)}))

    def fold(number: int) -> Prepared:
        project = None if in_sweep() else wandb.project  # a sweep would put every fold into the trial's own run
        own = in_wandb(folds[number].plan, name=f"{name}, fold {number}", project=project, artifact=None)
        return folds[number]._replace(
            plan=own, source_runs=[one.folder for one in folds[:number]] + folds[number].source_runs
        )

    def models() -> list[dict[str, str]]:
        return [output_hashes(one.folder / "model") for one in folds]

    def drop_stale_ensemble() -> None:
        if any(map(Path.exists, result_files(folder))) and models() != before:
            make_way(result_files(folder), folder.path)

    store.will_explain(plan.data.split.part("test"))  # a frozen network meets most of them first in training
    before = store.cluster.on_leader(models)
    runs = {f"fold {number}": partial(fold, number) for number in range(len(folds))}
    run_each(runs, folder.path, store.cluster, workers, store, drop_stale_ensemble)
    return in_wandb(plan)
