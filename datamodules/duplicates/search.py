"""Finding duplicates of an image, even after its grey scale, size, frame or angle was changed."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from chestlab.datamodules.duplicates.alignment import Aligner
from chestlab.datamodules.duplicates.candidates import Gallery, likeliest, swapped, without_repeats
from chestlab.datamodules.duplicates.detail import DETAIL_SIZE, detail_agreement
from chestlab.datamodules.duplicates.thumbnails import SIDE, blur, in_portions, is_blank, portions
from chestlab.datamodules.duplicates.verdicts import Verdicts, hashes
from chestlab.datamodules.readers.margins import Box

__all__ = ["duplicate_sets", "duplicates_within", "find_matches", "is_blank", "join", "signatures"]

SAME_WHEN_ALIGNED = 0.65
SAME_IN_PLACE = 0.93
# Two films of one patient in ChestX-ray14 reached 0.78 on thumbnails, and 0.86 in detail.
DUPLICATE_WHEN_ALIGNED = 0.8
DUPLICATE_IN_DETAIL = 0.87

_Confirm = Callable[[np.ndarray], np.ndarray]  # takes `PAIR` records, and returns those that are duplicates


def duplicate_sets(thumbnails: np.ndarray, verdicts: Verdicts | None = None) -> np.ndarray:
    """Return a number for each of `thumbnails`, equal for images so alike that they belong in one split.

    These are duplicates, but also neighbouring slices and some pairs of films of one patient, which `duplicates_within`
    tells apart. A blank image has a number of its own. `verdicts` spares the work on the pairs that it knows, and
    learns the others.
    """
    with threadpool_limits(1, "blas"):  # so that rounding is the same in every process
        shown = np.flatnonzero(~is_blank(thumbnails))
        if not len(shown):
            return np.arange(len(thumbnails))
        firsts, kinds = _distinct(thumbnails[shown])
        images = thumbnails[shown[firsts]]
        sets = _sets_of_duplicates(images, _confirming(images, verdicts or Verdicts()))[kinds]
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

    aligner = Aligner(thumbnails[rows])

    def confirmed(pairs: np.ndarray) -> np.ndarray:
        first, second = rows[pairs["first"]], rows[pairs["second"]]
        aligned = aligner.agreement(pairs["first"], pairs["second"], pairs["warp"]) if len(pairs) else np.empty(0)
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
    detail = (images - blur(images, 1.5, "reflect")).reshape(len(images), -1)
    detail -= detail.mean(axis=1, keepdims=True) - 1e-3  # the offset keeps the length above zero
    return detail / np.linalg.norm(detail, axis=1, keepdims=True)


def _distinct(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first position of each distinct image, ordered by content, and each image's index among those."""
    contents = np.ascontiguousarray(thumbnails, np.uint8).reshape(-1, SIDE * SIDE).view(f"V{SIDE * SIDE}")
    return np.unique(contents.ravel(), return_index=True, return_inverse=True)[1:]


def _sets_of_duplicates(images: np.ndarray, confirmed: _Confirm) -> np.ndarray:
    """Search again for each image that found a duplicate, outside its set, since near ones hide distant ones."""
    sets = asking = np.arange(len(images))
    if len(images) < 2:
        return sets
    gallery = Gallery(images)
    while len(asking):
        pairs = gallery.candidates(images[asking], sets[asking], sets)
        pairs["first"] = asking[pairs["first"]]
        pairs = np.where(pairs["first"] < pairs["second"], pairs, swapped(pairs))
        duplicates = confirmed(pairs[without_repeats(pairs)])
        sets = join(sets, duplicates["first"], duplicates["second"])
        asking = np.union1d(duplicates["first"], duplicates["second"])
    return sets


def _duplicates_among(images: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Search in both directions, because only the less cropped of two duplicates has a crop that shows the other."""
    matches = np.full(len(images), -1)
    if not len(images) or not len(others):
        return matches
    gallery, asking = Gallery(images), np.arange(len(others))
    confirmed = _confirming(np.concatenate([others, images]), Verdicts())
    pairs = Gallery(others).candidates(images, np.zeros(len(images)), np.ones(len(others)))
    while len(asking) and (matches < 0).any():
        answers = swapped(gallery.candidates(others[asking], np.ones(len(asking)), matches >= 0))
        answers["second"] = asking[answers["second"]]
        pairs = np.concatenate([pairs, answers])
        pairs["first"] += len(others)
        duplicates = confirmed(pairs[likeliest(pairs)])
        found, likeliest_duplicate = np.unique(duplicates["first"] - len(others), return_index=True)
        matches[found] = duplicates["second"][likeliest_duplicate]
        pairs, asking = pairs[:0], np.unique(duplicates["second"])  # these may have further duplicates
    return matches


def _confirming(images: np.ndarray, verdicts: Verdicts) -> _Confirm:
    aligner, contents = Aligner(images), hashes(images)

    def judge(pairs: np.ndarray) -> np.ndarray:
        first, second = pairs["first"], pairs["second"]
        # Blurred or noisy duplicates agree better without aligning. Shared bars or black corners must not suffice.
        same = _same_in_place(images[first], images[second])
        if same.any():
            same[same] = _same_in_place(*(aligner.filled[one[same], 5:-5, 5:-5] for one in (first, second)))
        if not same.all():
            same[~same] = aligner.agreement(first[~same], second[~same], pairs["warp"][~same]) > SAME_WHEN_ALIGNED
        return same

    def confirmed(pairs: np.ndarray) -> np.ndarray:
        keys = hashes(contents[pairs["first"]], contents[pairs["second"]], pairs["warp"])
        return pairs[verdicts.on(keys, lambda new: in_portions(lambda part: judge(pairs[new[part]]), len(new), 96))]

    return confirmed


def _same_in_place(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.vecdot(_fine_detail(first), _fine_detail(second)) > SAME_IN_PLACE
