"""The end of every run: assemble the model, calibrate it on validation data, and only then open the test set."""

from dataclasses import replace
from typing import Any

import numpy as np

from chestlab.datamodules.audit.shortcuts import BASELINES
from chestlab.datamodules.splits import Split
from chestlab.experiments.evaluation.intervals import summarise
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.scoring import calibrate, results_of, run_model
from chestlab.experiments.inference.model import Model, NodeModel
from chestlab.experiments.reporting.report import write_report
from chestlab.experiments.run.plan import Plan
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.weights import final_network
from chestlab.experiments.tables import write_csv


def finish(plan: Plan, context: Context) -> None:
    folder, split, settings = context.folder, plan.data.split, plan.config.evaluation
    nodes = [
        NodeModel.assemble(final_network(step, context), step.stage.head(step, context), settings.mirror)
        for step in plan.last_steps.values()
    ]
    model = Model.assemble(plan.target, split, nodes)
    val = calibrate(model, split.part("val"), context.cluster, settings.sensitivity)
    test = run_model(model, split.part("test"), context.cluster)

    def write() -> None:
        results = results_of(
            test.predictions,
            model.card.threshold,
            split.kept_together,
            settings.sensitivity,
            recipe=plan.config.recipe,
            split=split.kind,
            split_description=split.description,
            synthetic=model.card.synthetic,
            fingerprint=plan.data.fingerprint,
            val=summarise(val),
            shortcuts=_shortcuts(split, test.predictions),
            notices=plan.data.notices,
            **test.of_parts(),
        )
        model.save(folder / "model")
        plan.data.trained_on().write(folder)
        write_csv(folder / "predictions.csv", test.predictions.to_table())
        write_report(plan, folder, results, test.predictions, model)
        results.write(folder / "metrics.json")  # last, as it marks the run finished

    context.cluster.on_leader(write)


def _shortcuts(split: Split, model: Predictions) -> dict[str, Any]:
    """What the audit's baselines score on the model's own split."""
    train, test, blocks = split.part("train"), split.part("test"), {}
    for name, baseline in BASELINES.items():
        predicted = np.searchsorted(model.classes, baseline(train, test))
        block = summarise(replace(model, predicted=predicted, probability=np.eye(len(model.classes))[predicted]))
        kept = ("accuracy", "balanced_accuracy")
        blocks[name] = {key: block[key] for key in kept} | {"intervals": {key: block["intervals"][key] for key in kept}}
    return blocks
