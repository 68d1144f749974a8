"""Finding duplicates of an image, even after its grey scale, size, frame or angle was changed."""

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

__all__ = ["duplicate_sets", "duplicates_within", "find_matches", "is_blank", "join", "signatures"]

SAME_WHEN_ALIGNED = 0.65
SAME_IN_PLACE = 0.93
# Two films of one patient in ChestX-ray14 reached 0.78 on thumbnails, and 0.86 in detail.
DUPLICATE_WHEN_ALIGNED = 0.8
DUPLICATE_IN_DETAIL = 0.87

_LATEST: dict[bytes, np.ndarray] = {}  # recent results, because every fold of a run or study asks about the same images


def duplicate_sets(thumbnails: np.ndarray) -> np.ndarray:
    """Return a number for each of `thumbnails`, equal for images so alike that they belong in one split.

    These are duplicates, but also neighbouring slices and some pairs of films of one patient, which `duplicates_within`
    tells apart. A blank image has a number of its own.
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
        sets = _sets_of_duplicates(thumbnails[shown[firsts]], _confirmed)[kinds]
    leaders = np.unique(sets, return_index=True)[1]
    return join(np.arange(len(thumbnails)), shown, shown[leaders[sets]])


def duplicates_within(
    sets: np.ndarray, thumbnails: np.ndarray, pixels: Callable[[int], np.ndarray], boxes: Sequence[Box]
) -> np.ndarray:
    """Divide sets of look-alikes into the sets that really are duplicates of one image.

    Args:
        sets: A number per image, from `duplicate_sets`.
        thumbnails: uint8 (n, 32, 32).
        pixels: Gives the square uint8 image at a position. Below 96 pixels, the thumbnails alone decide.
        boxes: The part of each thumbnail that those pixels show.

    Returns:
        A number per image, equal for duplicates.
    """
    duplicates = np.arange(len(sets))
    with threadpool_limits(1, "blas"):
        for members in pd.Series(sets).groupby(sets).indices.values():
            if len(members) > 1:
                found = _duplicates_in_set(members, thumbnails, pixels, boxes)
                duplicates[members] = members[np.unique(found, return_index=True)[1][found]]
    return duplicates


def _duplicates_in_set(
    members: np.ndarray, thumbnails: np.ndarray, pixels: Callable[[int], np.ndarray], boxes: Sequence[Box]
) -> np.ndarray:
    firsts, kinds = _distinct(thumbnails[members])
    rows = members[firsts]

    def confirmed(pairs: np.ndarray, *_: np.ndarray) -> np.ndarray:
        first, second = rows[pairs["first"]], rows[pairs["second"]]
        aligned = agreement(thumbnails[first], thumbnails[second], pairs["warp"]) if len(pairs) else np.empty(0)
        same = aligned > DUPLICATE_WHEN_ALIGNED
        for pair in np.flatnonzero(~same):
            one, other = pixels(first[pair]), pixels(second[pair])
            if len(one) >= DETAIL_SIZE:
                shown = boxes[first[pair]], boxes[second[pair]]
                same[pair] = detail_agreement(one, other, pairs["warp"][pair], shown) > DUPLICATE_IN_DETAIL
        return pairs[same]

    return _sets_of_duplicates(thumbnails[rows], confirmed)[kinds]


def find_matches(thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return for each of `thumbnails` the position of a duplicate among `others`, or -1. Blanks match nothing."""
    asked, offered = np.flatnonzero(~is_blank(thumbnails)), np.flatnonzero(~is_blank(others))
    images = np.concatenate([others[offered], thumbnails[asked]])
    firsts, kinds = _distinct(images)
    sources = firsts.copy()  # each distinct image's match; those of `others` come first and match themselves
    new, known = firsts >= len(offered), firsts < len(offered)
    with threadpool_limits(1, "blas"):
        matched = _duplicates_among(images[firsts[new]], images[firsts[known]])
    sources[new] = np.append(firsts[known], -1)[matched]
    matches = np.full(len(thumbnails), -1)
    matches[asked] = np.append(offered, -1)[sources[kinds[len(offered) :]]]
    return matches


def join(sets: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the set numbers `sets` after merging the sets of the items `first[i]` and `second[i]`, for every i.

    Set numbers must lie below `len(sets)`.
    """
    links = coo_array((np.ones(len(first), bool), (sets[first], sets[second])), shape=(len(sets), len(sets)))
    return connected_components(links, directed=False)[1][sets]


def signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors (n, 1024) whose dot product is the correlation of two `thumbnails`' fine detail.

    All chests look alike in outline, so the outline is subtracted. A blank image gives zeros.
    """
    result = np.empty((len(thumbnails), SIDE * SIDE), np.float32)
    for part in portions(len(thumbnails)):
        result[part] = _fine_detail(thumbnails[part])
    result[is_blank(thumbnails)] = 0
    return result


def _fine_detail(images: np.ndarray) -> np.ndarray:
    detail = (images - gaussian_filter(images, (0, 1.5, 1.5), output=np.float32)).reshape(len(images), -1)
    detail -= detail.mean(axis=1, keepdims=True) - 1e-3  # the offset keeps the length above zero
    return detail / np.linalg.norm(detail, axis=1, keepdims=True)


def _distinct(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first position of each distinct image, ordered by content, and each image's index among those."""
    contents = np.ascontiguousarray(thumbnails, np.uint8).reshape(-1, SIDE * SIDE).view(f"V{SIDE * SIDE}")
    return np.unique(contents.ravel(), return_index=True, return_inverse=True)[1:]


def _sets_of_duplicates(images: np.ndarray, confirmed: Callable[..., np.ndarray]) -> np.ndarray:
    """Search again for each image that found a duplicate, outside its set, since near ones hide distant ones."""
    sets = asking = np.arange(len(images))
    if len(images) < 2:
        return sets
    gallery = Gallery(images)
    while len(asking):
        pairs = gallery.candidates(images[asking], sets[asking], sets)
        pairs["first"] = asking[pairs["first"]]
        pairs = without_repeats(np.where(pairs["first"] < pairs["second"], pairs, swapped(pairs)))
        duplicates = confirmed(pairs, images, images)
        sets = join(sets, duplicates["first"], duplicates["second"])
        asking = np.union1d(duplicates["first"], duplicates["second"])
    return sets


def _duplicates_among(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Search in both directions, because only the less cropped of two duplicates has a crop that shows the other."""
    matches = np.full(len(images), -1)
    if not len(images) or not len(others):
        return matches
    gallery, asking = Gallery(images), np.arange(len(others))
    pairs = Gallery(others).candidates(images, np.zeros(len(images)), np.ones(len(others)))
    while len(asking) and (matches < 0).any():
        answers = swapped(gallery.candidates(others[asking], np.ones(len(asking)), matches >= 0))
        answers["second"] = asking[answers["second"]]
        duplicates = _confirmed(likeliest(np.concatenate([pairs, answers])), images, others)
        found, likeliest_duplicate = np.unique(duplicates["first"], return_index=True)
        matches[found] = duplicates["second"][likeliest_duplicate]
        pairs, asking = pairs[:0], np.unique(duplicates["second"])  # these may have further duplicates
    return matches


def _confirmed(pairs: np.ndarray, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    same = np.empty(len(pairs), bool)
    for part in portions(len(pairs), 48):
        first, second = firsts[pairs["first"][part]], seconds[pairs["second"][part]]
        aligned = agreement(first, second, pairs["warp"][part])
        same[part] = (aligned > SAME_WHEN_ALIGNED) | _same_in_place(first, second)
    return pairs[same]


def _same_in_place(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare without aligning, for blurred or noisy duplicates. Shared bars or black corners must not suffice."""
    same = np.vecdot(_fine_detail(first), _fine_detail(second)) > SAME_IN_PLACE
    if same.any():
        middles = (fill_bars(one[same], content_frames(one[same]))[:, 5:-5, 5:-5] for one in (first, second))
        same[same] = np.vecdot(*map(_fine_detail, middles)) > SAME_IN_PLACE
    return same
