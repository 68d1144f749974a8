"""The end of a pretraining run: store the backbone, and score each task on its test images."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch

from chestlab.datamodules.batch import Task
from chestlab.experiments.config.backbone_card import BackboneCard
from chestlab.experiments.evaluation.task_scoring import score_tasks
from chestlab.experiments.metrics.pretraining import PretrainingResults, ProbeScore, TaskScore
from chestlab.experiments.model.card import CARD
from chestlab.experiments.reporting.pretraining import write_pretraining_report
from chestlab.experiments.run.repair import write_missing
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.multitask import MultiTaskStage
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import view_of
from chestlab.experiments.stages.training import TrainingStage
from chestlab.experiments.store.folder import WEIGHTS, RunFolder
from chestlab.experiments.store.tables import write_csv
from chestlab.experiments.training.probe import PROBE_FIGURES
from chestlab.lightning_modules import Backbone, Network
from chestlab.lightning_modules.networks.blueprint import Shape
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.lightning_modules.networks.publishing import publish_backbone
from chestlab.lightning_modules.networks.transfer import load_weights, read_weights, save_weights
from chestlab.storage import write_json


def finish_backbone(plan: Plan, context: Context, missing: list[str]) -> None:
    """Store the backbone and score its tasks. The arguments are those of `finish`, and all ranks call this together."""
    (last,), split, folder = plan.last_steps.values(), plan.data.split, context.folder
    network, view, test = _trained_network(last, context), view_of(last, context), split.part("test")
    tasks = last.stage.tasks(last) if isinstance(last.stage, MultiTaskStage) else []
    features = context.features.features(network, False, test, view) if tasks and len(test) else None

    def write() -> None:
        scores, table = dict[str, TaskScore](), test.rows[["id", "path", "group", "label"]]
        if features is not None:
            with torch.no_grad():
                outputs: np.ndarray = network.output.cpu().eval()(torch.from_numpy(features)).numpy()
            scores, table = score_tasks(tasks, test, outputs)
        trained_on, probe = split.part("train").rows["source"].value_counts(), plan.data.probe
        results = PretrainingResults(
            recipe=plan.config.recipe,
            split_description=split.description,
            synthetic=split.images.table.synthetic,
            trained_on=trained_on.to_dict(),
            probe_sites=sorted(set(probe.rows["source"]) - set(trained_on.index)) if probe else [],
            probe=_probe_scores([step for step in plan.steps if step.stage.pretrains], folder),
            test=scores,
            notices=plan.data.notices,
        )
        histories = {step.name: folder.history(step.name) for step in plan.steps if step.stage.pretrains}
        writers: dict[str, Callable[[], None]] = {
            "model": lambda: _save(plan, network, view, tasks, folder),
            "trained_on": lambda: plan.trained_on().write(folder),
            "predictions": lambda: write_csv(folder / "predictions.csv", table),
            "report": lambda: write_pretraining_report(folder / "report.html", results, histories),
            "metrics": lambda: results.write(folder / "metrics.json"),
        }
        write_missing(folder, writers, missing)

    context.cluster.on_leader(write)


def _trained_network(step: Step, context: Context) -> Network:
    """Load the step's network, including the layers that its stage added. Only the leader reads the file."""
    network = cast(TrainingStage, step.stage).network_to_train(step, context)
    load_weights(network, context.cluster.on_leader(lambda: read_weights(context.folder.stage(step.name) / WEIGHTS)))
    return cast(Network, network)


def _probe_scores(steps: list[Step], folder: RunFolder) -> dict[str, ProbeScore]:
    """Return the probe's AUCs at the start of the first step and at the end of the last."""
    first, last = (folder.history(step.name) for step in (steps[0], steps[-1]))
    scores = {}
    for name in PROBE_FIGURES:
        auc, gain = f"probe/{name}_auc", f"probe/{name}_gain"
        if auc in first and auc in last:
            scores[name] = ProbeScore(before=first[auc].iloc[0] - first[gain].iloc[0], after=last[auc].iloc[-1])
    return scores


def _save(plan: Plan, network: Network, view: LungView | None, tasks: list[Task], folder: RunFolder) -> None:
    backbone, settings = cast(Backbone, network.backbones[0]), plan.config.network
    card = BackboneCard(
        recipe=plan.config.recipe,
        network=Shape(
            backbones=[backbone.source],
            view=backbone.view,
            blocks=backbone.blocks if backbone.reads_blocks else [],
            spread=settings.spread,
            ignore_black=settings.ignore_black,
            lesion_output=backbone.lesion_output is not None,
        ),
        image_size=backbone.image_size,
        preprocessing=plan.data.split.images.preprocessing,
        framing=view.framing if view else None,
        segmenter_size=view.finder.size if view else None,
        tasks=tasks,
        sites=sorted(set(plan.data.split.part("train").rows["source"])),
        synthetic=plan.data.split.images.table.synthetic,
    )
    parts = {"backbones": network.backbones, "output": network.output} | ({"finder": view.finder} if view else {})
    save_weights(folder / "model" / WEIGHTS, torch.nn.ModuleDict(parts))
    publish_backbone(backbone, folder / "backbone")
    write_json(folder / "model" / CARD, card.model_dump(mode="json"))
