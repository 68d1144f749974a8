"""Telling a duplicate from a second image of the same chest, by detail that thumbnails do not hold."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, map_coordinates

from chestlab.datamodules.duplicates import thumbnails
from chestlab.datamodules.readers.margins import WHOLE, Box

DETAIL_SIZE = 96
_PIXEL = 2 / (DETAIL_SIZE - 1)
_AXIS = np.linspace(-1, 1, DETAIL_SIZE)
_PLACES = np.array([np.tile(_AXIS, DETAIL_SIZE), np.repeat(_AXIS, DETAIL_SIZE), np.ones(DETAIL_SIZE**2)])
_STEPS = 5
_RIM = 0.85  # beyond it lie text, bars and the edges of a trimmed duplicate
_FAINTEST = 0.5  # grey levels; rounding makes fainter detail


def detail_agreement(first: np.ndarray, second: np.ndarray, warp: np.ndarray, boxes: tuple[Box, Box]) -> float:
    """Align two images, and correlate their fine detail.

    Between two exposures of one chest the ribs, vessels and diaphragm move apart, so no affine map matches them all.

    Args:
        first: A uint8 image of any size.
        second: Another.
        warp: Leads roughly from places in the first's thumbnail to those in the second's.
        boxes: The part of its thumbnail that each image shows.

    Returns:
        A correlation below 1.
    """
    fixed, moving = _resized(first), _resized(second)
    warp = np.linalg.inv(_to_thumbnail(boxes[1])) @ warp @ _to_thumbnail(boxes[0])
    inside = (abs(_PLACES[:2]) < _RIM).all(axis=0) & (abs(warp[:2] @ _PLACES) < _RIM).all(axis=0)
    for scale in (2.0, 1.0):
        warp = _aligned(_detail(fixed, scale), _detail(moving, scale), warp, inside)
    one, other = (_detail(image, 0.6).ravel()[inside] for image in (fixed, _warped(moving, warp, order=3)))
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) + 1))


def _to_thumbnail(box: Box) -> np.ndarray:
    """The warp from places in `box` to places in the whole image's thumbnail."""

    def to_shares(part: Box, side: int) -> np.ndarray:
        half = (1 - 1 / side) / 2  # places end at the centres of the outer pixels
        across = [half * (part.right - part.left), 0, (part.left + part.right) / 2]
        down = [0, half * (part.bottom - part.top), (part.top + part.bottom) / 2]
        return np.array([across, down, [0, 0, 1]])

    return np.linalg.inv(to_shares(WHOLE, thumbnails.SIDE)) @ to_shares(box, DETAIL_SIZE)


def _resized(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).convert("F").resize((DETAIL_SIZE, DETAIL_SIZE), Image.Resampling.BICUBIC))


def _detail(image: np.ndarray, scale: float) -> np.ndarray:
    """Structures about `scale` pixels wide, equally strong everywhere, so that the grey scale does not matter."""
    band = gaussian_filter(image, scale) - gaussian_filter(image, 1.6 * scale)
    return band / np.sqrt(gaussian_filter(band**2, 3 * scale) + _FAINTEST**2)


def _warped(image: np.ndarray, warp: np.ndarray, order: int = 1) -> np.ndarray:
    rows_and_columns = (warp[1::-1] @ _PLACES + 1) / _PIXEL
    return map_coordinates(image, rows_and_columns, order=order, mode="nearest").reshape(DETAIL_SIZE, DETAIL_SIZE)


def _aligned(fixed: np.ndarray, moving: np.ndarray, warp: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Gauss-Newton steps of an affine fit."""
    slopes = np.reshape(np.gradient(fixed, _PIXEL, axis=(1, 0)), (2, 1, -1))
    solver = np.linalg.pinv((slopes * _PLACES).reshape(6, -1)[:, inside].T)
    for _ in range(_STEPS):
        step = solver @ (fixed - _warped(moving, warp)).ravel()[inside]
        warp = warp + warp[:, :2] @ step.reshape(2, 3)
    return warp
