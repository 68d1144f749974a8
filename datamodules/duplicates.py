"""Finding the same picture again after it was rescaled, recompressed or brightened."""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SAME_PICTURE = 0.93
_BLOCK = 2048
_SKETCH_SIZE = 96


def signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors (n, 1024) whose dot product is the correlation of two thumbnails' fine detail.

    All chests look alike in outline, so the outline is subtracted.
    """
    result = np.empty((len(thumbnails), np.prod(thumbnails.shape[1:])), np.float32)
    for start in range(0, len(thumbnails), _BLOCK):
        block = thumbnails[start : start + _BLOCK].astype(np.float32)
        detail = (block - gaussian_filter(block, (0, 1.5, 1.5))).reshape(len(block), -1)
        detail -= detail.mean(axis=1, keepdims=True) - 1e-3  # the offset makes blank pictures match each other
        result[start : start + _BLOCK] = detail / np.linalg.norm(detail, axis=1, keepdims=True)
    return result


def duplicate_sets(thumbnails: np.ndarray) -> np.ndarray:
    """A number per picture, equal for those that show the same thing."""
    vectors = signatures(thumbnails)
    sets = np.arange(len(vectors))
    for first, second in similar_pairs(vectors, None, SAME_PICTURE):
        sets = join(sets, first, second)
    return sets


def find_matches(thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each thumbnail, the position of a duplicate among `others`, or -1."""
    matches = np.full(len(thumbnails), -1)
    for first, second in similar_pairs(signatures(thumbnails), signatures(others), SAME_PICTURE):
        matches[first] = second
    return matches


def join(sets: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge the sets of `first[i]` and `second[i]`, for every i. Set numbers lie below `len(sets)`."""
    links = coo_array((np.ones(len(first), bool), (sets[first], sets[second])), shape=(len(sets), len(sets)))
    return connected_components(links, directed=False)[1][sets]


def similar_pairs(
    left: np.ndarray, right: np.ndarray | None, threshold: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, in portions, the positions of all signatures that match; without `right`, those within `left`."""
    within, right = right is None, left if right is None else right
    if not len(left) or not len(right):
        return
    sample = left[:: max(1, len(left) // _BLOCK)]
    axes = np.linalg.svd(sample, full_matrices=False)[2][:_SKETCH_SIZE].T if len(left) > 4 * _BLOCK else None
    left_sketch, right_sketch = _sketch(left, axes), _sketch(right, axes)
    for i in range(0, len(left), _BLOCK):
        for j in range(i if within else 0, len(right), _BLOCK):
            possible = left_sketch[i : i + _BLOCK] @ right_sketch[j : j + _BLOCK].T > threshold - 1e-4
            if within and i == j:
                possible = np.triu(possible, 1)
            rows, columns = np.flatnonzero(possible.any(axis=1)), np.flatnonzero(possible.any(axis=0))
            matching = left[i + rows] @ right[j + columns].T > threshold
            first, second = np.nonzero(matching & possible[np.ix_(rows, columns)])
            if len(first):
                yield i + rows[first], j + columns[second]


def _sketch(vectors: np.ndarray, axes: np.ndarray | None) -> np.ndarray:
    """Short vectors whose dot product is never below the full one (Cauchy-Schwarz), so screening misses no pair."""
    if axes is None:
        return vectors
    kept = vectors @ axes
    return np.column_stack([kept, np.sqrt((1 - (kept**2).sum(axis=1)).clip(min=0))])
