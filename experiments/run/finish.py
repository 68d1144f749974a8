"""The end of every run: assemble the model, calibrate it on validation data, and only then open the test set."""

from collections.abc import Callable
from typing import Any

from chestlab.datamodules.balance import is_imbalanced
from chestlab.experiments.evaluation.intervals import summarise
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.scoring import calibrate, results_of, run_model
from chestlab.experiments.evaluation.verdict import shortcut_predictions, with_verdict
from chestlab.experiments.inference.model import Model, NodeModel
from chestlab.experiments.reporting.report import write_report
from chestlab.experiments.run.plan import Plan
from chestlab.experiments.run.repair import result_files
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.weights import final_network
from chestlab.experiments.tables import write_csv
from chestlab.ownership import make_way, remember


def finish(plan: Plan, context: Context, lacking: list[str]) -> None:
    """Only the `lacking` results are written."""
    folder, split, settings = context.folder, plan.data.split, plan.config.evaluation
    nodes = [
        NodeModel.assemble(final_network(step, context), step.stage.head(step, context), settings.mirror)
        for step in plan.last_steps.values()
    ]
    model = Model.assemble(plan.target, split, nodes).use_rule(settings.rule)
    balance = plan.config.balance and is_imbalanced(split.part("train"))
    val = calibrate(model, split.part("val"), context.cluster, settings.sensitivity, balance)
    test = run_model(model, split.part("test"), context.cluster)

    def write() -> None:
        shortcuts = shortcut_predictions(split, test.predictions)
        results = results_of(
            test.predictions,
            model.card,
            split.kept_together,
            settings.sensitivity,
            recipe=plan.config.recipe,
            split=split.kind,
            split_description=split.description,
            synthetic=model.card.synthetic,
            fingerprint=plan.data.fingerprint,
            val=summarise(val),
            shortcuts={name: _accuracy(one) for name, one in shortcuts.items()},
            notices=plan.data.notices,
            **test.of_parts(),
        )
        results = with_verdict(results, split.images.rows, test.predictions, shortcuts, plan.data.notices)
        writers: dict[str, Callable[[], None]] = {
            "model": lambda: model.save(folder / "model"),
            "trained_on": lambda: plan.data.trained_on().write(folder),
            "predictions": lambda: write_csv(folder / "predictions.csv", test.predictions.to_table()),
            "report": lambda: write_report(plan, folder, results, test.predictions, model),
            "metrics": lambda: results.write(folder / "metrics.json"),
        }
        for result in lacking:
            make_way(files := result_files(folder, [result]), folder.path)
            writers[result]()
            remember(*files, root=folder.path)

    context.cluster.on_leader(write)


def _accuracy(predictions: Predictions) -> dict[str, Any]:
    block, kept = summarise(predictions), ("accuracy", "balanced_accuracy")
    return {key: block[key] for key in kept} | {"intervals": {key: block["intervals"][key] for key in kept}}
