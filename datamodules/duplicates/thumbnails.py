"""Filters and geometry for stacks of 32x32 thumbnails.

Places run from -1 to 1 between the centres of the outer pixels. A warp is a 3x3 matrix that acts on (x, y, 1).
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter1d

from chestlab.cores import map_in_threads
from chestlab.terminal import progress

SIDE = 32
PIXEL = 2 / (SIDE - 1)
_AXIS = np.linspace(-1, 1, SIDE)
PLACES = np.array([np.tile(_AXIS, SIDE), np.repeat(_AXIS, SIDE), np.ones(SIDE * SIDE)], np.float32)
SHIFT = np.array([0, 0, 1], np.float32)  # picks the last column of a warp

_MOST_THREADS = 8  # beyond that they mostly wait for the interpreter
_BAR_NOISE = 6  # grey levels
_NARROWEST_CONTENT = 12
_BLANK_NOISE = 4
_LARGEST_MARKER = 0.12  # as a share of the image's area


def portions(count: int, size: int = 128) -> list[slice]:
    """Return slices that cut `count` items into runs of `size`, so that each fits in the processor's cache."""
    return [slice(start, start + size) for start in range(0, count, size)]


def in_portions(work: Callable[[slice], np.ndarray], count: int, size: int = 128) -> np.ndarray:
    """Call `work` on each of the `portions` of `count` items, on several cores, and concatenate the results in order.

    The portions do not depend on the number of cores, so neither does the result. `count` must be above 0.
    """
    if count <= size:
        return work(slice(0, count))
    parts = portions(count, size)
    results = map_in_threads(work, parts, _MOST_THREADS)
    return np.concatenate(list(progress(results, "Looking for duplicates", len(parts))))


def is_blank(thumbnails: np.ndarray) -> np.ndarray:
    """Return which `thumbnails` are one grey, apart from faint noise, a small marker, bars or a round field of view."""

    def judge(part: slice) -> np.ndarray:
        images = thumbnails[part]
        return _is_flat(images) | _is_flat(fill_bars(images, content_frames(images)))

    return in_portions(judge, len(thumbnails)) if len(thumbnails) else np.zeros(0, bool)


def _is_flat(images: np.ndarray) -> np.ndarray:
    in_disc = np.hypot(*PLACES[:2]) < 0.9
    values = blur(images, 0.6).reshape(len(images), -1)[:, in_disc]
    middle = np.sort(values)[:, values.shape[1] // 2, None]
    return (abs(values - middle) > _BLANK_NOISE).mean(axis=1) < _LARGEST_MARKER


def content_frames(thumbnails: np.ndarray) -> np.ndarray:
    """Return for each of `thumbnails` the warp from the whole square onto what lies between its uniform bars."""
    frames = np.tile(np.eye(3, dtype=np.float32), (len(thumbnails), 1, 1))
    for axis, lines in enumerate([thumbnails.mT, thumbnails]):
        across = np.ascontiguousarray(lines.transpose(2, 0, 1), np.int16)  # whole planes reduce faster than rows
        extremes = across.min(axis=0), across.max(axis=0)
        before, after = (
            _bar_width(lines[:, 0], *extremes),
            _bar_width(lines[:, -1], *(one[:, ::-1] for one in extremes)),
        )
        enough = SIDE - before - after >= _NARROWEST_CONTENT
        frames[:, axis, axis] -= enough * (before + after) * PIXEL / 2
        frames[:, axis, 2] = enough * (before - after) * PIXEL / 2
    return frames


def _bar_width(outermost: np.ndarray, darkest: np.ndarray, brightest: np.ndarray) -> np.ndarray:
    colour = np.sort(outermost.astype(np.int16))[:, SIDE // 2, None]
    width = (np.maximum(brightest - colour, colour - darkest) > _BAR_NOISE).argmax(axis=1)
    return width + (width > 0)  # the next line is a blend of bar and image


def fill_bars(thumbnails: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Return `thumbnails` with the edge of their content repeated over the bars outside their `frames`.

    The edges of bars would otherwise make different images look alike.
    """
    filled, barred = thumbnails.astype(np.float32), np.flatnonzero((frames != np.eye(3)).any(axis=(1, 2)))
    ends = np.rint((frames[barred, :2] @ [[-1, 1], [-1, 1], [1, 1]] + 1) / PIXEL).astype(int)
    columns, rows = np.arange(SIDE).clip(ends[..., :1], ends[..., 1:]).swapaxes(0, 1)
    filled[barred] = filled.take(SIDE * (SIDE * barred[:, None] + rows)[:, :, None] + columns[:, None])
    return filled


def warp(images: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Resample each of `images` (n, 32, 32) at the places given by its matrix in `warps`, bilinearly."""
    in_pixels = (warps[:, :2] + SHIFT) / np.float32(PIXEL)
    places = in_pixels.swapaxes(0, 1).reshape(-1, 3) @ PLACES
    np.clip(places, 0, SIDE - 1.001, out=places)
    corner = np.floor(places)
    places -= corner
    (right, down), (column, row) = places.reshape(2, len(images), -1), corner.reshape(2, len(images), -1)
    at = (row * SIDE + column).astype(np.intp)
    at += SIDE * SIDE * np.arange(len(images))[:, None]
    values = images.astype(np.float32, copy=False).ravel()
    # With `wrap`, NumPy checks no bounds. The places were clipped above.
    a, b, c, d = (values[offset:].take(at, mode="wrap") for offset in (0, 1, SIDE, SIDE + 1))
    return _between(_between(a, b, right), _between(c, d, right), down).reshape(images.shape)


def _between(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Interpolate linearly, in the memory of `end`."""
    end -= start
    end *= share
    end += start
    return end


def blur(images: np.ndarray, sigma: float, edges: str = "nearest") -> np.ndarray:
    """Return square `images` (n, side, side) under a Gaussian blur of `sigma` pixels. `edges` is a mode of SciPy."""
    side = images.shape[-1]
    matrix = _blur_matrix(sigma, side, edges)
    return matrix @ (images.astype(np.float32, copy=False).reshape(-1, side) @ matrix.T).reshape(images.shape)


@cache
def _blur_matrix(sigma: float, side: int, edges: str) -> np.ndarray:
    return gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0, mode=edges)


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
    # Smoothed, or noise on a flat background would take up half of the range.
    counts = counts @ _blur_matrix(2, 256, "reflect").T
    return (counts.cumsum(axis=1) - counts / 2).take(bins)
