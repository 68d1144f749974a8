"""The ways to test a set: one holdout, each of several folds in turn, or each site in turn."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from chestlab.datamodules.samples import SPLITS, natural_order

_TRAIN_AND_VAL = [0.8, 0.2]


class Divide(Protocol):
    def __call__(self, shares: list[float], among: np.ndarray | None = None) -> np.ndarray:
        """A part number for each row, or for each that is `among` those to divide."""


class SplitProtocol(Protocol):
    def sides(self, fold: int, divide: Divide) -> np.ndarray:
        """The side of each row in this fold."""


@dataclass(frozen=True)
class Holdout:
    shares: list[float]  # of training, validation and test

    def sides(self, fold: int, divide: Divide) -> np.ndarray:
        return np.array(SPLITS, object)[divide(self.shares)]


@dataclass(frozen=True)
class KFolds:
    """Each part is the test set once. The next is its validation set, or else a fifth of the rest is."""

    count: int
    next_validates: bool

    def sides(self, fold: int, divide: Divide) -> np.ndarray:
        part = divide([1.0] * self.count)
        if self.next_validates:
            return np.array(["test", "val", "train"], object)[((part - fold) % self.count).clip(max=2)]
        return _around(part == fold, part != fold, divide)


@dataclass(frozen=True)
class FoldsBesideTest:
    """The data's own test set stays. Each part of the rest is the validation set once."""

    count: int
    given: np.ndarray  # each row's side, with leaks removed

    def sides(self, fold: int, divide: Divide) -> np.ndarray:
        sides, rest = self.given.copy(), np.isin(self.given, ["train", "val"])
        sides[rest] = np.where(divide([1.0] * self.count, rest) == fold, "val", "train")
        return sides


@dataclass(frozen=True)
class LeaveOut:
    """Each site is the test set once. Its patients' images from elsewhere go unused, as do those of no known site."""

    site: np.ndarray
    group: np.ndarray

    @property
    def sites(self) -> list[str]:
        return sorted(set(self.site) - {""}, key=natural_order)

    def sides(self, fold: int, divide: Divide) -> np.ndarray:
        tested = self.site == self.sites[fold]
        held_out = set(self.group[tested])
        return _around(tested, (self.site != "") & np.array([one not in held_out for one in self.group]), divide)


def _around(tested: np.ndarray, rest: np.ndarray, divide: Divide) -> np.ndarray:
    sides = np.where(tested, "test", "unused").astype(object)
    if rest.any():
        sides[rest] = np.array(SPLITS)[divide(_TRAIN_AND_VAL, rest)]
    return sides
