"""Adapting a trained model to a new site, from some of the site's images."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection, choose_classes
from chestlab.datamodules.samples import SampleTable, class_key
from chestlab.datamodules.scans import load_at_level
from chestlab.datamodules.sets import Data, describe_sets, find_sets
from chestlab.datamodules.skipped import BadRowsError
from chestlab.errors import ChestlabError, Concern
from chestlab.experiments.commands.evaluate import OUTPUTS, input_places, write_outputs
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.evaluation.assessment import assess
from chestlab.experiments.evaluation.baselines import shortcuts_within
from chestlab.experiments.evaluation.evaluators import EVALUATORS
from chestlab.experiments.evaluation.other_set import OtherSet, find_classes, meanings_of, read_other_set
from chestlab.experiments.evaluation.refitting import REFITS
from chestlab.experiments.evaluation.scoring import add_guard, run_model, screen_set
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.model.card import model_hashes
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.model import Model
from chestlab.experiments.predict.drift import summarise_table
from chestlab.experiments.reporting.examples import Examples
from chestlab.experiments.reporting.formatting import format_difference
from chestlab.experiments.reporting.model_card import MODEL_CARD, model_card
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.report import other_set_page
from chestlab.experiments.run.repair import RESULTS
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.output_folder import OutputFolder
from chestlab.experiments.store.skipped_rows import write_skipped
from chestlab.experiments.store.trained_on import Seen
from chestlab.storage import write_file
from chestlab.terminal import notify

_FEWEST_IMAGES = 10
_MOSTLY = 0.9
_MODEL_FILES = (*RESULTS["model"], *RESULTS["trained_on"], MODEL_CARD)
_COMMAND = "chestlab adapt EARLIER_MODEL --data DATA --out MODEL"
_WITHOUT_LABELS = (
    "Without labels the model's answers stay as they are, because a drift in the scores cannot be told from another "
    "rate of disease. Some 40 labelled images are usually enough to correct them."
)


@dataclass(frozen=True)
class Adaptation:
    """The options of `chestlab.adapt`, which describes them."""

    selection: Selection
    mapping: Mapping[str, list[str]]
    ignore_labels: bool = False
    other_patients: bool = False
    trust: bool = False


class AdaptResult(NamedTuple):
    """The result of `adapt`.

    Attributes:
        path: The folder of the adapted model.
        results: Scores from cross-validation on the site's labels, or None if no labels were used. `results.before` has
            the scores of the original model.
        notices: Messages about what was done or left out.
    """

    path: Path
    results: AnyResults | None
    notices: list[str]


def adapt_run(run: Path, data: Data, out: Path, options: Adaptation) -> AdaptResult:
    """Extend a model's guard to a new site. If the images have labels, also refit heads, calibration and threshold.

    Args:
        run: The model's folder.
        data: The site's images.
        out: The folder for the adapted model.
        options: Which rows and labels to use.

    Raises:
        ChestlabError: If there are too few images, or `out` holds anything other than this same adaptation.
    """
    folder, model = RunFolder(run), Model.load(run, options.trust)
    store, notices = FeatureStore(Cluster(choose_device())), list[str]()
    seen = Seen.read(folder) if Seen.is_in(folder) else None
    if seen is None:
        notices.append(Concern(f"{run} does not say what the model was trained on, so such images cannot be left out."))
    labelled = None if options.ignore_labels else _labelled(data, model, seen, options, notices)
    if out.resolve() in (run.resolve(), run.resolve().parent):
        raise ChestlabError("--out is the model that is being adapted. Choose a new folder.")
    images = _images_for_guard(data, model, options.selection, labelled)
    table = images.table
    if len(images) < _FEWEST_IMAGES:
        raise ChestlabError(f"Adapting needs at least {_FEWEST_IMAGES} images, and {table.name} has {len(images)}.")
    origin = {
        "the model": model_hashes(run),
        "the images": images.fingerprint(),
        "the labels": labelled.scored.fingerprint("label") if labelled else None,
    }
    output = OutputFolder(out, "an adapted model", [*OUTPUTS, *_MODEL_FILES], origin)
    output.check(input_places(run, data, table))
    notices += labelled.notices if labelled else table.notices + images.notices

    before = None
    if labelled:
        store.will_explain(labelled.scored)
        before = run_model(model, labelled.scored, store).predictions
    _widen_guard(model, images, store.cluster, notices)
    model.amend(
        split=f"{model.card.split.removesuffix(', adapted')}, adapted", recipe=model.card.recipe or "a stored model"
    )
    results = None
    if labelled and before:
        after = REFITS[model.card.kind](model, labelled.scored).apply(store, notices).but(unfamiliar=before.unfamiliar)
        results = assess(
            after,
            labelled.images,
            model.card,
            shortcuts_within(labelled.scored, after),
            [],
            recipe=model.card.recipe,
            split="external",
            kept_together=labelled.kept_together,
            split_description="the new site's labelled images, by cross-validation of the adaptation",
            synthetic=model.card.synthetic or table.synthetic,
            before=before.scores(),
            left_out_as_trained_on=labelled.trained_on,
            notices=notices,
        )
        marked = run_model(model, labelled.scored, store).predictions.unfamiliar  # by the widened guard
        model.amend(at_home=summarise_table(model.card, after.but(unfamiliar=marked).to_table()))
        presentation = PRESENTATIONS[results.kind]
        figure = presentation.headline
        difference = format_difference(figure, before.difference_to(after)[figure])
        change = f"Adapting changes the {presentation.spelt_out(figure)} by {difference}."
        results = results.model_copy(update={"verdict": [change, *results.verdict]})
    else:
        notices.append(_WITHOUT_LABELS)
    learnt = Seen.of([labelled.scored if labelled else images.where(np.zeros(len(images)))])
    with output.writing() as staging:
        if labelled and results:
            page = other_set_page(data, labelled.images, results, [])
            examples = Examples(labelled.scored, after, [model], store)
            write_outputs(staging, page, labelled.images, results, after, examples)
            write_file(
                staging / MODEL_CARD, model_card(model.card, results, page.population, _methods(results), _COMMAND)
            )
        (seen | learnt if seen else learnt).write(RunFolder(staging))
        model.save(staging / "model")
        write_skipped(out, (labelled.images.skipped if labelled else []) + images.skipped)
    for notice in notices:
        notify(notice)
    return AdaptResult(out, results, notices)


def _methods(results: AnyResults) -> str:
    return (
        f"We adapted a model that was trained with the recipe {results.recipe} to a new site, on {results.test.n:,} "
        f"labelled {results.level}s. Its networks stayed frozen. Its outputs were corrected by ridge regression on "
        "their features, and its threshold or interval was set anew. The figures come from five-fold cross-validation "
        "of those steps. The earlier model's card describes its training."
    )


def _images_for_guard(data: Data, model: Model, selection: Selection, labelled: OtherSet | None) -> ImageSet:
    """All of the site's images, with a label or without, unless classes are chosen."""
    reading, level = model.card.preprocessing, model.card.level
    if labelled is None:
        return load_at_level(find_sets(data, selection, labelled=False), reading, level)
    if not selection.classes:
        with suppress(ChestlabError):  # the labelled rows were readable, so only unlabelled ones can fail here
            return load_at_level(find_sets(data, selection, labelled=False), reading, level)
    return load_at_level(labelled.images.table, reading, level)


def _labelled(data: Data, model: Model, seen: Seen | None, options: Adaptation, notices: list[str]) -> OtherSet | None:
    """The labelled images in the model's own terms, or None if there are too few to refit on."""
    are_classes = model.target.label_kind.are_classes
    try:
        if are_classes:
            table, mapping = find_classes(data, options.selection, options.mapping)
        else:
            table = EVALUATORS[model.card.kind].read_labels(model.card, data, options.selection, options.mapping).table
    except ChestlabError as error:
        selections = [options.selection, *describe_sets(data).values()]
        has_bad_rows = isinstance(error, BadRowsError) or isinstance(error.__cause__, BadRowsError)  # of one set
        if has_bad_rows or options.mapping or any(one.map or one.classes or one.columns.label for one in selections):
            raise
        notices.append(f"No labels are used: {error}")
        return None
    if are_classes:
        if _is_one_unknown_folder(table, model) and not options.mapping:
            return None
        table = _in_classes_of(model, table, mapping)
    labelled = read_other_set(table, model.card, seen, None, options.other_patients)
    if not any((refit := REFITS[model.card.kind](model, labelled.scored)).enough.values()):
        notices.append(f"No labels are used: a refit needs {refit.needs}.")
        return None
    return labelled


def _in_classes_of(model: Model, table: SampleTable, mapping: Mapping[str, list[str]]) -> SampleTable:
    try:
        meanings = meanings_of(table, model.card.classes, mapping)
    except ChestlabError as error:
        raise ChestlabError(f"{error} If these are no labels, add --ignore-labels.") from None
    if several := [name for name, ours in meanings.items() if len(ours) > 1]:
        raise ChestlabError(
            f"To refit, '{several[0]}' must be one class of the model. Leave it out: --map '{several[0]}='"
        )
    table = choose_classes(table, list(meanings))
    return replace(table, samples=[sample._replace(label=meanings[sample.label][0]) for sample in table.samples])


def _is_one_unknown_folder(table: SampleTable, model: Model) -> bool:
    names = {class_key(sample.label) for sample in table.samples}
    return len(names) == 1 and not names & set(map(class_key, model.card.classes))


def _widen_guard(model: Model, images: ImageSet, cluster: Cluster, notices: list[str]) -> None:
    """Add a guard for the site's images, unless nearly all of them are unfamiliar.

    They may then be another kind of image altogether, which the guard should go on flagging.
    """
    marked = screen_set(model, images, Executor(cluster)).marked.numpy()
    if model.guards and marked.mean() > _MOSTLY:
        notices.append(
            Concern(
                f"{marked.mean():.0%} of these images are unlike the model's training data, and stay marked so. "
                "Check that they are the same kind of image, and the same way up."
            )
        )
    else:
        add_guard(model, images.where(~images.rows["modality"].map(model.is_other_modality)), None, cluster)
