"""Giving each class the same weight, however few images it has, and each site too."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch.utils.data import DistributedSampler

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.site_classes import sites_of

_NEARLY_EQUAL = 1.25  # up to this ratio, balancing would add noise and change nothing else


def classes_of(images: ImageSet) -> pd.Series:
    """At a node of a tree the label is a branch, and it is the classes beneath that count."""
    return images.rows.get("leaf", images.rows["label"])


def is_imbalanced(images: ImageSet) -> bool:
    """Only classes can be. Findings are weighed one by one, by the loss and the heads."""
    counts = classes_of(images).value_counts()
    return images.table.label_kind.are_classes and bool(counts.max() > _NEARLY_EQUAL * counts.min())


def has_several_sites(images: ImageSet) -> bool:
    return sites_of(images.rows).nunique() > 1


def equalising_weights(classes: pd.Series, sites: pd.Series | None = None) -> np.ndarray:
    """1 for the rarest class, and less for the others.

    With `sites`, a class keeps its total weight, and the sites that have the class share it equally.
    """
    counts = classes.map(classes.value_counts()).to_numpy(float)
    if sites is None:
        return counts.min() / counts
    cells = pd.DataFrame({"class": classes.to_numpy(), "site": sites.to_numpy()})
    sites_with_class = cells.groupby("class")["site"].transform("nunique")
    in_cell = cells.groupby(["class", "site"])["site"].transform("size")
    return (counts.min() / sites_with_class / in_cell).to_numpy(float)


class Strata(NamedTuple):
    """What is to weigh the same. Where classes are not balanced, all images count as one class."""

    classes: pd.Series
    sites: pd.Series | None


def strata_of(images: ImageSet, balance: bool, balance_sites: bool) -> Strata | None:
    """None if every image keeps its weight."""
    if balance_sites and has_several_sites(images):
        by_class = balance and images.table.label_kind.are_classes
        return Strata(classes_of(images) if by_class else pd.Series("", images.rows.index), sites_of(images.rows))
    return Strata(classes_of(images), None) if balance and is_imbalanced(images) else None


class BalancedSampler(DistributedSampler[int]):
    """An epoch of the usual length with each class equally often, and within a class each of `sites`.

    It depends on the seed and the epoch alone.
    """

    def __init__(self, classes: pd.Series, sites: pd.Series | None = None, **options: Any) -> None:
        super().__init__(classes, **options)
        site = np.zeros(len(classes)) if sites is None else sites.to_numpy()
        self._members = [
            [members[site[members] == name] for name in np.unique(site[members])]
            for members in classes.groupby(classes).indices.values()
        ]

    def __iter__(self) -> Iterator[int]:
        random, each = np.random.default_rng([self.seed, self.epoch]), -(-self.total_size // len(self._members))
        drawn = np.concatenate(
            [np.resize(random.permutation(cell), -(-each // len(cells))) for cells in self._members for cell in cells]
        )
        return iter(random.permutation(drawn)[self.rank : self.total_size : self.num_replicas].tolist())
