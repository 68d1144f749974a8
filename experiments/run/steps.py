"""Carrying out one step of a run: skipping it, copying it from another run, or running it."""

import time
from typing import Any

from chestlab.experiments.run.preparation import stage_to_reuse
from chestlab.experiments.run.repair import is_intact, output_hashes, result_files
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import through_lungs
from chestlab.experiments.store.folder import CHECKPOINT, RunFolder
from chestlab.experiments.store.migrations import format_1_key
from chestlab.ownership import make_way
from chestlab.terminal import say


def run_step(step: Step, plan: Plan, context: Context, source_runs: list[RunFolder], is_needed: bool) -> None:
    """Make sure that a step is done. All ranks must call this together.

    If the step's output changes, the run's results are removed and the steps that read it are started again.

    Args:
        step: The step.
        plan: The plan that it belongs to.
        context: The run's context.
        source_runs: The runs from which a matching stage may be copied.
        is_needed: Whether the step's files are still needed. If the results are complete, they may have been deleted.
    """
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
        for source_run in source_runs:
            if (source := stage_to_reuse(source_run, step)) and is_intact(source_run, source):
                folder.take_over(step.name, source_run, source)
                say(f"Stage {step.name}: reused from {source_run.path}")
                context.tracker.replay(step)
                return source_run.done(source) | {"reused": True}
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
