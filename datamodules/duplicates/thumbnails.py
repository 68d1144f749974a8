"""Filters and geometry for stacks of 32x32 thumbnails.

Places run from -1 to 1 between the centres of the outer pixels. A warp is a 3x3 matrix that acts on (x, y, 1).
"""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter1d

SIDE = 32
PIXEL = 2 / (SIDE - 1)
_AXIS = np.linspace(-1, 1, SIDE)
PLACES = np.array([np.tile(_AXIS, SIDE), np.repeat(_AXIS, SIDE), np.ones(SIDE * SIDE)], np.float32)

_BAR_NOISE = 6  # grey levels
_NARROWEST_CONTENT = 12
_BLANK_NOISE = 4
_LARGEST_MARKER = 0.12  # as a share of the image's area


def portions(count: int, size: int = 128) -> list[slice]:
    """Return slices that cut `count` items into runs of `size`, so that each fits in the processor's cache."""
    return [slice(start, start + size) for start in range(0, count, size)]


def is_blank(thumbnails: np.ndarray) -> np.ndarray:
    """Return which `thumbnails` are one grey, apart from faint noise, a small marker, bars or a round field of view."""
    blank = np.zeros(len(thumbnails), bool)
    for part in portions(len(thumbnails)):
        images = thumbnails[part]
        blank[part] = _is_flat(images) | _is_flat(fill_bars(images, content_frames(images)))
    return blank


def _is_flat(images: np.ndarray) -> np.ndarray:
    in_disc = np.hypot(*PLACES[:2]) < 0.9
    values = blur(images, 0.6).reshape(len(images), -1)[:, in_disc]
    middle = np.sort(values)[:, values.shape[1] // 2, None]
    return (abs(values - middle) > _BLANK_NOISE).mean(axis=1) < _LARGEST_MARKER


def content_frames(thumbnails: np.ndarray) -> np.ndarray:
    """Return for each of `thumbnails` the warp from the whole square onto what lies between its uniform bars."""
    frames = np.tile(np.eye(3, dtype=np.float32), (len(thumbnails), 1, 1))
    for axis, lines in enumerate([thumbnails.mT, thumbnails]):
        lines = np.sort(lines.astype(np.int16, order="C"))
        before, after = _bar_width(lines), _bar_width(lines[:, ::-1])
        enough = SIDE - before - after >= _NARROWEST_CONTENT
        frames[:, axis, axis] -= enough * (before + after) * PIXEL / 2
        frames[:, axis, 2] = enough * (before - after) * PIXEL / 2
    return frames


def _bar_width(sorted_lines: np.ndarray) -> np.ndarray:
    colour = sorted_lines[:, :1, SIDE // 2]
    width = (np.maximum(sorted_lines[..., -1] - colour, colour - sorted_lines[..., 0]) > _BAR_NOISE).argmax(axis=1)
    return width + (width > 0)  # the next line is a blend of bar and image


def fill_bars(thumbnails: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return `thumbnails` with the edge of their content repeated over the bars outside their `frames`.

    The edges of bars would otherwise make different images look alike.
    """
    ends = np.rint((frames[:, :2] @ [[-1, 1], [-1, 1], [1, 1]] + 1) / PIXEL).astype(int)
    columns, rows = np.arange(SIDE).clip(ends[..., :1], ends[..., 1:]).swapaxes(0, 1)
    return thumbnails[np.arange(len(frames))[:, None, None], rows[:, :, None], columns[:, None]].astype(np.float32)


def warp(images: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Resample each of `images` (n, 32, 32) at the places given by its matrix in `warps`, bilinearly."""
    places = ((warps[:, :2] @ PLACES + 1) / PIXEL).clip(0, SIDE - 1.001)
    corner = np.floor(places)
    right, down = (places - corner).swapaxes(0, 1)
    at = (corner[:, 1] * SIDE + corner[:, 0]).astype(np.intp) + SIDE * SIDE * np.arange(len(images))[:, None]
    values = images.astype(np.float32, copy=False).ravel()
    above = values.take(at) * (1 - right) + values[1:].take(at) * right
    below = values[SIDE:].take(at) * (1 - right) + values[SIDE + 1 :].take(at) * right
    return (above + (below - above) * down).reshape(images.shape)


def blur(images: np.ndarray, sigma: float) -> np.ndarray:
    """Return `images` (n, 32, 32) under a Gaussian blur of `sigma` pixels."""
    return _blur_matrix(sigma) @ images.astype(np.float32, copy=False) @ _blur_matrix(sigma).T


@cache
def _blur_matrix(sigma: float) -> np.ndarray:
    return gaussian_filter1d(np.eye(SIDE, dtype=np.float32), sigma, axis=0, mode="nearest")


def local_contrast(images: np.ndarray) -> np.ndarray:
    """Return the shapes a few pixels wide in `images`, normalised so that the grey scale hardly matters."""
    tones = 0.7 * _standardised(_ranks(images)) + 0.3 * _standardised(images)
    shapes = blur(tones, 0.5) - blur(tones, 2.2)
    return shapes / np.sqrt(blur(shapes**2, 3) + 0.01)


def _standardised(images: np.ndarray) -> np.ndarray:
    return images / (images.std(axis=(1, 2), keepdims=True) + 1e-3)


def _ranks(images: np.ndarray) -> np.ndarray:
    bins = np.rint(images).astype(np.intp) + 256 * np.arange(len(images))[:, None, None]
    counts = np.bincount(bins.ravel(), minlength=256 * len(images)).reshape(-1, 256).astype(np.float32)
    counts = gaussian_filter1d(counts, 2)  # or noise on a flat background would take up half of the range
    return (counts.cumsum(axis=1) - counts / 2).take(bins)
