"""Reading another labelled set for a model: mapping its labels, and leaving out what the model was trained on."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.datamodules.findings import as_label, truth_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.samples import SampleTable, class_key, class_names
from chestlab.datamodules.scans import load_at_level
from chestlab.datamodules.sets import Data, find_sets, is_one_plain_set
from chestlab.datamodules.splits.groups import Groups, KeptTogether, find_groups
from chestlab.errors import ChestlabError, some_of
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.store.trained_on import KNOWN_BY_HASHES, Seen


class OtherSet(NamedTuple):
    """Another set, ready to score a model on.

    Attributes:
        images: All its images. The split of each is `test` or `unused`.
        kept_together: What its groups are, such as patients.
        trained_on: How many images were left out because the model was trained on them.
        notices: Messages for the user about the set.
    """

    images: ImageSet
    kept_together: KeptTogether
    trained_on: int
    notices: list[str]

    @property
    def scored(self) -> ImageSet:
        """The images that are scored."""
        return self.images.where(self.images.rows["split"] == "test")


def find_classes(
    data: Data, selection: Selection, mapping: Mapping[str, list[str]]
) -> tuple[SampleTable, Mapping[str, list[str]]]:
    """List the samples of a set that has one class for each image.

    Args:
        data: The set or sets.
        selection: Which rows and columns to read.
        mapping: The model's classes for each label. An empty list leaves the label out.

    Returns:
        The samples, and the entries of `mapping` that remain to be applied to them.

    Raises:
        ChestlabError: If the set cannot be read.
    """
    selection = selection.model_copy(update={"findings": False, "target": "classes"})
    dropped = {label: names for label, names in mapping.items() if not names}
    try:
        return find_sets(data, selection), mapping
    except ChestlabError:
        if not dropped or selection.map:
            raise
    # The rows at fault may be ones that the map leaves out, and those must not stop the command.
    table = find_sets(data, selection.model_copy(update={"map": dropped}))
    return table, {label: names for label, names in mapping.items() if names}


def find_findings(data: Data, selection: Selection) -> SampleTable:
    """List the rows of `data` that `selection` chooses, for a model of findings. Labels like `Edema, Mass` are allowed.

    Raises:
        ChestlabError: If the set cannot be read.
    """
    if is_one_plain_set(data):  # of several sets, one's classes say nothing of another's
        try:
            return find_sets(data, selection)
        except ChestlabError:
            if selection.findings is not None:
                raise
    return find_sets(data, selection.model_copy(update={"findings": True}))


def read_other_set(
    table: SampleTable, card: ModelCard, trained_on: Seen | None, only_split: str | None, other_patients: bool
) -> OtherSet:
    """Decode the samples in `table` as the model's `card` says, and then apply `without_seen`."""
    images = load_at_level(table, card.preprocessing, card.level)
    return without_seen(images, find_groups(images), trained_on, card.random_split, only_split, other_patients)


def without_seen(
    images: ImageSet,
    groups: Groups,
    trained_on: Seen | None,
    random_split: bool,
    only_split: str | None,
    other_patients: bool,
) -> OtherSet:
    """Mark which images of another set may be scored.

    Args:
        images: The set.
        groups: Its patients and duplicates.
        trained_on: What the model was trained on, or None if that is unknown.
        random_split: Whether the model's own split was random. If so, only the very images that it saw are left out.
        only_split: Use only this part of the set's own split.
        other_patients: Ignore matching patient ids, because the set numbers its patients independently.

    Raises:
        ChestlabError: If the set has no such split, or the model was trained on all of it.
    """
    table = images.table
    asked = (images.rows["split"] == only_split).to_numpy() if only_split else np.ones(len(images), bool)
    if not asked.any():
        raise ChestlabError(f"{table.root} comes with no {only_split} split.")
    by_image, by_patient = _was_trained_on(images, groups, trained_on, random_split, other_patients)
    seen, by_id_alone = (by_image | by_patient) & asked, by_patient & ~by_image & asked
    notices = table.notices + images.notices + groups.notices
    if trained_on and trained_on.hashes:
        notices.append(KNOWN_BY_HASHES)
    if seen.any():
        notices.append(f"Left out {seen.sum()} images: the run trained or chose on them, or on their patients.")
    if by_id_alone.any():
        notices[-1] += (
            f" Of these, {by_id_alone.sum()} share only a patient id with it "
            f"({some_of(pd.unique(groups.names[by_id_alone]), 3)}). "
            "If this set numbers its patients in its own way, add --other-patients."
        )
    if seen.sum() == asked.sum():
        raise ChestlabError(f"The model was trained on all of these images, so nothing is left to use. {notices[-1]}")
    images = images.assign(group=groups.names, split=np.where(asked & ~seen, "test", "unused"))
    return OtherSet(images, groups.kept_together, int(seen.sum()), notices)


def meanings_of(table: SampleTable, classes: list[str], mapping: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Match the labels of a set with a model's classes, by name or through `mapping`.

    Args:
        table: The samples of the set.
        classes: The model's classes.
        mapping: The model's classes for a label. An empty list leaves the label out.

    Returns:
        For each label that is used, the model's classes that count as right.

    Raises:
        ChestlabError: If a label has no match, `mapping` names an unknown class, two labels overlap in part, or no
            label is left.
    """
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


def with_findings_of(table: SampleTable, findings: list[str], mapping: Mapping[str, list[str]]) -> SampleTable:
    """Relabel a set with a model's findings. A finding that the set does not have is unknown for every image.

    Args:
        table: The samples of the set.
        findings: The model's findings.
        mapping: The model's findings for a label of the set.

    Raises:
        ChestlabError: If `mapping` names an unknown finding, or the set has none of the model's.
    """
    labels = pd.Series([sample.label for sample in table.samples])
    theirs = table.findings or [name for name in labels.unique() if not sounds_healthy(name, labels.unique())]
    ours = {class_key(name): name for name in findings}
    renamed = {class_key(name): names for name, names in mapping.items()}
    if unknown := [name for names in mapping.values() for name in names if class_key(name) not in ours]:
        raise ChestlabError(f"--map names '{unknown[0]}', but the model's findings are {', '.join(findings)}.")
    stands_for = [{ours.get(class_key(one)) for one in renamed.get(class_key(name), [name])} for name in theirs]
    links = np.array([[finding in names for finding in findings] for names in stands_for]).reshape(-1, len(findings))
    if not links.any():
        raise ChestlabError(
            f"The model knows {', '.join(findings)}, but none of {some_of(theirs, 15)}. Use --map THEIRS=OURS."
        )
    truth, names = truth_of(labels, theirs), np.array(findings, object)
    present = (truth == 1) @ links
    unsure = ((truth < 0) @ links | ~links.any(axis=0)) & ~present
    samples = [
        one._replace(label=as_label(names[yes], names[maybe]))
        for one, yes, maybe in zip(table.samples, present, unsure, strict=True)
    ]
    return replace(table, samples=samples, findings=findings)


def _was_trained_on(
    images: ImageSet, groups: Groups, seen: Seen | None, random_split: bool, other_patients: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return two flags for each image: whether the run saw it or its group, and whether it saw its patient id."""
    none = np.zeros(len(images), bool)
    if seen is None:
        return none, none
    if random_split:  # such a run has seen nearly every patient of its own set, and says so
        return seen.images_in(images, None), none
    return seen.images_in(images, groups.names), none if other_patients else seen.patients_in(images, groups.names)


def in_terms_of_data(raw: Predictions, labels: pd.Series, meanings: dict[str, list[str]]) -> Predictions:
    """Express predictions in the classes of another set.

    Where one label of the set covers several classes of the model, their probabilities are added under its name.

    Args:
        raw: The predictions, in the model's classes.
        labels: The set's label for each prediction.
        meanings: The result of `meanings_of`.
    """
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
