"""Which of several sets hold the same images."""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from chestlab.datamodules.image_set import ImageSet


class Overlap(NamedTuple):
    """What two sets have in common. Each count is a pair: of images in the first set, and in the second."""

    sets: tuple[str, str]
    duplicates: tuple[int, int]
    similar: tuple[int, int]  # further images, which are very like one of the other set's but differ in detail
    rows: list[tuple[int, int]]  # each duplicate in the first set, with one of its duplicates in the second

    def as_json(self, paths: np.ndarray) -> dict[str, Any]:
        """Return the entry for audit.json, in which row numbers are replaced by their `paths`."""
        counts = {"sets": list(self.sets), "duplicates": list(self.duplicates), "similar": list(self.similar)}
        return counts | {"paths": [[paths[first], paths[second]] for first, second in self.rows]}


def overlaps_of(images: ImageSet, duplicates: np.ndarray, alike: np.ndarray) -> list[Overlap]:
    """Compare the sets that `images` were joined from, pair by pair.

    Args:
        images: Of any number of sets.
        duplicates: A number for each row, which is equal for duplicates.
        alike: Likewise, for duplicates and very similar images.

    Returns:
        The pairs that have something in common, those with the most duplicates first.
    """
    if len(images.table.sets) < 2:
        return []
    names, found = images.set_names.to_numpy(), []
    rows_of = {one.name: np.flatnonzero(names == one.name) for one in images.table.sets}
    for (first, ours), (second, theirs) in combinations(rows_of.items(), 2):
        same, close = _counts(duplicates[ours], duplicates[theirs]), _counts(alike[ours], alike[theirs])
        if close[0]:
            partner = dict(zip(duplicates[theirs], theirs, strict=True))
            rows = [(int(row), int(partner[duplicates[row]])) for row in ours if duplicates[row] in partner]
            found.append(Overlap((first, second), same, (close[0] - same[0], close[1] - same[1]), rows))
    return sorted(found, key=lambda one: -one.duplicates[0])


def _counts(ours: np.ndarray, theirs: np.ndarray) -> tuple[int, int]:
    return int(np.isin(ours, theirs).sum()), int(np.isin(theirs, ours).sum())
