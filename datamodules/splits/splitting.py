"""Dividing pictures into training, validation and test sets."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from chestlab.datamodules.attributes import column_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.samples import SPLITS
from chestlab.datamodules.splits.assigning import deal, place
from chestlab.datamodules.splits.given import completed_for_each_set, keep_given, without_leaks
from chestlab.datamodules.splits.groups import Groups, KeptTogether, find_groups
from chestlab.datamodules.splits.protocols import FoldsBesideTest, Holdout, KFolds, LeaveOut, SplitProtocol
from chestlab.errors import ChestlabError, Concern, some_of
from chestlab.settings import Settings

MAX_FOLDS = 100


class Draw(Settings):
    """A fixed number of images a class. A fifth of `train` becomes the validation set."""

    train: int = Field(ge=5)
    test: PositiveInt

    @property
    def counts(self) -> dict[str, int]:
        return {"train": self.train - self.train // 5, "val": self.train // 5, "test": self.test}


class SplitSettings(Settings):
    kind: Literal["grouped", "random"] = Field(
        default="grouped", description="A random split is the papers' protocol, and leaks patients"
    )
    val: float = Field(default=0.2, gt=0, lt=1, description="The share of each class for validation")
    test: float = Field(default=0.2, gt=0, lt=1, description="The share of each class for testing")
    use_given: bool = Field(default=True, description="Keep the split of the folders or the manifest")
    draw: Draw | None = Field(
        default=None, description="Fixed numbers a class, as `{train: 500, test: 100}`; a fifth of `train` validates"
    )
    folds: int | None = Field(default=None, ge=2, le=MAX_FOLDS, description="Train one of this many folds")
    leave_out: str | None = Field(default=None, description="Train one fold, which tests one value of this column")
    fold: NonNegativeInt = Field(default=0, description="That fold, counted from 0")
    member: bool = Field(
        default=False, description="Set by `--folds` and `--leave-out`: the fold is one of a whole run"
    )
    nested: bool = Field(default=False, description="For tuning: leave the test set unused, and divide the rest again")
    seed: NonNegativeInt | None = Field(default=None, description="By default the run's")
    test_seed: NonNegativeInt | None = Field(
        default=None,
        description="With `nested`: the seed of the test set to leave unused; by default the split's, and 0 in a study",
    )

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("val and test leave nothing to train on")
        if self.fold >= (self.folds or 1) and not self.leave_out:
            raise ValueError("fold counts from 0 and must be below folds")
        if self.nested and self.draw:
            raise ValueError("nested and draw cannot be combined")
        if self.leave_out and (self.folds or self.draw or self.nested):
            raise ValueError("leave_out cannot be combined with folds, draw or nested")
        return self

    @property
    def outer(self) -> "SplitSettings":
        """The split whose test set a nested one leaves unused."""
        seed = self.seed if self.test_seed is None else self.test_seed
        return SplitSettings(**self.model_dump(include={"kind", "val", "test", "use_given"}), seed=seed)

    @property
    def shares(self) -> dict[str, float]:
        if self.draw:
            return dict(self.draw.counts)
        return {"train": 1 - self.val - self.test, "val": self.val, "test": self.test}


@dataclass(frozen=True)
class Split:
    """Pictures with a `group` and a `split`. Unless it is random, no group can be on two sides."""

    images: ImageSet
    kept_together: KeptTogether
    given: bool
    notices: list[str]
    nested: bool = False
    scheme: str = ""  # how it is tested, unless by one holdout

    def __post_init__(self) -> None:
        if self.kept_together != "nothing" and (crossing := crossing_groups(self.images.rows)):
            raise ChestlabError(f"These groups lie on two sides of the split: {some_of(crossing)}.")

    @property
    def kind(self) -> str:
        return "random" if self.kept_together == "nothing" else "grouped"

    @property
    def description(self) -> str:
        purpose = (
            f"; {self.scheme}" * bool(self.scheme) + "; nested for tuning, without the real test set" * self.nested
        )
        if self.kind == "random":
            return f"random split (the papers' protocol; a patient can be on both sides){purpose}"
        return f"{'given' if self.given else 'grouped'} split, keeping together {self.kept_together}{purpose}"

    def part(self, *names: str) -> ImageSet:
        return self.images.where(self.images.rows["split"].isin(names))


def crossing_groups(rows: pd.DataFrame) -> list[str]:
    sides = rows[rows["split"].isin(SPLITS)].groupby("group")["split"].nunique()
    return list(sides.index[sides > 1])


def make_split(images: ImageSet, settings: SplitSettings, seed: int, groups: Groups | None = None) -> Split:
    if images.table.label_kind.are_classes and len(images.classes) < 2:
        raise ChestlabError(
            f"{images.table.name} has only one class, {some_of(images.classes)}. Training needs at least two."
        )
    return divide_images(images, settings, seed, groups)


def divide_images(images: ImageSet, settings: SplitSettings, seed: int, groups: Groups | None = None) -> Split:
    """They may all have one label."""
    random = np.random.default_rng(seed if settings.seed is None else settings.seed)
    groups = groups or find_groups(images)
    rows = images.with_one_label().rows.assign(group=groups.names)
    labels, is_random = images.table.label_kind, settings.kind == "random"
    notices = list(groups.notices)
    has_own = settings.use_given and not (is_random or settings.nested or settings.leave_out)
    beside_test = has_own and settings.member and bool((rows["split"] == "test").any())
    given = beside_test or (has_own and not settings.folds and bool((rows["split"] != "").any()))
    units = rows["id" if is_random else "group"]
    # Exact counts, and groups that are inferred anew each time, cannot keep their sides as a set grows.
    if is_random or settings.draw or groups.kept_together == "inferred patients":
        assign = partial(deal, random=random)
    else:  # in a nested split, the same spots again would leave the inner test set empty
        assign = partial(
            place,
            random=random.spawn(1)[0] if settings.nested else random,
            sites=rows["source"],
            closely=not labels.are_classes,
        )

    divided = np.ones(len(rows), bool)
    if settings.nested:
        outer = divide_images(images, settings.outer, seed, groups)
        divided = outer.images.rows["split"].isin(["train", "val"]).to_numpy()

    def divide(shares: list[float], among: np.ndarray | None = None) -> np.ndarray:
        chosen = rows.index[divided] if among is None else rows.index[divided][among]
        return assign(units[chosen], rows["label"][chosen], shares)

    if given and images.table.sets:
        rows["split"] = completed_for_each_set(rows, images.set_names, settings.shares, assign, notices)
        images = images.assign(split=rows["split"])
    if given and not beside_test:
        rows["split"] = keep_given(rows, settings.shares, assign, notices)
    else:
        protocol = _protocol(images.assign(group=groups.names).where(divided), settings, beside_test, notices)
        rows["split"] = "unused"
        rows.loc[divided, "split"] = protocol.sides(settings.fold, divide)
    if (settings.folds or settings.leave_out) and not settings.member:
        which = f"of {settings.folds}" if settings.folds else f"by {settings.leave_out}"
        every = f"--folds {settings.folds}" if settings.folds else f"--leave-out {settings.leave_out}"
        notices.append(
            Concern(
                f"This run trains and tests only fold {settings.fold} {which}, counted from 0. {every} runs them all."
            )
        )
    if settings.draw:
        rows["split"] = _trim(rows, settings.draw, random)
    scheme = ""
    if settings.leave_out:
        tested = column_of(images, settings.leave_out, "--leave-out")[rows["split"] == "test"].iloc[0]
        scheme = f"{settings.leave_out} {tested} left out"
        if missing := labels.never_seen(images.rows["label"][rows["split"] == "train"]):
            notices.append(
                Concern(
                    f"With {scheme}, no training image is known to have {some_of(missing)}, so it cannot be learnt."
                )
            )
    # A finding need not be in every split: one that is too rare is not scored.
    who = "The class " + rows["label"] if labels.are_classes else "The data"
    _check_every_class_is_everywhere(rows.assign(label=who), units, given, scheme)
    images = images.assign(group=rows["group"], split=rows["split"])
    return Split(images, "nothing" if is_random else groups.kept_together, given, notices, settings.nested, scheme)


def _protocol(images: ImageSet, settings: SplitSettings, beside_test: bool, notices: list[str]) -> SplitProtocol:
    if settings.leave_out:
        return _leave_out(images, settings.leave_out, settings.fold, notices)
    if not settings.folds:
        return Holdout(list(settings.shares.values()))
    if beside_test:
        given = images.rows.assign(split=images.rows["split"].replace("val", "train"))
        return FoldsBesideTest(settings.folds, without_leaks(given, notices))
    # With three folds, a whole one for validation would leave only a third to train on.
    return KFolds(settings.folds, next_validates=settings.folds > (3 if settings.member else 2))


def _leave_out(images: ImageSet, column: str, fold: int, notices: list[str]) -> LeaveOut:
    site, group = column_of(images, column, "--leave-out"), images.rows["group"]
    protocol = LeaveOut(site.to_numpy(object), group.to_numpy(object))
    if not max(2, fold + 1) <= len(protocol.sites) <= MAX_FOLDS:
        raise ChestlabError(
            f"--leave-out needs from {max(2, fold + 1)} to {MAX_FOLDS} different values of {column}, and the data has "
            f"{len(protocol.sites)}: {some_of(protocol.sites)}."
        )
    if unknown := (site == "").sum():
        notices.append(f"Left unused, as their {column} is unknown and could be the one left out: {unknown} images.")
    if shared := (site[site != ""].groupby(group).nunique() > 1).sum():
        notices.append(
            f"{shared} patients or pictures have more than one {column}. A fold that tests one of them does not "
            "train on any of their images."
        )
    return protocol


def _trim(rows: pd.DataFrame, draw: Draw, random: np.random.Generator) -> pd.Series:
    for label, count in rows["label"].value_counts().items():
        if count < draw.train + draw.test:
            raise ChestlabError(f"split.draw needs {draw.train + draw.test} images a class, but {label} has {count}.")
    place = rows.iloc[random.permutation(len(rows))].groupby(["split", "label"]).cumcount().sort_index()
    return rows["split"].where(place < rows["split"].map(draw.counts), "unused")


def _check_every_class_is_everywhere(rows: pd.DataFrame, units: pd.Series, given: bool, left_out: str) -> None:
    needed = SPLITS[:2] if left_out else SPLITS  # a site need not have every class
    for label, members in rows.groupby("label"):
        if missing := [name for name in needed if name not in set(members["split"])]:
            if left_out:
                cause = f"with {left_out}, because the rest of the data has too few of them."
            elif given:
                cause = "in the given split, once leaks are removed. To split afresh: --split.use_given false"
            else:
                cause = (
                    f"because its {len(members)} images form only {units[members.index].nunique()} independent "
                    f"groups (patients, folders within the class, or duplicates). Each side needs at least one."
                )
            raise ChestlabError(f"{label} has no {' or '.join(missing)} images {cause}")
