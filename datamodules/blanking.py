"""Hiding the middle of pictures, to see what a model takes from outside the lungs."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chestlab.datamodules.image_set import ImageSet


def with_centre_blanked(images: ImageSet, share: float) -> ImageSet:
    pixels, thumbnails = (_Blanked(rows, share) for rows in (images.cached_pixels, images.cached_thumbnails))
    slices = None if images.slices is None else with_centre_blanked(images.slices, share)
    altered = f"{images.altered} blanked {share}"
    return replace(images, cached_pixels=pixels, cached_thumbnails=thumbnails, slices=slices, altered=altered)  # type: ignore[arg-type]


def blank_centre(pictures: np.ndarray, share: float) -> np.ndarray:
    """Paint the central `share` of each side of uint8 (n, size, size) in the mean grey of the rest."""
    size = pictures.shape[-1]
    edge = max(1, round(size * (1 - share) / 2))
    outside = np.ones((size, size), bool)
    outside[edge:-edge, edge:-edge] = False
    return np.where(outside, pictures, pictures[:, outside].mean(axis=1).round().astype(np.uint8)[:, None, None])


@dataclass(frozen=True)
class _Blanked:
    rows: Any
    share: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        return blank_centre(np.asarray(self.rows[positions]), self.share)
