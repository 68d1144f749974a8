"""The ways to test a set: one holdout, its own split, each of several folds in turn, or each site in turn."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import column_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.samples import SPLITS, natural_order
from chestlab.datamodules.splits.assigning import Assign
from chestlab.datamodules.splits.given import completed_for_each_set, keep_given, without_leaks
from chestlab.datamodules.splits.settings import MAX_FOLDS, SplitSettings
from chestlab.errors import ChestlabError, some_of

_TRAIN_AND_VAL = [0.8, 0.2]


@dataclass(frozen=True)
class Divider:
    """The rows to split, and the way to divide them at random without separating a group."""

    rows: pd.DataFrame  # with `label`, `group`, and the `split` that came with the data
    unit: str  # the column whose equal values stay together
    assign: Assign
    notices: list[str]  # a protocol adds what the user should know

    def __call__(self, shares: list[float]) -> np.ndarray:
        """Return the number of a part for each row. The parts' sizes follow `shares`."""
        return self.assign(self.rows[self.unit], self.rows["label"], shares)

    def among(self, chosen: np.ndarray) -> Self:
        """Return a divider of the `chosen` rows alone."""
        return replace(self, rows=self.rows[chosen])


class SplitProtocol(ABC):
    """Says which rows train, validate and test in each fold. A holdout has a single fold."""

    given: ClassVar[bool] = False  # the test set came with the data

    @property
    def needs_every_class(self) -> tuple[str, ...]:
        """The splits in which no class may be missing."""
        return tuple(SPLITS)

    @property
    def folds(self) -> int:
        """The number of folds."""
        return 1

    @abstractmethod
    def splits(self, fold: int, divide: Divider) -> np.ndarray:
        """Return `train`, `val`, `test` or `unused` for each row of `divide`, in that fold."""

    def name_of(self, fold: int) -> str:
        """Return what `fold` tests, in words, or an empty string if it has only a number."""
        return ""


def protocol_for(images: ImageSet, settings: SplitSettings) -> SplitProtocol:
    """Return the protocol that `settings` asks for on `images`. A nested split applies it within `Inner`.

    Raises:
        ChestlabError: If the column to leave out is missing, or has too few or too many values.
    """
    if settings.leave_out:
        return LeaveOut(settings.leave_out, column_of(images, settings.leave_out, "--leave-out"), settings.fold)
    own = images.rows["split"] if settings.use_given and settings.kind != "random" and not settings.nested else []
    sets = images.set_names if images.table.sets else None
    if not settings.folds:
        return Given(settings.shares, sets) if any(own) else Holdout(settings.shares)
    if settings.member and "test" in set(own):
        return FoldsBesideTest(settings.shares, sets, settings.folds)
    return KFolds(settings.folds)


def fold_count(images: ImageSet, settings: SplitSettings) -> int:
    """Return how many folds `settings` makes, from the `images` of one of those folds, which have their `split`."""
    # A site that lies wholly in the outer test set is no inner fold.
    return protocol_for(images.where(images.rows["split"] != "unused") if settings.nested else images, settings).folds


@dataclass(frozen=True)
class Holdout(SplitProtocol):
    """One division into training, validation and test sets."""

    shares: dict[str, float]

    def splits(self, fold: int, divide: Divider) -> np.ndarray:
        return np.array(SPLITS, object)[divide(list(self.shares.values()))]


@dataclass(frozen=True)
class Given(SplitProtocol):
    """The data's own split without its leaks. A missing validation or test set is taken from its training set."""

    shares: dict[str, float]
    sets: pd.Series | None  # the set of each row, if several sets are joined

    given = True

    def splits(self, fold: int, divide: Divider) -> np.ndarray:
        return keep_given(self._completed(divide), self.shares, divide.assign, divide.notices)

    def _completed(self, divide: Divider) -> pd.DataFrame:
        rows = divide.rows
        if self.sets is None:
            return rows
        return rows.assign(split=completed_for_each_set(rows, self.sets, self.shares, divide.assign, divide.notices))


@dataclass(frozen=True)
class FoldsBesideTest(Given):
    """The data's own test set stays. Each part of the rest is the validation set once."""

    count: int

    @property
    def folds(self) -> int:
        return self.count

    def splits(self, fold: int, divide: Divider) -> np.ndarray:
        splits = without_leaks(self._completed(divide).replace({"split": {"val": "train"}}), divide.notices)
        rest = splits == "train"
        splits[rest] = np.where(divide.among(rest)([1.0] * self.count) == fold, "val", "train")
        return splits


@dataclass(frozen=True)
class KFolds(SplitProtocol):
    """Each part is the test set once, and the next part validates."""

    count: int

    @property
    def folds(self) -> int:
        return self.count

    def splits(self, fold: int, divide: Divider) -> np.ndarray:
        part = divide([1.0] * self.count)
        if self.count <= 3:  # a whole part for validation would leave at most a third to train on
            return _around(part == fold, part != fold, divide)
        return np.array(["test", "val", "train"], object)[((part - fold) % self.count).clip(max=2)]


class LeaveOut(SplitProtocol):
    """Each site is the test set once. Its patients' images from elsewhere go unused, as do those of no known site."""

    def __init__(self, column: str, site: pd.Series, last_fold: int) -> None:
        self._column, self._site = column, site.to_numpy(object)
        self._sites = sorted(set(site) - {""}, key=natural_order)
        fewest = max(2, last_fold + 1)
        if not fewest <= self.folds <= MAX_FOLDS:
            raise ChestlabError(
                f"--leave-out needs from {fewest} to {MAX_FOLDS} different values of {column}, and the data has "
                f"{self.folds}: {some_of(self._sites)}."
            )

    @property
    def folds(self) -> int:
        return len(self._sites)

    @property
    def needs_every_class(self) -> tuple[str, ...]:
        return "train", "val"

    def name_of(self, fold: int) -> str:
        return f"{self._column} {self._sites[fold]} left out"

    def splits(self, fold: int, divide: Divider) -> np.ndarray:
        group, tested, known = divide.rows["group"], self._site == self._sites[fold], self._site != ""
        if unknown := (~known).sum():
            divide.notices.append(
                f"Left unused, as their {self._column} is unknown and could be the one left out: {unknown} images."
            )
        if shared := (pd.Series(self._site[known]).groupby(group[known].to_numpy()).nunique() > 1).sum():
            divide.notices.append(
                f"{shared} patients or images have more than one {self._column}. A fold that tests one of them "
                "does not train on any of their images."
            )
        return _around(tested, known & ~group.isin(group[tested]).to_numpy(), divide)


@dataclass(frozen=True)
class Inner(SplitProtocol):
    """For choosing settings: `protocol` divides the training and validation sets of an outer split again.

    The outer test set goes unused, so a choice that is made on the inner test scores has never seen it.
    """

    protocol: SplitProtocol
    kept: np.ndarray  # whether each row trains or validates in the outer split

    @property
    def folds(self) -> int:
        return self.protocol.folds

    @property
    def needs_every_class(self) -> tuple[str, ...]:
        return self.protocol.needs_every_class

    def name_of(self, fold: int) -> str:
        return self.protocol.name_of(fold)

    def splits(self, fold: int, divide: Divider) -> np.ndarray:
        splits = np.full(len(self.kept), "unused", object)
        splits[self.kept] = self.protocol.splits(fold, divide.among(self.kept))
        return splits


def _around(tested: np.ndarray, rest: np.ndarray, divide: Divider) -> np.ndarray:
    """Return splits in which `tested` is the test set, a fifth of `rest` validates, and the remainder trains."""
    splits = np.where(tested, "test", "unused").astype(object)
    if rest.any():
        splits[rest] = np.array(SPLITS)[divide.among(rest)(_TRAIN_AND_VAL)]
    return splits
