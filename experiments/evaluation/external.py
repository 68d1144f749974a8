"""Scoring a finished run on another set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from chestlab.datamodules.altering import with_centre_blanked
from chestlab.datamodules.attributes import subgroups_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection, choose_classes, find_samples
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.assessment import assess
from chestlab.experiments.evaluation.baselines import shortcuts_within
from chestlab.experiments.evaluation.evidence import lung_evidence
from chestlab.experiments.evaluation.other_set import in_terms_of_data, meanings_of, read_other_set, with_findings_of
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.results import Results
from chestlab.experiments.evaluation.scoring import run_model
from chestlab.experiments.evaluation.target import Rule
from chestlab.experiments.inference.features import FeatureStore
from chestlab.experiments.inference.model import NO_GUARD, Model
from chestlab.experiments.reporting.report import Examples, Page, write_report
from chestlab.experiments.run.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.run.trained_on import Seen
from chestlab.experiments.tables import write_csv
from chestlab.experiments.training.cluster import Cluster, choose_device
from chestlab.ownership import check_outside_data, check_replaceable, data_places, remember
from chestlab.terminal import notify

OUTPUTS = ("metrics.json", "predictions.csv", "report.html", "splits.csv")


@dataclass(frozen=True)
class Evaluation:
    selection: Selection
    mapping: Mapping[str, list[str]]  # a class of the data -> the model's classes that are right; none leaves it out
    by: list[str]
    only_split: str | None = None
    blank: float = 0
    other_patients: bool = False  # an id that the run also has is someone else
    trust: bool = False
    rule: Rule | None = None  # None: the model's own
    devices: int | None = None


def evaluate_run(run: Path, data: Path, out: Path, options: Evaluation) -> tuple[Results, Predictions]:
    blank = options.blank
    if not 0 <= blank < 1:
        raise ChestlabError(f"--blank is a share of each side, such as 0.6, and not {blank:g}.")
    folder, model = RunFolder(run), Model.load(run, options.trust).use_rule(options.rule)
    trained_on = Seen.read(folder)
    table = find_samples(data, **dict(options.selection.for_model(model.card.are_findings)))
    check_outputs(out, OUTPUTS, "an evaluation", data, table, folder)
    meanings = None if model.card.are_findings else meanings_of(table, model.card.classes, options.mapping)
    table = (
        choose_classes(table, list(meanings))
        if meanings
        else with_findings_of(table, model.card.classes, options.mapping)
    )
    other = read_other_set(table, model.card, trained_on, options.only_split, options.other_patients)
    subgroups_of(other.images, options.by)
    notices = other.notices + [NO_GUARD] * (not model.guards)
    for notice in notices:
        notify(notice)

    scored = with_centre_blanked(other.scored, blank) if blank else other.scored
    raw = run_model(model, scored, FeatureStore(Cluster(choose_device()), options.devices)).predictions
    predictions = in_terms_of_data(raw, scored.rows["label"], meanings) if meanings else raw
    blanked = f" with the central {blank:.0%} of each side blanked" * bool(blank)
    evidence = lung_evidence(scored, raw, [model])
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
    write_outputs(out, other.images, results, predictions, Examples(scored, raw, [model]))
    return results, predictions


def check_outputs(out: Path, names: Sequence[str], what: str, data: Path, table: SampleTable, run: RunFolder) -> None:
    own = {Path(name).parts[0] for name in names}
    if out.exists() and (out.is_file() or any(path.name not in own for path in out.glob("[!.]*"))):
        raise ChestlabError(f"{out} holds something other than {what}. Choose a new folder as --out.")
    inputs = data_places(data, (sample.path for sample in table.samples)) + run.data_places()
    for name in names:
        check_outside_data(out / name, inputs)
    check_replaceable(out / name for name in names)


def write_outputs(out: Path, images: ImageSet, results: Results, predictions: Predictions, examples: Examples) -> None:
    page = Page(f"{images.table.layout} · {images.preprocessing.image_size} pixels")
    write_csv(out / "splits.csv", images.rows[SPLIT_COLUMNS])
    write_csv(out / "predictions.csv", predictions.to_table())
    write_report(out / "report.html", page, results, predictions, examples)
    results.write(out / "metrics.json")
    remember(*(out / name for name in OUTPUTS))
