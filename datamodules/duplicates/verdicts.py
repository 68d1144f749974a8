"""Remembering which pairs of thumbnails proved to be duplicates, so that no pair is aligned twice."""

import hashlib
from collections.abc import Callable

import numpy as np

VERDICT = np.dtype([("key", np.uint64), ("same", bool)])


class Verdicts:
    """The verdicts on pairs, each under a hash of the two thumbnails and their rough alignment.

    A verdict depends on nothing else, so a search finds the same with `earlier` verdicts as without them.

    Args:
        earlier: The `used` records of an earlier search.

    Attributes:
        used: The `VERDICT` records that were asked for, whether they were known or new.
    """

    def __init__(self, earlier: np.ndarray | None = None) -> None:
        self.used = np.empty(0, VERDICT)
        self._known = self.used if earlier is None else earlier

    def on(self, keys: np.ndarray, judge: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the verdict for each of `keys`. `judge` is given the positions of the new ones, if there are any."""
        known, records = _by_key(self._known, self.used), np.zeros(len(keys), VERDICT)
        records["key"], is_known = keys, np.isin(keys, known["key"])
        records["same"][is_known] = known["same"][np.searchsorted(known["key"], keys[is_known])]
        if not is_known.all():
            records["same"][~is_known] = judge(np.flatnonzero(~is_known))
        self.used = _by_key(self.used, records)
        return records["same"]


def hashes(*columns: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row, whose bytes are those of its row in each of `columns`."""
    if not len(columns[0]):
        return np.empty(0, np.uint64)
    rows = np.hstack([np.ascontiguousarray(one).reshape(len(one), -1).view(np.uint8) for one in columns])
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), np.uint64)


def _by_key(*records: np.ndarray) -> np.ndarray:
    joined = np.concatenate(records)
    return joined[np.unique(joined["key"], return_index=True)[1]]
