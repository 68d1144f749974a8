"""The ways to test a set: one holdout, or each of several folds in turn."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from chestlab.datamodules.samples import SPLITS

Divide = Callable[[list[float]], np.ndarray]  # from the parts' shares to a part number for each row


class SplitProtocol(Protocol):
    def folds(self, divide: Divide) -> list[np.ndarray]:
        """For each fold, the side of each row."""


@dataclass(frozen=True)
class Holdout:
    shares: list[float]  # of training, validation and test

    def folds(self, divide: Divide) -> list[np.ndarray]:
        return [np.array(SPLITS)[divide(self.shares)]]


@dataclass(frozen=True)
class KFolds:
    """Each part is the test set once. The next is its validation set, and the rest train."""

    count: int

    def folds(self, divide: Divide) -> list[np.ndarray]:
        part = divide([1.0] * self.count)
        return [
            np.array(["test", "val", "train"], object)[((part - fold) % self.count).clip(max=2)]
            for fold in range(self.count)
        ]
