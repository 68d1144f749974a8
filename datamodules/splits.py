"""Dividing pictures into training, validation and test sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from chestlab.datamodules.dealing import deal, place
from chestlab.datamodules.groups import Groups, KeptTogether, find_groups
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.protocols import Holdout, KFolds, SplitProtocol
from chestlab.datamodules.samples import SPLITS
from chestlab.errors import ChestlabError, Concern, some_of
from chestlab.settings import Settings

MAX_FOLDS = 100
_FEW_FOR_VALIDATION = 10  # images of a class

_Assign = Callable[[pd.Series, pd.Series, list[float]], np.ndarray]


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
    folds: int | None = Field(default=None, ge=3, le=MAX_FOLDS, description="Divide into this many folds")
    fold: NonNegativeInt = Field(default=0, description="The fold to test, counted from 0")
    nested: bool = Field(default=False, description="For tuning: leave the test set unused, and divide the rest again")
    seed: NonNegativeInt | None = Field(default=None, description="By default the run's")

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("val and test leave nothing to train on")
        if self.fold >= (self.folds or 1):
            raise ValueError("fold counts from 0 and must be below folds")
        if self.nested and self.draw:
            raise ValueError("nested and draw cannot be combined")
        return self

    @property
    def protocol(self) -> SplitProtocol:
        return KFolds(self.folds) if self.folds else Holdout(list(self.shares.values()))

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

    def __post_init__(self) -> None:
        if self.kept_together != "nothing" and (crossing := crossing_groups(self.images.rows)):
            raise ChestlabError(f"These groups lie on two sides of the split: {some_of(crossing)}.")

    @property
    def kind(self) -> str:
        return "random" if self.kept_together == "nothing" else "grouped"

    @property
    def description(self) -> str:
        purpose = "; nested for tuning, without the real test set" * self.nested
        if self.kind == "random":
            return f"random split (the papers' protocol; a patient can be on both sides){purpose}"
        return f"{'given' if self.given else 'grouped'} split, keeping together {self.kept_together}{purpose}"

    def part(self, *names: str) -> ImageSet:
        return self.images.where(self.images.rows["split"].isin(names))


def crossing_groups(rows: pd.DataFrame) -> list[str]:
    sides = rows[rows["split"].isin(SPLITS)].groupby("group")["split"].nunique()
    return list(sides.index[sides > 1])


def make_split(images: ImageSet, settings: SplitSettings, seed: int, groups: Groups | None = None) -> Split:
    if len(images.classes) < 2:
        raise ChestlabError(
            f"{images.table.root} has only one class, {some_of(images.classes)}. Training needs at least two."
        )
    random = np.random.default_rng(seed if settings.seed is None else settings.seed)
    groups = groups or find_groups(images)
    rows = images.rows.assign(group=groups.names)
    is_random = settings.kind == "random"
    notices = list(groups.notices)
    afresh = is_random or settings.folds or settings.nested or not settings.use_given
    given = not afresh and bool((rows["split"] != "").any())
    units = rows["id" if is_random else "group"]
    # Exact counts, and groups that are inferred anew each time, cannot keep their sides as a set grows.
    method = deal if is_random or settings.draw or groups.kept_together == "inferred patients" else place
    if settings.nested and method is place:
        random = random.spawn(1)[0]  # the same spots again would leave the inner test set empty
    assign = partial(method, random=random)

    if given:
        rows["split"] = _keep_given(rows, settings.shares, assign, notices)
    elif settings.nested:
        outer = make_split(
            images, settings.model_copy(update={"nested": False, "folds": None, "fold": 0}), seed, groups
        )
        inner = outer.images.rows["split"].isin(["train", "val"])
        rows["split"] = "unused"
        rows.loc[inner, "split"] = _divide(units[inner], rows["label"][inner], settings, assign)
    else:
        rows["split"] = _divide(units, rows["label"], settings, assign)
    if settings.folds:
        notices.append(
            Concern(
                f"This run trains and tests only fold {settings.fold} of {settings.folds}, counted from 0. "
                "--split.fold chooses another, and `chestlab study` with --study.folds runs them all."
            )
        )
    if settings.draw:
        rows["split"] = _trim(rows, settings.draw, random)
    _check_every_class_is_everywhere(rows, units, given)
    images = images.assign(group=rows["group"], split=rows["split"])
    return Split(images, "nothing" if is_random else groups.kept_together, given, notices, settings.nested)


def _divide(units: pd.Series, labels: pd.Series, settings: SplitSettings, assign: _Assign) -> np.ndarray:
    return settings.protocol.folds(partial(assign, units, labels))[settings.fold]


def _keep_given(rows: pd.DataFrame, shares: dict[str, float], assign: _Assign, notices: list[str]) -> np.ndarray:
    """The given split with its test set whole: where a group crosses sides, its earlier side goes unused."""
    rank = rows["split"].map({"": -1, "train": 0, "val": 1, "test": 2})
    leaks = (rank >= 0) & (rank < rank.groupby(rows["group"]).transform("max"))
    if leaks.any():
        notices.append(
            Concern(
                f"The given split leaks. Left unused, for sharing a patient or picture with the validation or test "
                f"set: {leaks.sum()} images ({some_of(rows['path'][leaks], 3)})."
            )
        )
    if (rank < 0).any():
        notices.append(f"Left unused, as the given split does not list them: {(rank < 0).sum()} images.")
    sides = rows["split"].mask(leaks | (rank < 0), "unused").to_numpy(object, copy=True)
    missing = [name for name in ("val", "test") if name not in set(rows["split"])]
    if missing and (pool := sides == "train").any():
        notices.append(f"The given split has no {' or '.join(missing)} set, so one is taken from its training set.")
        names = ["train", *missing]
        parts = assign(rows["group"][pool], rows["label"][pool], [shares[name] for name in names])
        sides[pool] = np.array(names)[parts]
    validated = rows["label"][sides == "val"].value_counts()
    if "val" not in missing and len(validated) and validated.min() < _FEW_FOR_VALIDATION:
        notices.append(
            Concern(
                f"The given validation set is tiny, with {validated.min()} images of {validated.idxmin()}, so the "
                "chosen epoch, calibration and threshold are unreliable. To split afresh: --split.use_given false"
            )
        )
    return sides


def _trim(rows: pd.DataFrame, draw: Draw, random: np.random.Generator) -> pd.Series:
    for label, count in rows["label"].value_counts().items():
        if count < draw.train + draw.test:
            raise ChestlabError(f"split.draw needs {draw.train + draw.test} images a class, but {label} has {count}.")
    place = rows.iloc[random.permutation(len(rows))].groupby(["split", "label"]).cumcount().sort_index()
    return rows["split"].where(place < rows["split"].map(draw.counts), "unused")


def _check_every_class_is_everywhere(rows: pd.DataFrame, units: pd.Series, given: bool) -> None:
    for label, members in rows.groupby("label"):
        if missing := [name for name in SPLITS if name not in set(members["split"])]:
            if given:
                cause = "in the given split, once leaks are removed. To split afresh: --split.use_given false"
            else:
                cause = (
                    f"because its {len(members)} images form only {units[members.index].nunique()} independent "
                    f"groups (patients, folders within the class, or duplicates). Each side needs at least one."
                )
            raise ChestlabError(f"The class {label} has no {' or '.join(missing)} images {cause}")
