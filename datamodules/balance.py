"""Giving each class the same weight, however few images it has."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import DistributedSampler

from chestlab.datamodules.image_set import ImageSet

_NEARLY_EQUAL = 1.25  # up to this ratio, balancing would add noise and change nothing else


def classes_of(images: ImageSet) -> pd.Series:
    """At a node of a tree the label is a branch, and it is the classes beneath that count."""
    return images.rows.get("leaf", images.rows["label"])


def is_imbalanced(images: ImageSet) -> bool:
    """Never with several findings, which the loss and the heads weigh one by one."""
    counts = classes_of(images).value_counts()
    return not images.table.findings and bool(counts.max() > _NEARLY_EQUAL * counts.min())


def equalising_weights(classes: pd.Series) -> np.ndarray:
    """1 for the rarest class, and less for the others."""
    counts = classes.map(classes.value_counts()).to_numpy(float)
    return counts.min() / counts


class BalancedSampler(DistributedSampler[int]):
    """An epoch of the usual length with each class equally often. It depends on the seed and the epoch alone."""

    def __init__(self, classes: pd.Series, **options: Any) -> None:
        super().__init__(classes, **options)
        self._members = list(classes.groupby(classes).indices.values())

    def __iter__(self) -> Iterator[int]:
        random, each = np.random.default_rng([self.seed, self.epoch]), -(-self.total_size // len(self._members))
        drawn = np.concatenate([np.resize(random.permutation(members), each) for members in self._members])
        return iter(random.permutation(drawn)[self.rank : self.total_size : self.num_replicas].tolist())
