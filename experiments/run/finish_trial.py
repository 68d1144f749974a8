"""The end of one inner fold of a search's trial. Only its scores are wanted, so it gets no guard, model or report."""

from typing import Any

from chestlab.experiments.evaluation.scoring import calibrate_answers, features_of, node_logits, predictions_from
from chestlab.experiments.run.assembly import assemble_model
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.storage import FORMAT, read_versioned_json, write_json

_SCORES = "scores.json"


def is_scored(folder: RunFolder) -> bool:
    """Return whether the fold in `folder` has its scores."""
    return (folder / _SCORES).is_file()


def trial_scores(folder: RunFolder) -> dict[str, Any]:
    """Return the metrics of the scored fold in `folder`, with the keys that `test` has in metrics.json."""
    return read_versioned_json(folder / _SCORES)["inner"]


def finish_trial(plan: Plan, context: Context) -> None:
    """Score the fold with this `plan` and `context` on its inner test set. All ranks call this together."""
    config, store = plan.config, context.features
    train, val, test = (plan.data.split.part(name) for name in ("train", "val", "test"))
    model = assemble_model(plan, context)
    calibrate_answers(model, train, val, store, config.evaluation.sensitivity, config.balance)
    predictions = predictions_from(model, node_logits(model, features_of(model, test, store)), test)

    def write() -> None:
        scores = predictions.scores().model_dump(mode="json")
        write_json(context.folder / _SCORES, {"format": FORMAT, "inner": scores})
        context.tracker.log_summary({f"inner/{name}": one for name, one in scores.items() if name != "intervals"})

    context.cluster.on_leader(write)
