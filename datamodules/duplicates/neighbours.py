"""Approximate nearest-neighbour search among unit vectors, in which each query can exclude a set of them."""

import numpy as np

from chestlab.datamodules.duplicates.thumbnails import portions

_EXACT_UP_TO = 4000
_CELLS_SEARCHED = 6
_SCORES_AT_ONCE = 120_000  # so that they stay in the cache of one core


class NeighbourIndex:
    """An index of unit `vectors` (n, d) for nearest-neighbour search.

    A large index is divided into about √n cells by k-means, and a query searches only the nearest cells. Existing
    libraries were not used because they cannot exclude a different set for each query.
    """

    def __init__(self, vectors: np.ndarray) -> None:
        count = 1 if len(vectors) <= _EXACT_UP_TO else round((_CELLS_SEARCHED * len(vectors)) ** 0.5)
        self._vectors, self._centres = vectors, _k_means(vectors, count)
        self._members = _positions_by_cell(_nearest_cells(vectors, self._centres, 1), count)

    def nearest(self, queries: np.ndarray, query_sets: np.ndarray, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find each query's nearest vector outside its own set.

        Args:
            queries: Unit vectors (m, d).
            query_sets: The set number of each query.
            sets: The set number of each indexed vector.

        Returns:
            The position of each nearest vector, and its dot product with the query. Both are -1 if there is none.
        """
        positions, best = np.full(len(queries), -1), np.full(len(queries), -1, np.float32)
        cells = _nearest_cells(queries, self._centres, min(_CELLS_SEARCHED, len(self._centres)))
        for members, visitors in zip(self._members, _positions_by_cell(cells, len(self._centres)), strict=True):
            if not len(members):
                continue
            vectors, member_sets = self._vectors[members].T, sets[members]
            for part in portions(len(visitors), _SCORES_AT_ONCE // len(members) + 1):
                asking = visitors[part]
                scores = queries.take(asking, axis=0) @ vectors
                winners = scores.argmax(axis=1)
                # Few winners are in the query's own set, so only their rows are masked and searched again.
                own = np.flatnonzero(member_sets[winners] == query_sets[asking])
                scores[own] = masked = np.where(query_sets[asking[own], None] == member_sets, -1, scores[own])
                winners[own] = masked.argmax(axis=1)
                score = scores[np.arange(len(asking)), winners]
                better = score > best[asking]
                positions[asking[better]], best[asking[better]] = members[winners[better]], score[better]
        return positions, best


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Return `vectors` scaled to length 1 along their last axis. A zero vector stays zero."""
    return vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + 1e-9)


def _k_means(vectors: np.ndarray, count: int) -> np.ndarray:
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: 50 * count]]
    centres = sample[:count]
    for _ in range(6):
        cells = _positions_by_cell(_nearest_cells(sample, centres, 1), count)
        centres = unit_length(np.stack([sample[members].sum(axis=0) for members in cells]))
    return centres


def _nearest_cells(vectors: np.ndarray, centres: np.ndarray, count: int) -> np.ndarray:
    cells = np.empty((len(vectors), count), np.int16)  # which NumPy sorts by radix
    for part in portions(len(vectors), _SCORES_AT_ONCE // len(centres)):
        scores = vectors[part] @ centres.T
        for rank in range(count):  # several times faster than argpartition
            cells[part, rank] = scores.argmax(axis=1)
            scores[np.arange(len(scores)), cells[part, rank]] = -np.inf
    return cells


def _positions_by_cell(cells: np.ndarray, count: int) -> list[np.ndarray]:
    rows = np.argsort(cells, axis=None, kind="stable") // cells.shape[1]
    return np.split(rows, np.bincount(cells.ravel(), minlength=count).cumsum()[:-1])
