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
    """Return the class by which each of `images` is balanced. In a class tree that is its leaf, not its branch."""
    return images.rows.get("leaf", images.rows["label"])


def is_imbalanced(images: ImageSet) -> bool:
    """Return whether the classes of `images` differ enough in size to be balanced.

    It is False for findings and numbers. Findings are weighted one by one, by the loss and the heads.
    """
    counts = classes_of(images).value_counts()
    return images.table.label_kind.are_classes and bool(counts.max() > _NEARLY_EQUAL * counts.min())


def has_several_sites(images: ImageSet) -> bool:
    """Return whether `images` come from more than one site. An unknown site counts as one."""
    return sites_of(images.rows).nunique() > 1


def equalising_weights(classes: pd.Series, sites: pd.Series | None = None) -> np.ndarray:
    """Return a weight for each image, so that all classes have the same total weight.

    Args:
        classes: The class of each image. Without `sites`, an image of the rarest class weighs 1.
        sites: The site of each image. If given, the sites that have a class share its total weight equally.
    """
    counts = classes.map(classes.value_counts()).to_numpy(float)
    if sites is None:
        return counts.min() / counts
    cells = pd.DataFrame({"class": classes.to_numpy(), "site": sites.to_numpy()})
    sites_with_class = cells.groupby("class")["site"].transform("nunique")
    in_cell = cells.groupby(["class", "site"])["site"].transform("size")
    return (counts.min() / sites_with_class / in_cell).to_numpy(float)


class Strata(NamedTuple):
    """The class and site of each image, by which it is weighted. If classes are not balanced, all are in one class."""

    classes: pd.Series
    sites: pd.Series | None


def strata_of(images: ImageSet, balance: bool, balance_sites: bool) -> Strata | None:
    """Return the strata by which to weight `images`, or None if all keep the same weight.

    `balance` asks for equal classes, and `balance_sites` for equal sites within each class.
    """
    if balance_sites and has_several_sites(images):
        by_class = balance and images.table.label_kind.are_classes
        return Strata(classes_of(images) if by_class else pd.Series("", images.rows.index), sites_of(images.rows))
    return Strata(classes_of(images), None) if balance and is_imbalanced(images) else None


class BalancedSampler(DistributedSampler[int]):
    """Samples an epoch of the usual length with each class equally often. It depends only on the seed and the epoch.

    Args:
        classes: The class of each image.
        sites: The site of each image. If given, the sites within a class are sampled equally often too.
        **options: The arguments of `DistributedSampler`.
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
