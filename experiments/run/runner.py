"""Running a recipe: its steps in order, each skipped if done, then the evaluation."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from chestlab.errors import ChestlabError
from chestlab.experiments.config.recipes import dump_config, load_config
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.inference.features import FeatureStore
from chestlab.experiments.migrations import format_1_key
from chestlab.experiments.reporting.summary import print_results
from chestlab.experiments.reporting.tracking import Tracker
from chestlab.experiments.run.ensemble import finish_folds
from chestlab.experiments.run.finish import finish
from chestlab.experiments.run.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.run.identity import changed_settings, identity_of
from chestlab.experiments.run.plan import Plan
from chestlab.experiments.run.preparation import Prepared, check_available, in_sweep, prepare, stage_to_reuse
from chestlab.experiments.run.repair import is_intact, lacking_results, output_hashes, result_files
from chestlab.experiments.run.stored import StoredRun, split_fingerprint
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.step import Step
from chestlab.experiments.tables import write_csv
from chestlab.experiments.training.cluster import Cluster
from chestlab.ownership import foreign, make_way, remember
from chestlab.storage import fingerprint, write_file
from chestlab.terminal import notify, say


def run(
    config: RunConfig,
    cluster: Cluster,
    out: Path | None = None,
    reuse: Sequence[Path] = (),
    original: Path | None = None,
) -> Prepared:
    """Start the run, or resume it. All ranks call this together."""
    config = config.model_copy(update={"hardware": config.hardware.model_copy(update={"devices": cluster.size})})
    prepared = prepare(config, cluster, out, reuse, original)
    _carry_out(prepared, FeatureStore(cluster), os.environ.get("WANDB_RUN_ID"))

    def conclude() -> None:
        print_results(prepared.folder.results())
        say(f"Report: {prepared.folder / 'report.html'}")

    cluster.on_leader(conclude)
    return prepared


def _carry_out(prepared: Prepared, store: FeatureStore, wandb_id: str | None, is_fold: bool = False) -> None:
    (plan, folder, donors, folds), cluster = prepared, store.cluster
    _check_ranks_agree(plan, cluster)
    with ExitStack() as held:

        def begin() -> str:
            held.enter_context(folder.claim(identity_of(plan), wandb_id, lambda: check_available(folder, plan)))
            _write_inputs(plan, folder)
            _introduce(plan, folder, is_fold)
            return folder.record()["wandb_id"]

        run_id = cluster.on_leader(begin)
        if folds:
            plan = _run_folds(prepared, store, run_id)
        tracker = Tracker(plan, folder)
        cluster.on_leader(lambda: held.enter_context(tracker.session()))
        context = Context(folder, cluster, tracker, store)
        needs_stages = bool(cluster.on_leader(lambda: lacking_results(folder)))
        for step in plan.steps:
            _run_step(step, plan, context, donors, needs_stages)
        if lacking := cluster.on_leader(lambda: lacking_results(folder)):
            say("\nScoring all folds" if folds else "Scoring", "bold")
            if folds:
                finish_folds(plan, [one.folder for one in folds], context, lacking)
            else:
                finish(plan, context, lacking)
        cluster.on_leader(tracker.log_results)


def _run_folds(prepared: Prepared, store: FeatureStore, run_id: str) -> Plan:
    """Each may reuse the stages of those before it. Returns the whole run's plan, in the folds' W&B group."""
    plan, folder, _, folds = prepared
    cluster, wandb = store.cluster, plan.config.wandb
    name = wandb.name or f"{plan.config.recipe}-{plan.data.split.kind}-{run_id[:6]}"
    wandb = wandb.model_copy(update={"group": wandb.group or name, "name": name})

    def in_wandb(one: Plan, **changes: object) -> Plan:
        return replace(one, config=one.config.model_copy(update={"wandb": wandb.model_copy(update=changes)}))

    for number, fold in enumerate(folds):
        say(f"\nFold {number} ({number + 1} of {len(folds)})", "bold")
        # In a sweep, wandb would put every fold into the trial's own run.
        own = in_wandb(fold.plan, name=f"{name}, fold {number}", project=None if in_sweep() else wandb.project)
        earlier = [one.folder for one in folds[:number]]
        before = cluster.on_leader(partial(output_hashes, fold.folder / "model"))
        _carry_out(fold._replace(plan=own, donors=earlier + fold.donors), store, None, is_fold=True)
        if before != cluster.on_leader(partial(output_hashes, fold.folder / "model")):
            cluster.on_leader(lambda: make_way(result_files(folder), folder.path))
    return in_wandb(plan)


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
        say(f"{'Synthetic ' * table.synthetic}{table.layout}: {len(split.images)} images of {classes}")
    if not plan.folds:
        sizes = ", ".join(f"{counts.get(side, 0)} {side}" for side in ("train", "val", "test"))
        say(f"{split.description[0].upper()}{split.description[1:]}: {sizes}")
    for notice in [] if is_fold else plan.data.notices:
        notify(notice)


def _run_step(step: Step, plan: Plan, context: Context, donors: list[RunFolder], is_needed: bool) -> None:
    """Where the results are whole, the stage's output is not needed, and may have been deleted."""
    folder, cluster = context.folder, context.cluster
    record = {"key": step.key, "kind": step.stage.kind, "inputs": {source.name: source.key for source in step.inputs}}

    def is_settled() -> bool:
        if folder.done(step.name).get("key") == step.key and (not is_needed or is_intact(folder, step.name)):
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
        facts = step.stage.run(step, context) | {"seconds": time.perf_counter() - started}
    cluster.on_leader(lambda: mark_done(facts))
