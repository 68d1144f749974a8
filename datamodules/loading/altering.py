"""A set whose pictures are changed as they are read: blanked in the middle, or varied as another machine would."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.augment import Augmentation

_Change = Callable[[np.ndarray], np.ndarray]  # of uint8 (n, size, size)


def with_centre_blanked(images: ImageSet, share: float) -> ImageSet:
    """To see what a model takes from outside the lungs."""
    blank = partial(blank_centre, share=share)
    return _altered(images, f"blanked {share}", cached_pixels=blank, cached_thumbnails=blank)


def varied(images: ImageSet, augmentation: Augmentation, seed: int) -> ImageSet:
    """Each picture's draw depends on `seed` and on that picture alone, so folds and ranks agree on it."""

    def vary(picture: np.ndarray) -> np.ndarray:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(zlib.crc32(picture.tobytes(), seed))
            return (augmentation(torch.tensor(picture)[None, None] / 255)[0, 0] * 255).round().byte().numpy()

    return _altered(images, f"{augmentation} {seed}", cached_pixels=lambda some: np.stack(list(map(vary, some))))


def blank_centre(pictures: np.ndarray, share: float) -> np.ndarray:
    """Paint the central `share` of each side of uint8 (n, size, size) in the mean grey of the rest."""
    size = pictures.shape[-1]
    edge = max(1, round(size * (1 - share) / 2))
    outside = np.ones((size, size), bool)
    outside[edge:-edge, edge:-edge] = False
    return np.where(outside, pictures, pictures[:, outside].mean(axis=1).round().astype(np.uint8)[:, None, None])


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
