"""Proposing for each thumbnail a few others that could be its duplicates, with a rough alignment."""

from functools import cache
from itertools import product

import numpy as np

from chestlab.datamodules.duplicates.neighbours import NeighbourIndex, unit_length
from chestlab.datamodules.duplicates.thumbnails import (
    PLACES,
    content_frames,
    in_portions,
    local_contrast,
    portions,
    warp,
)

# `warp` leads from places in the first image to those in the second.
PAIR = np.dtype([("first", np.intp), ("second", np.intp), ("likeness", np.float32), ("warp", np.float32, (3, 3))])

_CANDIDATES = 3
_LEAST_LIKENESS = 0.55
_MIDDLE = 0.85  # only the middle is compared, because duplicates differ at the rim

# The 128 lowest frequencies, in half periods across and down. More are kept downwards, to capture the ribs.
_ACROSS, _DOWN = np.array(
    sorted(product(range(16), range(16)), key=lambda wave: 1.7 * wave[0] ** 2 + wave[1] ** 2)[1:129]
).T


def _crop(width: float, height: float, x: float = 0, y: float = 0, degrees: float = 0) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]) @ [[width, 0, x], [0, height, y], [0, 0, 1]]


# The crops of an image that a duplicate may show. Each also matches crops within about a pixel of it.
_UNMIRRORED = np.array(
    [
        *(_crop(1 - abs(x), 1 - abs(y), x, y) for x, y in product((0, -0.07, 0.07), repeat=2)),
        *(_crop(0.87, 0.87, x, y) for x, y in [(0, 0), *product((-0.04, 0.04), repeat=2)]),
        _crop(0.81, 0.81),
        _crop(1, 1, x=0.15),  # two duplicates that were trimmed at opposite edges
        _crop(1, 1, y=0.15),
        *(_crop(size, size, degrees=degrees) for size, degrees in product((1, 0.87), (-12, -6, 6, 12))),
        *(
            _crop(0.9, 0.9, x, y, degrees)
            for x, y in [(0, -0.06), (0, 0.06), (-0.06, 0), (0.06, 0)]
            for degrees in (-6, 6)
        ),
    ],
    np.float32,
)
_CROPS = np.concatenate([_UNMIRRORED, _UNMIRRORED * np.array([-1, 1, 1], np.float32)])

_PLAIN_AND_MIRRORED = np.array([[np.ones(len(_ACROSS))], [(-1) ** _ACROSS]], np.float32)  # the signs of the waves


class Gallery:
    """A search index of `thumbnails` (n, 32, 32), in which others look for their duplicates. It must not be empty."""

    def __init__(self, thumbnails: np.ndarray) -> None:
        self._owners, self._frames = _framings(thumbnails)

        def describe(part: slice) -> np.ndarray:
            return _describe(thumbnails, self._owners[part], self._frames[part], crops=1)[:, 0]

        self._index = NeighbourIndex(in_portions(describe, len(self._owners)))

    def candidates(self, thumbnails: np.ndarray, own_sets: np.ndarray, gallery_sets: np.ndarray) -> np.ndarray:
        """Propose a few possible duplicates in the gallery for each thumbnail.

        Args:
            thumbnails: The queries (n, 32, 32).
            own_sets: A number for each query.
            gallery_sets: A number for each image of the gallery. A query skips the images that share its number.

        Returns:
            `PAIR` records, in which `first` is a query's position and `second` a position in the gallery.
        """
        sets = gallery_sets[self._owners].astype(np.int32)

        def propose(part: slice) -> np.ndarray:
            owners, frames = _framings(thumbnails[part])
            crops = _describe(thumbnails[part], owners, frames, len(_UNMIRRORED))
            queries = (crops[:, None] * _PLAIN_AND_MIRRORED).reshape(-1, len(_ACROSS))
            owners += part.start
            hits, likeness = self._index.nearest(queries, own_sets[owners].astype(np.int32).repeat(len(_CROPS)), sets)
            close = np.flatnonzero(likeness > _LEAST_LIKENESS)
            framing, crop = np.divmod(close, len(_CROPS))
            pairs = np.empty(len(close), PAIR)
            pairs["first"], pairs["second"] = owners[framing], self._owners[hits[close]]
            pairs["likeness"] = likeness[close]
            kept = likeliest(pairs)
            pairs, hits, crop, framing = pairs[kept], hits[close[kept]], crop[kept], framing[kept]
            pairs["warp"] = self._frames[hits] @ np.linalg.inv(_CROPS)[crop] @ np.linalg.inv(frames)[framing]
            return pairs

        # A large index has many cells, and each needs enough queries to be worth a visit.
        return in_portions(propose, len(thumbnails), min(max(len(sets) // 64, 256), 1024))


def likeliest(pairs: np.ndarray) -> np.ndarray:
    """Return the positions of the few most alike of `pairs` for each `first`, best first and without repeats."""
    kept = without_repeats(pairs)
    kept = kept[np.lexsort((-pairs["likeness"][kept], pairs["first"][kept]))]
    first = pairs["first"][kept]
    return kept[np.arange(len(kept)) - np.searchsorted(first, first) < _CANDIDATES]


def without_repeats(pairs: np.ndarray) -> np.ndarray:
    """Return the position of the most alike of `pairs` for each distinct `first` and `second`."""
    order = np.argsort(-pairs["likeness"], kind="stable")
    return order[np.unique((pairs["first"] << 32 | pairs["second"])[order], return_index=True)[1]]


def swapped(pairs: np.ndarray) -> np.ndarray:
    """Return `pairs` with `first` and `second` exchanged, and their warps inverted."""
    result = pairs.copy()
    result["first"], result["second"], result["warp"] = pairs["second"], pairs["first"], np.linalg.inv(pairs["warp"])
    return result


def _framings(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image whole, and again without its bars: those may be padding, or the air around a CT slice."""
    inner = np.concatenate([content_frames(thumbnails[part]) for part in portions(len(thumbnails))])
    whole = np.broadcast_to(np.eye(3, dtype=np.float32), inner.shape)
    has_bars = np.flatnonzero((inner != whole).any(axis=(1, 2)))
    return np.concatenate([np.arange(len(inner)), has_bars]), np.concatenate([whole, inner[has_bars]])


def _describe(thumbnails: np.ndarray, owners: np.ndarray, frames: np.ndarray, crops: int) -> np.ndarray:
    """Unit vectors (framings, crops, waves), for the first `crops` crops of each framing."""
    vectors = np.empty((len(owners), crops, len(_ACROSS)), np.float32)
    for part in portions(len(owners)):
        shapes = local_contrast(warp(thumbnails[owners[part]], frames[part]))
        strengths = shapes.reshape(len(shapes), -1) @ _waves()[: crops * len(_ACROSS)].T
        vectors[part] = unit_length(strengths.reshape(len(shapes), crops, -1))
    return vectors


@cache
def _waves() -> np.ndarray:
    """Return the cosine basis of each crop's middle, as (crops * waves, pixels), so that no image needs warping."""
    places = np.linalg.inv(_UNMIRRORED)[:, :2] @ PLACES / _MIDDLE
    window = np.cos(np.pi / 2 * ((np.linalg.norm(places, 3, axis=1) - 0.5) / 0.6).clip(0, 1))
    cosines = np.cos(np.pi / 2 * (places[:, :, None] + 1) * np.arange(16, dtype=np.float32)[:, None])
    waves = (cosines[:, 0] * window[:, None]).take(_ACROSS, axis=1)
    waves *= cosines[:, 1].take(_DOWN, axis=1)
    # Give less weight to what all chests share: low frequencies, and the upright stripes of spine and lungs.
    waves *= (np.hypot(_ACROSS, _DOWN) ** 0.6 * np.where(_DOWN < 2, 0.5, 1)).astype(np.float32)[:, None]
    return waves.reshape(-1, PLACES.shape[1])
