"""Scoring a finished run on another set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from chestlab.datamodules.groups import Groups, find_groups
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts import Selection, choose_classes, find_samples
from chestlab.datamodules.samples import SampleTable, class_names
from chestlab.errors import ChestlabError, some_of
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.results import Results
from chestlab.experiments.evaluation.scoring import results_of, run_model
from chestlab.experiments.evaluation.target import Rule
from chestlab.experiments.evaluation.verdict import with_verdict
from chestlab.experiments.inference.model import Model
from chestlab.experiments.run.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.run.trained_on import Seen
from chestlab.experiments.tables import write_csv
from chestlab.experiments.training.cluster import Cluster, choose_device
from chestlab.ownership import check_outside_data, check_replaceable, data_places, remember
from chestlab.terminal import notify

_OUTPUTS = {"metrics.json", "predictions.csv", "splits.csv"}


@dataclass(frozen=True)
class Evaluation:
    selection: Selection
    mapping: Mapping[str, list[str]]  # a class of the data -> the model's classes that are right; none leaves it out
    only_split: str | None = None
    blank: float = 0
    other_patients: bool = False  # an id that the run also has is someone else
    trust: bool = False
    rule: Rule | None = None  # None: the model's own


def evaluate_run(run: Path, data: Path, out: Path, options: Evaluation) -> tuple[Results, Predictions]:
    only_split, blank = options.only_split, options.blank
    if not 0 <= blank < 1:
        raise ChestlabError(f"--blank is a share of each side, such as 0.6, and not {blank:g}.")
    folder, model = RunFolder(run), Model.load(run, options.trust).use_rule(options.rule)
    trained_on = Seen.read(folder)
    if out.exists() and (out.is_file() or any(p.name not in _OUTPUTS for p in out.glob("[!.]*"))):
        raise ChestlabError(f"{out} holds something other than an evaluation. Choose a new folder as --out.")
    table = find_samples(data, **dict(options.selection))
    outputs = [out / name for name in sorted(_OUTPUTS)]
    inputs = data_places(data, (sample.path for sample in table.samples)) + folder.data_places()
    for output in outputs:
        check_outside_data(output, inputs)
    check_replaceable(outputs)
    meanings = _meanings(table, model.card.classes, options.mapping)
    table = choose_classes(table, list(meanings))
    images = load_images(table, model.card.preprocessing)
    groups = find_groups(images)
    images = images.assign(group=groups.names)

    asked = (images.rows["split"] == only_split).to_numpy() if only_split else np.ones(len(images), bool)
    if not asked.any():
        raise ChestlabError(f"{data} comes with no {only_split} split.")
    pictures, patients = _was_trained_on(images, groups, trained_on, model.card.split, options.other_patients)
    seen, by_id_alone = (pictures | patients) & asked, patients & ~pictures & asked
    notices = table.notices + images.notices + groups.notices
    if seen.any():
        notices.append(f"Left out {seen.sum()} images: the run trained or chose on them, or on their patients.")
    if by_id_alone.any():
        notices[-1] += (
            f" Of these, {by_id_alone.sum()} share only a patient id with it "
            f"({some_of(pd.unique(groups.names[by_id_alone]), 3)}). "
            "If this set numbers its patients in its own way, add --other-patients."
        )
    if seen.sum() == asked.sum():
        raise ChestlabError(f"{run} was trained on all of these images, so nothing is left to score. {notices[-1]}")
    for notice in notices:
        notify(notice)

    scored = images.where(asked & ~seen)
    raw = run_model(model, scored, Cluster(choose_device()), blank).predictions
    predictions = _in_terms_of_data(raw, scored.rows["label"], meanings)
    blanked = f" with the central {blank:.0%} of each side blanked" * bool(blank)
    results = results_of(
        predictions,
        model.card,
        groups.kept_together,
        recipe=folder.results().recipe if (folder / "metrics.json").is_file() else "a Trainer of your own",
        split="external",
        split_description=f"another set{blanked}, for a model from a {model.card.split}",
        synthetic=model.card.synthetic or table.synthetic,
        blanked=blank,
        left_out_as_trained_on=int(seen.sum()),
        notices=notices,
    )
    rows = images.rows.assign(split=np.where(asked & ~seen, "test", "unused"))
    results = with_verdict(results, rows, predictions, {}, notices)
    write_csv(out / "splits.csv", rows[SPLIT_COLUMNS])
    write_csv(out / "predictions.csv", predictions.to_table())
    results.write(out / "metrics.json")
    remember(*outputs)
    return results, predictions


def _meanings(table: SampleTable, classes: list[str], mapping: Mapping[str, list[str]]) -> dict[str, list[str]]:
    present = sorted({sample.label for sample in table.samples})
    spelling = class_names([*present, *classes, *mapping, *(name for names in mapping.values() for name in names)])
    theirs, ours = ({spelling[name]: name for name in names} for names in (present, classes))
    meanings = {name: [ours[spelling[name]]] for name in present if spelling[name] in ours}
    meanings |= {name: [] for name in present if name in table.optional_classes and name not in meanings}
    for name, targets in mapping.items():
        if spelling[name] not in theirs:
            raise ChestlabError(f"--map names '{name}', but the data's classes are {', '.join(present)}.")
        if unknown := [target for target in targets if spelling[target] not in ours]:
            raise ChestlabError(f"--map names '{unknown[0]}', but the model's classes are {', '.join(classes)}.")
        meanings[theirs[spelling[name]]] = sorted({ours[spelling[target]] for target in targets})
    if unmapped := [name for name in present if name not in meanings]:
        raise ChestlabError(
            f"The model knows {', '.join(classes)}, but not {', '.join(unmapped)}. "
            f"Say what each is, as in --map '{unmapped[0]}={classes[-1]}', or leave it out with --map '{unmapped[0]}='."
        )
    distinct = {tuple(targets) for targets in meanings.values()}
    if sum(map(len, distinct)) != len({name for targets in distinct for name in targets}):
        raise ChestlabError("Two classes of the data may map to the same classes of the model, but not partly so.")
    if not any(meanings.values()):
        raise ChestlabError("--map leaves out every class.")
    return {name: targets for name, targets in meanings.items() if targets}


def _was_trained_on(
    images: ImageSet, groups: Groups, seen: Seen, split: str, other_patients: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Which images the run knows by their pictures, and which by their patients' ids."""
    none = np.zeros(len(images), bool)
    if split.startswith("random"):  # such a run has seen nearly every patient of its own set, and says so
        return seen.pictures_in(images, None), none
    return seen.pictures_in(images, groups.names), none if other_patients else seen.patients_in(images, groups.names)


def _in_terms_of_data(raw: Predictions, labels: pd.Series, meanings: dict[str, list[str]]) -> Predictions:
    """Model classes that one class of the data stands for become one, under its name."""
    merged = {one: name for name, targets in meanings.items() if len(targets) > 1 for one in targets}
    renamed = [merged.get(name, name) for name in raw.classes]
    classes = pd.Index(sorted(set(renamed)))
    new_number = classes.get_indexer(renamed)
    label = classes.get_indexer(labels.map(lambda name: merged.get(meanings[name][0], meanings[name][0])))
    return replace(
        raw,
        classes=list(classes),
        positive=raw.positive and renamed[raw.positive_index],
        tree=None if merged else raw.tree,
        label=label,
        predicted=new_number[raw.predicted],
        probability=raw.probability @ np.eye(len(classes))[new_number],
    )
