"""Laying one thumbnail over another, and measuring how well their finest detail then agrees."""

import numpy as np

from chestlab.datamodules.duplicates.thumbnails import (
    PIXEL,
    PLACES,
    SIDE,
    blur,
    content_frames,
    fill_bars,
    local_contrast,
    warp,
)

_STEPS = 4
_DAMPING = 10 * np.eye(6, dtype=np.float32)
_FAINTEST_BEND = 1.5  # in grey levels; fainter curvature comes from rounding and compression
_DOUBT = 50  # this many pixels are assumed to disagree, because small overlaps agree by chance more easily


def agreement(first: np.ndarray, second: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """Align pairs of thumbnails, and correlate their finest detail.

    Args:
        first: Thumbnails (n, 32, 32).
        second: The thumbnail that each is compared with.
        warps: Rough affine maps (n, 3, 3) from each of `first` onto its partner.

    Returns:
        A correlation below 1 for each pair.
    """
    # Compare at the scale of the coarser image, which does not hold the other's finest detail.
    swap = (abs(np.linalg.det(warps)) < 1)[:, None, None]
    fixed, moving = np.where(swap, second, first), np.where(swap, first, second)
    warps = np.where(swap, np.linalg.inv(warps), warps)
    fixed_frames, moving_frames = content_frames(fixed), content_frames(moving)
    fixed, moving = fill_bars(fixed, fixed_frames), fill_bars(moving, moving_frames)

    def overlap(warps: np.ndarray, margin: int) -> np.ndarray:
        depth = np.minimum(_depth(fixed_frames, PLACES[:2]), _depth(moving_frames, warps[:, :2] @ PLACES))
        return (depth + 1 - margin).clip(0, 1)

    warps = _align(local_contrast(fixed), local_contrast(moving), warps, overlap(warps, margin=3))
    first_bends, second_bends = _bends(fixed, warp(moving, warps))
    return _local_correlation(first_bends, second_bends, overlap(warps, margin=2))


def _depth(frames: np.ndarray, places: np.ndarray) -> np.ndarray:
    """How many pixels each place lies within its frame."""
    room = frames[:, [0, 1], [0, 1], None] - abs(places - frames[:, :2, 2:])
    return room.min(axis=1).reshape(-1, SIDE, SIDE) / PIXEL


def _align(fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Gauss-Newton steps of an affine fit. They use the slopes of the fixed image, which need computing only once."""
    count = len(fixed)
    slopes = np.stack(np.gradient(fixed, PIXEL, axis=(2, 1)), axis=1)
    jacobian = (slopes.reshape(count, 2, 1, -1) * PLACES).reshape(count, 6, -1)
    weighted = jacobian * weights.reshape(count, 1, -1)
    inverse_hessian = np.linalg.inv(weighted @ jacobian.mT + _DAMPING)
    for _ in range(_STEPS):
        step = inverse_hessian @ (weighted @ (fixed - warp(moving, warps)).reshape(count, -1, 1))
        warps = warps + warps[:, :, :2] @ step.reshape(count, 2, 3)
    return warps


def _bends(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Return each image's second derivative along the contours that the two share.

    Across their contours, any two aligned chests look alike, and a new grey scale changes the profile. Only the detail
    along the contours is specific to one image.
    """
    x, y = np.gradient(first + second, axis=(2, 1))
    xx, xy, yy = (blur(product, 1) for product in (x * x, x * y, y * y))
    bends = []
    for image in (first, second):
        padded = np.pad(image, ((0, 0), (1, 1), (1, 1)), "edge")
        across = np.diff(padded[:, 1:-1], 2, axis=2)
        down = np.diff(padded[:, :, 1:-1], 2, axis=1)
        mixed = (padded[:, 2:, 2:] + padded[:, :-2, :-2] - padded[:, 2:, :-2] - padded[:, :-2, 2:]) / 4
        along = (across * yy - 2 * mixed * xy + down * xx) / (xx + yy + 1e-3)
        bends.append(along - 0.1 * (across + down))  # on so coarse a grid, some of each edge leaks into `along`
    return bends


def _local_correlation(first: np.ndarray, second: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """Faint places count as much as strong ones. Those that are flat in either image, as if clipped, do not count."""
    strength = np.sqrt(blur(overlap * first**2, 1) * blur(overlap * second**2, 1))
    weights = overlap / (strength + _FAINTEST_BEND**2)
    evidence = (weights * strength).sum(axis=(1, 2))
    return (weights * blur(overlap * first * second, 1)).sum(axis=(1, 2)) / (evidence + _DOUBT)
