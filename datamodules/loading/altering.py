"""Changing a set's images as they are read: blanking their middle, or varying them as another machine would."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.augment import Augmentation, SeededDraws

_Change = Callable[[np.ndarray], np.ndarray]  # takes and returns uint8 (n, size, size)


def with_centre_blanked(images: ImageSet, share: float) -> ImageSet:
    """Return `images` with the central `share` of their width and height blanked.

    Scoring such images shows how much a model learns from outside the lungs.
    """
    blank = partial(blank_centre, share=share)
    return _altered(images, f"blanked {share}", cached_pixels=blank, cached_thumbnails=blank)


@dataclass(frozen=True)
class Variation:
    """Makes an augmented copy of each image, for a whole batch at once and on any device.

    The random draw depends only on `seed` and the image's pixels, so all folds and ranks see the same augmented copy.
    """

    augmentation: Augmentation
    seed: int

    def __call__(self, pixels: np.ndarray, device: torch.device) -> torch.Tensor:
        """Return the copies of uint8 `pixels` (B, H, W) on `device`, as (B, 1, H, W) in [0, 1] with 256 greys."""
        draws = SeededDraws(zlib.crc32(image.tobytes(), self.seed) for image in pixels)
        images = torch.tensor(pixels, device=device)[:, None] / 255
        return (self.augmentation(images, draws) * 255).round().div_(255).contiguous()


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
