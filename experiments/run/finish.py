"""The end of every run: assemble the model, calibrate it on validation data, and only then open the test set."""

from typing import Any

import numpy as np

from chestlab.datamodules.audit.shortcuts import BASELINES
from chestlab.datamodules.splits import Split
from chestlab.experiments.evaluation.intervals import summarise
from chestlab.experiments.evaluation.metrics import Predictions
from chestlab.experiments.evaluation.scoring import model_blocks, prediction_blocks, run_model
from chestlab.experiments.inference.model import Model, ModelCard, NodeModel
from chestlab.experiments.reporting.report import write_report
from chestlab.experiments.run.plan import Plan
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.head import read_head
from chestlab.experiments.stages.weights import final_network
from chestlab.experiments.tables import write_csv
from chestlab.storage import FORMAT, write_json


def finish(plan: Plan, context: Context) -> None:
    folder, split, model = context.folder, plan.data.split, _assemble(plan, context)
    sensitivity = plan.config.evaluation.sensitivity
    val = run_model(model, split.part("val"), context.cluster).calibrate(sensitivity)
    test = run_model(model, split.part("test"), context.cluster)

    def write() -> None:
        predictions = test.end_to_end()
        metrics = {
            "format": FORMAT,
            "recipe": plan.config.recipe,
            "split": split.kind,
            "kept_together": split.kept_together,
            "split_description": split.description,
            "synthetic": model.card.synthetic,
            "fingerprint": plan.data_fingerprint,
            **prediction_blocks(predictions, model.card.threshold, split.kept_together == "patients"),
            **model_blocks(test),
            "val": summarise(val.end_to_end()),
            "shortcuts": _shortcuts(split, predictions),
            "notices": plan.data.notices,
        }
        metrics["operating_point"]["target_sensitivity"] = sensitivity
        model.save(folder / "model")
        plan.data.trained_on().write(folder)
        write_csv(folder / "predictions.csv", predictions.to_table(test.rows["id"]))
        write_report(plan, folder, metrics, predictions, model)
        write_json(folder / "metrics.json", metrics)  # last, as it marks the run finished

    context.cluster.on_leader(write)


def _assemble(plan: Plan, context: Context) -> Model:
    nodes = [
        NodeModel.assemble(
            final_network(step, context),
            step.network,
            read_head(step, context) if step.kind == "head" else [],
            plan.config.evaluation.mirror,
        )
        for step in plan.last_steps.values()
    ]
    split = plan.data.split
    card = ModelCard(
        classes=split.images.classes,
        positive=plan.positive,
        tree=plan.tree.to_list(),
        preprocessing=split.images.preprocessing,
        split=split.description,
        synthetic=split.images.table.synthetic,
        nodes=[node.card for node in nodes],
    )
    return Model(card, nodes)


def _shortcuts(split: Split, model: Predictions) -> dict[str, Any]:
    """What the audit's baselines score on the model's own split."""
    train, test, blocks = split.part("train"), split.part("test"), {}
    for name, baseline in BASELINES.items():
        predicted = np.searchsorted(model.classes, baseline(train, test))
        one_hot = np.eye(len(model.classes))[predicted]
        block = summarise(Predictions(model.classes, model.positive, model.label, predicted, one_hot, model.group))
        kept = ("accuracy", "balanced_accuracy")
        blocks[name] = {key: block[key] for key in kept} | {"intervals": {key: block["intervals"][key] for key in kept}}
    return blocks
