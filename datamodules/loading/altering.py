"""Changing a set's images as they are read: blanking their middle, or varying them as another machine would."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.augment import Augmentation

_Change = Callable[[np.ndarray], np.ndarray]  # takes and returns uint8 (n, size, size)


def with_centre_blanked(images: ImageSet, share: float) -> ImageSet:
    """Return `images` with the central `share` of their width and height blanked.

    Scoring such images shows how much a model learns from outside the lungs.
    """
    blank = partial(blank_centre, share=share)
    return _altered(images, f"blanked {share}", cached_pixels=blank, cached_thumbnails=blank)


def varied(images: ImageSet, augmentation: Augmentation, seed: int) -> ImageSet:
    """Return `images` with `augmentation` applied as they are read.

    The random draw depends only on `seed` and the image's pixels, so all folds and ranks see the same augmented copy.
    """

    def vary(image: np.ndarray) -> np.ndarray:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(zlib.crc32(image.tobytes(), seed))
            return (augmentation(torch.tensor(image)[None, None] / 255)[0, 0] * 255).round().byte().numpy()

    return _altered(images, f"{augmentation} {seed}", cached_pixels=lambda some: np.stack(list(map(vary, some))))


def blank_centre(images: np.ndarray, share: float) -> np.ndarray:
    """Paint the central `share` of the width and height of `images`, uint8 (n, size, size), in the rest's mean grey."""
    size = images.shape[-1]
    edge = max(1, round(size * (1 - share) / 2))
    outside = np.ones((size, size), bool)
    outside[edge:-edge, edge:-edge] = False
    return np.where(outside, images, images[:, outside].mean(axis=1).round().astype(np.uint8)[:, None, None])


def _altered(images: ImageSet, how: str, **changes: _Change) -> ImageSet:
    rows: dict[str, Any] = {name: _Changed(getattr(images, name), change) for name, change in changes.items()}
    slices = images.slices and _altered(images.slices, how, **changes)
    return replace(images, **rows, slices=slices, altered=f"{images.altered} {how}")


@dataclass(frozen=True)
class _Changed:
    rows: Any
    change: _Change

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return self.change(np.asarray(self.rows[positions]))
