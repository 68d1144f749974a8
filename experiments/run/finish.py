"""The end of a run: assembling the model, calibrating it on validation data, and only then scoring the test set."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.evaluation.assessment import assess
from chestlab.experiments.evaluation.baselines import shortcut_predictions
from chestlab.experiments.evaluation.evidence import lung_evidence
from chestlab.experiments.evaluation.scoring import Outputs, calibrate, run_model
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.model.model import Model
from chestlab.experiments.predict.drift import summarise_table
from chestlab.experiments.reporting.examples import Examples
from chestlab.experiments.reporting.methods import command_of, methods_of
from chestlab.experiments.reporting.model_card import MODEL_CARD, model_card
from chestlab.experiments.reporting.report import report_files, run_page
from chestlab.experiments.run.assembly import assemble_model
from chestlab.experiments.run.repair import write_missing, write_own
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.tables import write_csv


class Scored(NamedTuple):
    """A calibrated model and its predictions, from which the results are written.

    Attributes:
        model: The model to store.
        val: The predictions on the validation images.
        test: The outputs on the test images.
        folds: Pairs of a training and a test set, for the shortcut baselines.
        members: The model of each fold, if each predicted its own test set.
        facts: Further fields of the results.
    """

    model: Model
    val: BasePredictions
    test: Outputs
    folds: list[tuple[ImageSet, ImageSet]]
    members: Sequence[Model] = ()
    facts: dict[str, Any] = {}


def finish(plan: Plan, context: Context, missing: list[str]) -> None:
    """Assemble, calibrate and score the model of a run. All ranks must call this together.

    Args:
        plan: The run's plan, all of whose steps are done.
        context: The run's context.
        missing: The results to write, as keys of `RESULTS`.
    """
    config, settings = plan.config, plan.config.evaluation
    train, val, test = (plan.data.split.part(name) for name in ("train", "val", "test"))
    model = assemble_model(plan, context)
    validated = calibrate(model, train, val, context.features, settings.sensitivity, config.balance)
    context.features.will_explain(test)
    scored = Scored(model, validated, run_model(model, test, context.features), [(train, test)])
    context.cluster.on_leader(lambda: write_results(plan, context, scored, missing))


def write_results(plan: Plan, context: Context, scored: Scored, missing: list[str]) -> None:
    """Compute the results of `scored` for the run with this `plan`, and write the `missing` ones in its `context`."""
    config, split, model, predictions = plan.config, plan.data.split, scored.model, scored.test.predictions
    evidence = lung_evidence(
        split.images, predictions, scored.members or [model], context.features, config.split.member
    )
    results = assess(
        predictions,
        split.images,
        model.card,
        shortcut_predictions(scored.folds, predictions, evidence.baselines),
        list(dict.fromkeys(filter(None, [config.leave_out, *config.evaluation.by]))),
        recipe=config.recipe,
        left_out=config.leave_out,
        split=split.kind,
        kept_together=split.kept_together,
        split_description=split.description,
        synthetic=model.card.synthetic,
        fingerprint=plan.data.fingerprint,
        val=scored.val.scores(),
        notices=plan.data.notices + evidence.notices,
        **scored.test.of_parts() | scored.facts | evidence.blocks,
    )
    folder, table = context.folder, predictions.to_table()
    page = run_page(plan, folder, results)
    examples = Examples(split.images, predictions, scored.members or [model], context.features)

    def write_model() -> None:
        model.amend(at_home=summarise_table(model.card, table)).save(folder / "model")
        if page.is_final:
            how = methods_of(plan, folder, results, page.population), command_of(config), config.shareable()
            write_own(folder, {MODEL_CARD: model_card(model.card, results, page.population, *how)})

    writers: dict[str, Callable[[], None]] = {
        "model": write_model,
        "trained_on": lambda: plan.trained_on().write(folder),
        "predictions": lambda: write_csv(folder / "predictions.csv", table),
        "report": lambda: write_own(folder, report_files(page, results, predictions, examples)),
        "metrics": lambda: results.write(folder / "metrics.json"),
    }
    write_missing(folder, writers, missing)
