"""Caching images that are computed from a set's decoded ones, such as the lungs alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from chestlab.datamodules.cache.decoding import Rows, joined_packs, writing_in_turn
from chestlab.datamodules.cache.packs import Entry, Stored
from chestlab.datamodules.cache.set_cache import SetCache, settings_key
from chestlab.datamodules.image_set import ImageSet
from chestlab.storage import fingerprint
from chestlab.terminal import progress

_AT_ONCE = 256

# Takes images (n, size, size). Returns the new images, a sketch of each at a thumbnail's size, and a flag for each.
Derive = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


class Derived(NamedTuple):
    """A set with derived pixels, and the sketch and the flag that were computed with each image."""

    images: ImageSet  # only the pixels are new; the rows and thumbnails are the original set's
    sketches: "ByCacheRow"
    flags: "ByCacheRow"


@dataclass(frozen=True)
class ByCacheRow:
    """Values that are looked up by a set's own `cache_row`, though they are stored in another order."""

    values: Rows
    places: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stored values."""
        return self.values.shape

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.values[self.places[rows]]

    def of(self, images: ImageSet) -> np.ndarray:
        """Return the value for each row of `images`."""
        return np.asarray(self[images.rows["cache_row"].to_numpy()])


def derive_once(images: ImageSet, name: str, size: int, derive: Derive, description: str) -> Derived:
    """Compute new images from a set's own, or open them from the cache.

    Args:
        images: The set. If it holds scans, every slice is derived.
        name: The cache key. It must change whenever the output of `derive` would.
        size: The width and height of the new images.
        derive: Computes them, a few hundred at a time.
        description: The title of the progress bar.

    Raises:
        ChestlabError: If the cache cannot be written.
    """
    singles, altered = images.single_images()[0], f"{images.altered} {name}"
    preprocessing, ids = images.preprocessing.model_copy(update={"image_size": size}), singles.rows["id"].tolist()
    key = fingerprint([altered, settings_key(images.preprocessing), images.preprocessing.model_dump()])

    def computed(rows: list[int]) -> Iterator[Stored]:
        starts = range(0, len(rows), _AT_ONCE)
        for some in (rows[start : start + _AT_ONCE] for start in progress(starts, description, len(starts))):
            for row, pixels, sketch, flag in zip(some, *derive(singles.pixels(some)), strict=True):
                yield Entry(ids[row], "", None, (), [[bool(flag)]]), pixels, sketch

    with writing_in_turn(images.cache, [key, ids]):
        cached = SetCache(images.cache, preprocessing, set(ids), key)
        cached.store(computed([row for row, one in enumerate(ids) if not cached.find(one, preprocessing)]))
        found = [place for one in ids if (place := cached.find(one, preprocessing))]
    pixels, sketches, starts = joined_packs(found, size)
    places, flags = np.full(images.cached_pixels.shape[0], pixels.shape[0]), np.zeros(pixels.shape[0], bool)
    rows = [starts[place.pack] + place.row for place in found]
    places[singles.rows["cache_row"]], flags[rows] = rows, [place.entry.images[0][0] for place in found]
    changes: dict[str, Any] = {"cached_pixels": ByCacheRow(pixels, places), "preprocessing": preprocessing}
    slices = images.slices and replace(images.slices, altered=altered, **changes)
    derived = replace(images, slices=slices, altered=altered, **changes)
    return Derived(derived, ByCacheRow(sketches, places), ByCacheRow(flags, places))
