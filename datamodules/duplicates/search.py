"""Finding the same picture again after its grey scale, size, frame or angle was changed."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from chestlab.datamodules.duplicates.alignment import agreement
from chestlab.datamodules.duplicates.candidates import Gallery, likeliest, swapped, without_repeats
from chestlab.datamodules.duplicates.detail import DETAIL_SIZE, detail_agreement
from chestlab.datamodules.duplicates.thumbnails import SIDE, content_frames, fill_bars, is_blank, portions
from chestlab.datamodules.readers.margins import Box

__all__ = ["copies_within", "duplicate_sets", "find_matches", "is_blank", "join", "signatures"]

SAME_WHEN_ALIGNED = 0.65
SAME_IN_PLACE = 0.93
# Two films of one patient in ChestX-ray14 reached 0.78 on thumbnails, and 0.86 in detail.
COPY_WHEN_ALIGNED = 0.8
COPY_IN_DETAIL = 0.87

_LATEST: dict[bytes, np.ndarray] = {}  # every fold of a run or study asks about the same pictures


def duplicate_sets(thumbnails: np.ndarray) -> np.ndarray:
    """A number per image, equal for those that look so alike that they belong in one split.

    These are copies, and also neighbouring slices and some pairs of films of one patient; `copies_within` tells them
    apart. A blank image has a number of its own.
    """
    digest = hashlib.blake2b(np.ascontiguousarray(thumbnails).data).digest()
    if digest not in _LATEST:
        if len(_LATEST) > 3:
            _LATEST.clear()
        _LATEST[digest] = _search(thumbnails)
    return _LATEST[digest].copy()


def _search(thumbnails: np.ndarray) -> np.ndarray:
    shown = np.flatnonzero(~is_blank(thumbnails))
    firsts, kinds = _distinct(thumbnails[shown])
    with threadpool_limits(1, "blas"):  # so that rounding is the same in every process
        sets = _sets_of_copies(thumbnails[shown[firsts]], _confirmed)[kinds]
    leaders = np.unique(sets, return_index=True)[1]
    return join(np.arange(len(thumbnails)), shown, shown[leaders[sets]])


def copies_within(
    sets: np.ndarray, thumbnails: np.ndarray, pixels: Callable[[int], np.ndarray], boxes: Sequence[Box]
) -> np.ndarray:
    """Divide sets of look-alikes into the sets that really are copies of one image.

    Args:
        sets: A number per image, from `duplicate_sets`.
        thumbnails: uint8 (n, 32, 32).
        pixels: Gives the square uint8 image at a position. Below 96 pixels, the thumbnails alone decide.
        boxes: The part of each thumbnail that those pixels show.

    Returns:
        A number per image, equal for copies.
    """
    copies = np.arange(len(sets))
    with threadpool_limits(1, "blas"):
        for members in pd.Series(sets).groupby(sets).indices.values():
            if len(members) > 1:
                found = _copies_in_set(members, thumbnails, pixels, boxes)
                copies[members] = members[np.unique(found, return_index=True)[1][found]]
    return copies


def _copies_in_set(
    members: np.ndarray, thumbnails: np.ndarray, pixels: Callable[[int], np.ndarray], boxes: Sequence[Box]
) -> np.ndarray:
    firsts, kinds = _distinct(thumbnails[members])
    rows = members[firsts]

    def confirmed(pairs: np.ndarray, *_: np.ndarray) -> np.ndarray:
        first, second = rows[pairs["first"]], rows[pairs["second"]]
        aligned = agreement(thumbnails[first], thumbnails[second], pairs["warp"]) if len(pairs) else np.empty(0)
        same = aligned > COPY_WHEN_ALIGNED
        for pair in np.flatnonzero(~same):
            one, other = pixels(first[pair]), pixels(second[pair])
            if len(one) >= DETAIL_SIZE:
                shown = boxes[first[pair]], boxes[second[pair]]
                same[pair] = detail_agreement(one, other, pairs["warp"][pair], shown) > COPY_IN_DETAIL
        return pairs[same]

    return _sets_of_copies(thumbnails[rows], confirmed)[kinds]


def find_matches(thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each thumbnail, the position of a duplicate among `others`, or -1. Blank pictures match nothing."""
    asked, offered = np.flatnonzero(~is_blank(thumbnails)), np.flatnonzero(~is_blank(others))
    pictures = np.concatenate([others[offered], thumbnails[asked]])
    firsts, kinds = _distinct(pictures)
    sources = firsts.copy()  # of each kind; right as it is for those among `others`, which come first
    new, known = firsts >= len(offered), firsts < len(offered)
    with threadpool_limits(1, "blas"):
        copied = _copies_among(pictures[firsts[new]], pictures[firsts[known]])
    sources[new] = np.append(firsts[known], -1)[copied]
    matches = np.full(len(thumbnails), -1)
    matches[asked] = np.append(offered, -1)[sources[kinds[len(offered) :]]]
    return matches


def join(sets: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Merge the sets of `first[i]` and `second[i]`, for every i. Set numbers lie below `len(sets)`."""
    links = coo_array((np.ones(len(first), bool), (sets[first], sets[second])), shape=(len(sets), len(sets)))
    return connected_components(links, directed=False)[1][sets]


def signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Unit vectors (n, 1024) whose dot product is the correlation of two thumbnails' fine detail; zeros if blank.

    All chests look alike in outline, so the outline is subtracted.
    """
    result = np.empty((len(thumbnails), SIDE * SIDE), np.float32)
    for part in portions(len(thumbnails)):
        result[part] = _fine_detail(thumbnails[part])
    result[is_blank(thumbnails)] = 0
    return result


def _fine_detail(pictures: np.ndarray) -> np.ndarray:
    detail = (pictures - gaussian_filter(pictures, (0, 1.5, 1.5), output=np.float32)).reshape(len(pictures), -1)
    detail -= detail.mean(axis=1, keepdims=True) - 1e-3  # the offset keeps the length above zero
    return detail / np.linalg.norm(detail, axis=1, keepdims=True)


def _distinct(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each kind of identical pictures first lies, and each picture's kind. Content alone orders the kinds."""
    contents = np.ascontiguousarray(thumbnails, np.uint8).reshape(-1, SIDE * SIDE).view(f"V{SIDE * SIDE}")
    return np.unique(contents.ravel(), return_index=True, return_inverse=True)[1:]


def _sets_of_copies(pictures: np.ndarray, confirmed: Callable[..., np.ndarray]) -> np.ndarray:
    """A picture that found a copy asks again, outside its set: close copies would otherwise hide distant ones."""
    sets = asking = np.arange(len(pictures))
    if len(pictures) < 2:
        return sets
    gallery = Gallery(pictures)
    while len(asking):
        pairs = gallery.candidates(pictures[asking], sets[asking], sets)
        pairs["first"] = asking[pairs["first"]]
        pairs = without_repeats(np.where(pairs["first"] < pairs["second"], pairs, swapped(pairs)))
        copies = confirmed(pairs, pictures, pictures)
        sets = join(sets, copies["first"], copies["second"])
        asking = np.union1d(copies["first"], copies["second"])
    return sets


def _copies_among(pictures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Both sides ask, as only the fuller of two copies has a view that shows the other."""
    matches = np.full(len(pictures), -1)
    if not len(pictures) or not len(others):
        return matches
    gallery, asking = Gallery(pictures), np.arange(len(others))
    pairs = Gallery(others).candidates(pictures, np.zeros(len(pictures)), np.ones(len(others)))
    while len(asking) and (matches < 0).any():
        answers = swapped(gallery.candidates(others[asking], np.ones(len(asking)), matches >= 0))
        answers["second"] = asking[answers["second"]]
        copies = _confirmed(likeliest(np.concatenate([pairs, answers])), pictures, others)
        found, likeliest_copy = np.unique(copies["first"], return_index=True)
        matches[found] = copies["second"][likeliest_copy]
        pairs, asking = pairs[:0], np.unique(copies["second"])  # these may have further copies
    return matches


def _confirmed(pairs: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    same = np.empty(len(pairs), bool)
    for part in portions(len(pairs), 48):
        first, second = firsts[pairs["first"][part]], seconds[pairs["second"][part]]
        aligned = agreement(first, second, pairs["warp"][part])
        same[part] = (aligned > SAME_WHEN_ALIGNED) | _same_in_place(first, second)
    return pairs[same]


def _same_in_place(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Finds copies whose finest detail is lost in blur or noise. Bars or black corners alone must not suffice."""
    same = np.vecdot(_fine_detail(first), _fine_detail(second)) > SAME_IN_PLACE
    if same.any():
        middles = (fill_bars(one[same], content_frames(one[same]))[:, 5:-5, 5:-5] for one in (first, second))
        same[same] = np.vecdot(*map(_fine_detail, middles)) > SAME_IN_PLACE
    return same
