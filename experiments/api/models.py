"""The commands that take finished runs: `evaluate`, `adapt` and `compare`."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chestlab.experiments.api.arguments import LabelNames, Location, Locations, data_paths, folder_of, for_a_model
from chestlab.experiments.api.results import RunResult, SegmenterResult
from chestlab.experiments.config.nesting import nest, unite
from chestlab.experiments.config.options import by_dotted_key

if TYPE_CHECKING:
    from chestlab.experiments.api.arguments import Stored
    from chestlab.experiments.commands.adapt import AdaptResult
    from chestlab.experiments.commands.compare import Comparison
    from chestlab.experiments.model.target import Rule


def evaluate(
    run: "Stored",
    data: Locations,
    *,
    out: Location,
    mapping: LabelNames | None = None,
    only: str | None = None,
    blank: float = 0,
    other_patients: bool = False,
    trust: bool = False,
    rule: "Rule | None" = None,
    devices: int | None = None,
    wandb: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> RunResult | SegmenterResult:
    """Score a trained model on another set. Images and patients that it was trained on are left out.

    Args:
        run: The model's folder, its address in W&B, or the result of `run`, `tune` or `adapt`.
        data: The labelled images, in any form that `run` takes.
        out: The folder for metrics.json, predictions.csv and report.html.
        mapping: For a label of the data, the class or classes of the model that count as right. None leaves the label
            out, and the key `"*"` stands for every other label.
        only: Score only the `"train"`, `"val"` or `"test"` part of the set's own split.
        blank: The fraction of the width and height to hide at the centre of each image. This shows how much the model
            relies on what lies outside the lungs.
        other_patients: The set numbers its patients independently, so an id that the run also has is a different
            person.
        trust: Import the user-defined classes that the model names. Importing runs their code.
        rule: `"most_probable"` or `"threshold"`: how the predicted class is chosen. By default the run's rule is used.
        devices: The number of GPUs, or of CPU threads, to use.
        wandb: The Weights & Biases project to log to.
        settings: The `data` settings that choose rows and columns, `evaluation.by` for results by subgroup, and the
            `wandb` settings.

    Returns:
        A `RunResult`, or a `SegmenterResult` if the model is only a lung segmenter.

    Raises:
        ChestlabError: If the model or the data cannot be read, the labels do not match the model's classes, or `out`
            holds something else.

    Example:
        ```python
        result = chestlab.evaluate("runs/robust", "other-scans", out="runs/external", mapping={"healthy": "normal"})
        print(result.results.test.auc)
        ```
    """
    from chestlab.experiments.commands.evaluate import Evaluation, evaluate_run
    from chestlab.experiments.commands.evaluate_segmenter import evaluate_segmenter
    from chestlab.experiments.config.schema import EvaluationSettings
    from chestlab.experiments.model.card import holds_segmenter
    from chestlab.experiments.reporting.tracking_commands import log_command, settings_for
    from chestlab.validation import validate

    others = deepcopy(unite(nest(settings or {}), nest(by_dotted_key({"wandb": wandb}))))
    tracking = settings_for("evaluate", others.pop("wandb", {}))
    by = validate(EvaluationSettings, {"by": others.get("evaluation", {}).pop("by", [])}, "evaluation").by
    options = Evaluation(*for_a_model(others, mapping), by, only, blank, other_patients, trust, rule, devices)
    model = folder_of(run)
    result: RunResult | SegmenterResult
    if holds_segmenter(model):
        result = SegmenterResult(Path(out), *evaluate_segmenter(model, data_paths(data), Path(out), options))
    else:
        result = RunResult(Path(out), *evaluate_run(model, data_paths(data), Path(out), options))
    log_command("evaluate", tracking, model, Path(out), {"only": only, "blank": blank, "rule": rule})
    return result


def adapt(
    run: "Stored",
    data: Locations,
    *,
    out: Location,
    mapping: LabelNames | None = None,
    ignore_labels: bool = False,
    other_patients: bool = False,
    trust: bool = False,
    wandb: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "AdaptResult":
    """Adapt a model to a new site, and save it as a new model. The backbone is not trained.

    The guard, which flags unfamiliar images, learns the site's images. If they have labels, the heads, the calibration
    and the threshold or interval are also refitted.

    Args:
        run: The model's folder, its address in W&B, or the result of `run`, `tune` or `adapt`.
        data: Images from the new site, in any form that `run` takes.
        out: The folder for the adapted model.
        mapping: The model's class for each label of the data. None leaves the label out.
        ignore_labels: Adapt only the guard, and leave all scores as they are.
        other_patients: The set numbers its patients independently, so an id that the run also has is a different
            person.
        trust: Import the user-defined classes that the model names. Importing runs their code.
        wandb: The Weights & Biases project to log to.
        settings: The `data` settings that choose rows and columns, and the `wandb` settings.

    Returns:
        The new model's `path`, the `notices`, and cross-validated `results` if labels were used.

    Raises:
        ChestlabError: If there are too few images, or `out` holds something else.

    Example:
        ```python
        adapted = chestlab.adapt("runs/robust", "new-site", out="runs/new-site")
        table = chestlab.Predictor(adapted.path).predict("new-site-later")
        ```
    """
    from chestlab.experiments.commands.adapt import Adaptation, adapt_run
    from chestlab.experiments.reporting.tracking_commands import log_command, settings_for

    others = unite(nest(settings or {}), nest(by_dotted_key({"wandb": wandb})))
    tracking = settings_for("adapt", others.pop("wandb", {}))
    model, options = folder_of(run), Adaptation(*for_a_model(others, mapping), ignore_labels, other_patients, trust)
    result = adapt_run(model, data_paths(data), Path(out), options)
    log_command("adapt", tracking, model, Path(out), {"ignore_labels": ignore_labels})
    return result


def compare(first: "Stored", *others: "Stored") -> "Comparison":
    """Compare runs on the test samples that they share.

    Args:
        first: The baseline: a run, an evaluation or a study's variant, as a folder or as a result.
        *others: The runs to compare with it.

    Returns:
        The scores of all `runs`, and the paired `differences` of each other run from the first, with intervals.

    Raises:
        ChestlabError: If a folder holds no results, or the runs predict different kinds of target.

    Example:
        ```python
        (difference,) = chestlab.compare("runs/probe", "runs/finetune").differences
        print(difference.figures["accuracy"])
        ```
    """
    from chestlab.experiments.commands.compare import compare_runs

    return compare_runs([folder_of(one) for one in (first, *others)])
