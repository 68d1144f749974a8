"""Dividing images into training, validation and test sets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.samples import SPLITS
from chestlab.datamodules.splits.assigning import Assign, assign_by_name, assign_shuffled
from chestlab.datamodules.splits.groups import Groups, KeptTogether, find_groups
from chestlab.datamodules.splits.protocols import (
    Divider,
    Inner,
    SplitProtocol,
    protocol_for,
)
from chestlab.datamodules.splits.settings import Draw, SplitSettings
from chestlab.errors import ChestlabError, Concern, some_of


@dataclass(frozen=True)
class Split:
    """Images whose rows have a `group` and a `split`.

    Raises:
        ChestlabError: If a group is in two splits, unless the split is random.
    """

    images: ImageSet
    kept_together: KeptTogether
    given: bool
    notices: list[str]
    nested: bool = False
    scheme: str = ""  # how it is tested, unless by one holdout

    def __post_init__(self) -> None:
        if self.kept_together != "nothing" and (crossing := crossing_groups(self.images.rows)):
            raise ChestlabError(f"These groups are in more than one split: {some_of(crossing)}.")

    @property
    def kind(self) -> str:
        """Either `random` or `grouped`."""
        return "random" if self.kept_together == "nothing" else "grouped"

    @property
    def description(self) -> str:
        """How the images were divided, in words for a report."""
        purpose = f"; {self.scheme}" if self.scheme else ""
        if self.nested:
            purpose += "; nested for tuning, without the real test set"
        if self.kind == "random":
            return f"random split (the papers' protocol; a patient can be in several splits){purpose}"
        together: str = self.kept_together
        if together == "duplicates only" and (self.images.rows["patient"] != "").any():
            together = "duplicates, and patients where they are known"
        return f"{'given' if self.given else 'grouped'} split, keeping together {together}{purpose}"

    def part(self, *names: str) -> ImageSet:
        """Return the images of the splits in `names`, such as `"train", "val"`."""
        return self.images.where(self.images.rows["split"].isin(names))


def join_folds(folds: Sequence[Split], leave_out: str | None) -> Split:
    """Return the split of a whole run: an image tests if some fold tests it, and otherwise trains if some fold uses it.

    Args:
        folds: The split of each fold.
        leave_out: The column whose values the folds leave out in turn, if they do.
    """
    first = folds[0]
    each = np.array([one.images.rows.set_index("id")["split"][first.images.rows["id"]] for one in folds])
    splits = np.select([(each == "test").any(axis=0), (each != "unused").any(axis=0)], ["test", "train"], "unused")
    if leave_out:
        scheme = f"each {leave_out} left out in turn"
    else:
        scheme = f"the ensemble of {len(folds)} folds of the rest" if first.given else f"out of {len(folds)} folds"
    return replace(first, images=first.images.assign(split=splits.astype(object)), scheme=scheme)


def crossing_groups(rows: pd.DataFrame) -> list[str]:
    """Return the names of the groups in `rows` that are in more than one split."""
    splits = rows[rows["split"].isin(SPLITS)].groupby("group")["split"].nunique()
    return list(splits.index[splits > 1])


def make_split(images: ImageSet, settings: SplitSettings, seed: int, groups: Groups | None = None) -> Split:
    """Divide labelled images by the protocol that `settings` asks for.

    Args:
        images: The images or scans.
        settings: The protocol, and which of its folds to make.
        seed: Used unless `settings` has one.
        groups: What must stay together. By default it is found from `images`.

    Raises:
        ChestlabError: If there is only one class, or a class would be missing from a split that needs it.
    """
    if images.table.label_kind.are_classes and len(images.classes) < 2:
        raise ChestlabError(
            f"{images.table.name} has only one class, {some_of(images.classes)}. Training needs at least two."
        )
    if images.table.label_kind.are_numbers and images.rows["label"].nunique() < 2:
        raise ChestlabError(
            f"Every image of {images.table.name} has the same {images.classes[0]}, so there is nothing to learn."
        )
    return divide_images(images, settings, seed, groups)


def divide_images(images: ImageSet, settings: SplitSettings, seed: int, groups: Groups | None = None) -> Split:
    """Like `make_split`, but allow all images to have the same label, as those of a segmenter may."""
    random = np.random.default_rng(seed if settings.seed is None else settings.seed)
    groups = groups or find_groups(images)
    rows = images.with_one_label().rows.assign(group=groups.names)
    kept_together = "nothing" if settings.kind == "random" else groups.kept_together
    unit, notices = "id" if kept_together == "nothing" else "group", list(groups.notices)

    if settings.nested:
        kept = divide_images(images, settings.outer, seed, groups).images.rows["split"].isin(["train", "val"])
        protocol: SplitProtocol = Inner(protocol_for(images.where(kept), settings), kept.to_numpy())
    else:
        protocol = protocol_for(images, settings)
    divide = Divider(rows, unit, _way_to_assign(images, settings, kept_together, random), notices)
    rows["split"] = protocol.splits(settings.fold, divide)
    if settings.draw and not settings.nested:
        rows["split"] = _trim(rows, settings.draw, random)

    if protocol.folds > 1 and not settings.member:
        notices.append(_only_one_fold(settings))
    labels, scheme = images.table.label_kind, protocol.name_of(settings.fold)
    if scheme and (missing := labels.never_seen(images.rows["label"][rows["split"] == "train"])):
        notices.append(
            Concern(f"With {scheme}, no training image is known to have {some_of(missing)}, so it cannot be learnt.")
        )
    # A finding need not be in every split: one that is too rare is not scored.
    who = "The class " + rows["label"] if labels.are_classes else "The data"
    _check_every_class_is_everywhere(rows.assign(label=who), unit, protocol, scheme)
    images = images.assign(group=rows["group"], split=rows["split"])
    return Split(images, kept_together, protocol.given, notices, settings.nested, scheme)


def _way_to_assign(
    images: ImageSet, settings: SplitSettings, kept_together: KeptTogether, random: np.random.Generator
) -> Assign:
    # Assigning by name keeps units in their splits as a set grows. That is impossible with exact counts, or with groups
    # that are inferred anew each time.
    if settings.draw or kept_together in ("nothing", "inferred patients"):
        return partial(assign_shuffled, random=random)
    if settings.nested:  # the outer split's random numbers would leave the inner test set empty
        random = random.spawn(1)[0]
    return partial(
        assign_by_name, random=random, sites=images.rows["source"], closely=not images.table.label_kind.are_classes
    )


def _only_one_fold(settings: SplitSettings) -> Concern:
    which = f"of {settings.folds}" if settings.folds else f"by {settings.leave_out}"
    every = f"--folds {settings.folds}" if settings.folds else f"--leave-out {settings.leave_out}"
    return Concern(
        f"This run trains and tests only fold {settings.fold} {which}, counted from 0. {every} runs them all."
    )


def _trim(rows: pd.DataFrame, draw: Draw, random: np.random.Generator) -> pd.Series:
    for label, count in rows["label"].value_counts().items():
        if count < draw.train + draw.test:
            raise ChestlabError(f"split.draw needs {draw.train + draw.test} images per class, but {label} has {count}.")
    place = rows.iloc[random.permutation(len(rows))].groupby(["split", "label"]).cumcount().sort_index()
    return rows["split"].where(place < rows["split"].map(draw.counts), "unused")


def _check_every_class_is_everywhere(rows: pd.DataFrame, unit: str, protocol: SplitProtocol, left_out: str) -> None:
    for label, members in rows.groupby("label"):
        if missing := [name for name in protocol.needs_every_class if name not in set(members["split"])]:
            if left_out:
                cause = f"with {left_out}, because the rest of the data has too few of them."
            elif protocol.given:
                cause = "in the given split, once leaks are removed. To split afresh: --split.use_given false"
            else:
                cause = (
                    f"because its {len(members)} images form only {members[unit].nunique()} independent "
                    f"groups (patients, folders within the class, or duplicates). Each split needs at least one."
                )
            if re.fullmatch(r"The class [-+]?[\d.,]+", label):
                cause += " If the labels are measurements, add --data.target number."
            raise ChestlabError(f"{label} has no {' or '.join(missing)} images {cause}")
