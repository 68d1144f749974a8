"""Running a recipe: its steps in order, each skipped if done, then the evaluation."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from chestlab.errors import ChestlabError
from chestlab.experiments.cluster import Cluster
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.recipes import dump_config
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.evaluation.summary import print_results
from chestlab.experiments.plan import Plan, Step, make_plan
from chestlab.experiments.run_folder import SPLIT_COLUMNS, RunFolder, check_outside_data, find_runs
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.finish import finish
from chestlab.experiments.stages.head import extract_features, fit_head
from chestlab.experiments.stages.training import train
from chestlab.experiments.stages.weights import check_buildable
from chestlab.experiments.tables import write_csv
from chestlab.experiments.tracking import Tracker
from chestlab.storage import fingerprint, write_file
from chestlab.terminal import notify, say

_STEP_KINDS: dict[str, Callable[[Step, Context], dict[str, Any]]] = {
    "moco": train,
    "pretrain": train,
    "classifier": train,
    "features": extract_features,
    "head": fit_head,
}


def run(config: RunConfig, cluster: Cluster, out: Path | None = None, reuse: Sequence[Path] = ()) -> RunFolder:
    """Start the run, or resume it. All ranks call this together."""
    config = config.model_copy(update={"hardware": config.hardware.model_copy(update={"devices": cluster.size})})
    plan = cluster.everywhere(lambda: make_plan(config))
    folder = cluster.on_leader(lambda: check_run(plan, out, reuse))
    _check_ranks_agree(plan, cluster)
    with ExitStack() as held:
        tracker = Tracker(plan, folder)

        def begin() -> None:
            held.enter_context(folder.claim(_identity(plan), os.environ.get("WANDB_RUN_ID")))
            write_file(folder / "config.yaml", dump_config(config))
            write_csv(folder / "splits.csv", plan.data.split.images.rows[SPLIT_COLUMNS])
            _introduce(plan, folder)
            held.enter_context(tracker.session())

        cluster.on_leader(begin)
        context = Context(folder, cluster, tracker)
        donors = cluster.on_leader(lambda: find_runs(reuse))
        for step in plan.steps:
            _run_step(step, context, donors)
        if not cluster.on_leader(lambda: folder.is_finished):
            say("Scoring", "bold")
            finish(plan, context)

        def conclude() -> None:
            print_results(folder.metrics())
            say(f"Report: {folder / 'report.html'}")
            tracker.log_results()

        cluster.on_leader(conclude)
    return folder


def check_run(plan: Plan, out: Path | None, reuse: Sequence[Path]) -> RunFolder:
    """Choose the run's folder, and refuse whatever would fail later, before anything is written to it."""
    identity, data = _identity(plan), plan.config.data
    name = "".join(letter if letter.isalnum() else "-" for letter in plan.config.recipe)
    path = out or Path("runs") / f"{name}-{fingerprint(identity)[:8]}"
    if "WANDB_SWEEP_ID" in os.environ and "WANDB_RUN_ID" in os.environ:  # a sweep may try the same values twice
        path = path / os.environ["WANDB_RUN_ID"] if out else path.with_name(f"{name}-{os.environ['WANDB_RUN_ID']}")
    check_outside_data(path, [data.path, data.unlabeled, data.pretrain])
    folder, donors = RunFolder(path), find_runs(reuse)
    folder.check_available(identity)
    for donor in donors:
        donor.record()
    check_buildable(step for step in plan.steps if not any(one.find_stage(step.key) for one in [folder, *donors]))
    return folder


def _identity(plan: Plan) -> dict[str, Any]:
    settings = plan.config.shareable()
    return {
        "settings": flatten(settings | {"tree": plan.tree.to_list()}),
        "data": plan.data_fingerprint,
        "steps": {step.name: step.key for step in plan.steps},
    }


def _check_ranks_agree(plan: Plan, cluster: Cluster) -> None:
    identities = cluster.gather(fingerprint(_identity(plan)))

    def check() -> None:
        if len(set(identities)) > 1:
            raise ChestlabError(
                "The ranks see different data or settings. Every node needs the same files and command."
            )

    cluster.on_leader(check)


def _introduce(plan: Plan, folder: RunFolder) -> None:
    split, table = plan.data.split, plan.data.split.images.table
    counts = split.images.rows["split"].value_counts()
    say(f"{plan.config.recipe}, {plan.config.profile} profile -> {folder.path}", "bold")
    classes = ", ".join(split.images.classes)
    say(f"{'Synthetic ' * table.synthetic}{table.layout}: {len(split.images)} images of {classes}")
    say(f"{split.description.capitalize()}: " + ", ".join(f"{counts[s]} {s}" for s in ("train", "val", "test")))
    for notice in plan.data.notices:
        notify(notice)


def _run_step(step: Step, context: Context, donors: list[RunFolder]) -> None:
    folder, cluster = context.folder, context.cluster

    def is_settled() -> bool:
        if folder.done(step.name).get("key") == step.key:
            say(f"Stage {step.name}: already done")
            return True
        if donor := next((donor for donor in donors if folder.take_over(step.name, step.key, donor)), None):
            say(f"Stage {step.name}: reused from {donor.path}")
            context.tracker.replay(step)
            return True
        return False

    if cluster.on_leader(is_settled):
        return
    say(f"Stage {step.name}", "bold")
    started = time.perf_counter()
    facts = _STEP_KINDS[step.kind](step, context)
    inputs = {source.name: source.key for source in step.inputs}
    record = {"key": step.key, "kind": step.kind, "inputs": inputs, "seconds": time.perf_counter() - started}
    cluster.on_leader(lambda: folder.mark_done(step.name, record | facts))
