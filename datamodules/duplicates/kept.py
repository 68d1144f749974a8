"""The searches for duplicates, with their results kept in the cache for other ranks, workers and later commands.

A result is kept under a hash of the very thumbnails that were searched, so it cannot be out of date.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from chestlab.datamodules.cache.decoding import writing_in_turn
from chestlab.datamodules.cache.memos import read_memo, write_memo
from chestlab.datamodules.duplicates.search import duplicate_sets, find_matches
from chestlab.datamodules.duplicates.verdicts import Verdicts
from chestlab.datamodules.image_set import ImageSet

_VERSION = 1  # raise it when the search may give another result


def kept_duplicate_sets(images: ImageSet) -> np.ndarray:
    """Return `duplicate_sets` of the thumbnails of `images`.

    If the set has changed since its last search, each image looks for its candidates again, and only new pairs are
    aligned. So the result is that of a first search, and a split never depends on what a cache happens to hold.

    Raises:
        ChestlabError: If the cache cannot be written.
    """
    thumbnails, of_this_set = images.thumbnails, ["verdicts", _VERSION, str(images.table.root.absolute())]

    def search() -> np.ndarray:
        verdicts = Verdicts(read_memo(images.cache, of_this_set))
        sets = duplicate_sets(thumbnails, verdicts)
        write_memo(images.cache, of_this_set, verdicts.used)
        return sets

    return _once(images.cache, [thumbnails], search)


def kept_matches(thumbnails: np.ndarray, others: np.ndarray, cache: Path) -> np.ndarray:
    """Return `find_matches` of `thumbnails` among `others`, and keep it in `cache`.

    Raises:
        ChestlabError: If the cache cannot be written.
    """
    return _once(cache, [thumbnails, others], lambda: find_matches(thumbnails, others))


def _once(cache: Path, searched: list[np.ndarray], search: Callable[[], np.ndarray]) -> np.ndarray:
    name = ["duplicates", _VERSION, *(hashlib.sha256(np.ascontiguousarray(one).data).hexdigest() for one in searched)]
    with writing_in_turn(cache, name):  # ranks that start together wait for the first one's result
        if (found := read_memo(cache, name)) is None:
            write_memo(cache, name, found := search())
    return found
