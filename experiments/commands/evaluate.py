"""Scoring a finished run on another set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from chestlab.datamodules.attributes import subgroups_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.layouts.unused_columns import notices_when_using
from chestlab.datamodules.loading.altering import with_centre_blanked
from chestlab.datamodules.samples import SampleTable
from chestlab.datamodules.sets import Data, as_paths, places_of
from chestlab.errors import ChestlabError, Concern
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.evaluation.assessment import assess
from chestlab.experiments.evaluation.baselines import shortcuts_within
from chestlab.experiments.evaluation.evaluators import EVALUATORS
from chestlab.experiments.evaluation.evidence import lung_evidence
from chestlab.experiments.evaluation.other_set import (
    read_other_set,
)
from chestlab.experiments.evaluation.scoring import run_model
from chestlab.experiments.hubs.fetched import address_of
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.model.card import model_hashes
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.model import NO_GUARD, Model
from chestlab.experiments.model.target import Rule
from chestlab.experiments.reporting.examples import Examples
from chestlab.experiments.reporting.figures import FIGURES
from chestlab.experiments.reporting.report import REPORT, REVIEW, Page, other_set_page, report_files
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.output_folder import OutputFolder
from chestlab.experiments.store.skipped_rows import SKIPPED, write_skipped
from chestlab.experiments.store.tables import write_csv
from chestlab.experiments.store.trained_on import Seen
from chestlab.storage import write_file
from chestlab.terminal import notify

OUTPUTS = ("metrics.json", "predictions.csv", REPORT, REVIEW, f"{FIGURES}/", "splits.csv", SKIPPED)


@dataclass(frozen=True)
class Evaluation:
    """The options of `chestlab.evaluate`, which describes them."""

    selection: Selection
    mapping: Mapping[str, list[str]]  # a class of the data -> the model's classes that are right; none leaves it out
    by: list[str]
    only_split: str | None = None
    blank: float = 0
    other_patients: bool = False  # an id that the run also has is someone else
    trust: bool = False
    rule: Rule | None = None  # None: the model's own
    devices: int | None = None


def evaluate_run(run: Path, data: Data, out: Path, options: Evaluation) -> tuple[AnyResults, BasePredictions]:
    """Score a model on another set, and write the results and the report.

    Args:
        run: The model's folder.
        data: The labelled images.
        out: The output folder.
        options: Which rows to score, and how.

    Returns:
        The results and the predictions.

    Raises:
        ChestlabError: If the model, the data or the options cannot be used, or `out` holds something else.
    """
    blank = options.blank
    if not 0 <= blank < 1:
        raise ChestlabError(f"--blank is a share of each side, such as 0.6, and not {blank:g}.")
    folder, model = RunFolder(run), Model.load(run, options.trust).use_rule(options.rule)
    # A published model comes without the record of its training images, which holds patients' ids.
    trained_on = None if address_of(run) and not Seen.is_in(folder) else Seen.read(folder)
    labels = EVALUATORS[model.card.kind].read_labels(model.card, data, options.selection, options.mapping)
    table = replace(labels.table, notices=notices_when_using(labels.table, options.by))
    output = evaluation_folder(out, run, data, labels.listed, options)
    other = read_other_set(table, model.card, trained_on, options.only_split, options.other_patients)
    subgroups_of(other.images, options.by)
    notices = list(other.notices)
    if trained_on is None:
        notices.append(Concern("Nothing records what this model was trained on, so such images cannot be left out."))
    if not model.guards:
        notices.append(NO_GUARD)
    for notice in notices:
        notify(notice)

    scored = with_centre_blanked(other.scored, blank) if blank else other.scored
    store = FeatureStore(Cluster(choose_device()), options.devices)
    store.will_explain(scored)
    raw = run_model(model, scored, store).predictions
    predictions = labels.translate(raw, scored.rows["label"])
    blanked = f" with the central {blank:.0%} of each side blanked" if blank else ""
    evidence = lung_evidence(scored, raw, [model], store)
    results = assess(
        predictions,
        other.images,
        model.card,
        shortcuts_within(scored, predictions, evidence.baselines),
        options.by,
        recipe=model.card.recipe or folder.results().recipe,
        split="external",
        kept_together=other.kept_together,
        split_description=f"another set{blanked}, for a model from a {model.card.split}",
        synthetic=model.card.synthetic or table.synthetic,
        blanked=blank,
        left_out_as_trained_on=other.trained_on,
        notices=notices + evidence.notices,
        **evidence.blocks,
    )
    with output.writing() as staging:
        page, examples = other_set_page(data, other.images, results, options.by), Examples(scored, raw, [model], store)
        write_outputs(staging, page, other.images, results, predictions, examples)
        write_skipped(out, other.images.skipped)
    return results, predictions


def evaluation_folder(out: Path, run: Path, data: Data, table: SampleTable, options: Evaluation) -> OutputFolder:
    """Check and return the output folder for scoring the model in `run` on `data`, whose rows are `table`.

    An earlier evaluation of the same model and data may be replaced, even if its `options` differ.

    Raises:
        ChestlabError: If `out` holds anything else, or is inside the data.
    """
    paths = [str(path.resolve()) for path in as_paths(data)]
    origin = {"the model": model_hashes(run), "the data": [*paths, options.selection.where]}
    output = OutputFolder(out, "an evaluation", OUTPUTS, origin)
    output.check(input_places(run, data, table))
    return output


def input_places(run: Path, data: Data, table: SampleTable) -> list[Path]:
    """Return the paths that output must stay out of: those of `data`, its rows `table`, and the data of `run`."""
    return places_of(data, (sample.path for sample in table.samples)) + RunFolder(run).data_places()


def write_outputs(
    out: Path, page: Page, images: ImageSet, results: AnyResults, predictions: BasePredictions, examples: Examples
) -> None:
    """Write splits.csv, predictions.csv, the report with its review page and figures, and metrics.json.

    Args:
        out: The folder to write to.
        page: What the report shows besides the results.
        images: All images of the set, for splits.csv.
        results: The scores.
        predictions: The predictions that were scored.
        examples: The source of the report's example images.
    """
    write_csv(out / "splits.csv", images.rows[SPLIT_COLUMNS])
    write_csv(out / "predictions.csv", predictions.to_table())
    for name, content in report_files(page, results, predictions, examples).items():
        write_file(out / name, content)
    results.write(out / "metrics.json")
