"""Laying one thumbnail over another, and measuring how well their finest detail then agrees."""

import numpy as np

from chestlab.datamodules.duplicates.thumbnails import (
    PIXEL,
    PLACES,
    SHIFT,
    SIDE,
    blur,
    content_frames,
    fill_bars,
    in_portions,
    local_contrast,
    warp,
)

_STEPS = 4
_DAMPING = 10 * np.eye(6, dtype=np.float32)
_PLACE_PRODUCTS = (PLACES[:, None] * PLACES).reshape(9, -1).T
# Derivatives along a line, as matrices. For the last two, the line's ends are repeated.
_SLOPE = np.asarray(np.gradient(np.eye(SIDE, dtype=np.float32), axis=0))
_PADDED = np.pad(np.eye(SIDE, dtype=np.float32), ((1, 1), (0, 0)), "edge")
_BEND, _CENTRAL_SLOPE = np.diff(_PADDED, 2, axis=0), (_PADDED[2:] - _PADDED[:-2]) / 2
_FAINTEST_BEND = 1.5  # in grey levels; fainter curvature comes from rounding and compression
_DOUBT = 50  # this many pixels are assumed to disagree, because small overlaps agree by chance more easily


_PREPARED = np.dtype(
    [("frame", np.float32, (3, 3)), ("filled", np.uint8, (SIDE, SIDE)), ("shapes", np.int16, (SIDE, SIDE))]
)
_SHAPE_UNIT = np.float32(2**-11)  # the shapes are kept as integers, in half the memory of floats


class Aligner:
    """Compares pairs of `thumbnails` (n, 32, 32), of which there must be some. Each is prepared once for all pairs."""

    def __init__(self, thumbnails: np.ndarray) -> None:
        def prepare(part: slice) -> np.ndarray:
            frames = content_frames(thumbnails[part])
            filled, prepared = fill_bars(thumbnails[part], frames), np.empty(len(frames), _PREPARED)
            prepared["frame"], prepared["filled"] = frames, filled
            prepared["shapes"] = np.rint(local_contrast(filled) / _SHAPE_UNIT)
            return prepared

        prepared = in_portions(prepare, len(thumbnails))
        self._frames, self.filled, self._shapes = prepared["frame"], prepared["filled"], prepared["shapes"]

    def agreement(self, first: np.ndarray, second: np.ndarray, warps: np.ndarray) -> np.ndarray:
        """Align pairs of thumbnails, and correlate their finest detail.

        Args:
            first: The positions of some thumbnails.
            second: The position of the thumbnail that each is compared with.
            warps: Rough affine maps (n, 3, 3) from each of `first` onto its partner.

        Returns:
            A correlation below 1 for each pair.
        """
        # Compare at the scale of the coarser image, which does not hold the other's finest detail.
        swap = abs(np.linalg.det(warps)) < 1
        fixed, moving = np.where(swap, second, first), np.where(swap, first, second)
        warps = np.where(swap[:, None, None], np.linalg.inv(warps), warps)
        own_depth = _depth(self._frames[fixed], np.eye(3, dtype=np.float32))

        def overlap(warps: np.ndarray, margin: int) -> np.ndarray:
            return (np.minimum(own_depth, _depth(self._frames[moving], warps)) + (1 - margin)).clip(0, 1)

        shapes = self._shapes[fixed] * _SHAPE_UNIT, self._shapes[moving] * _SHAPE_UNIT
        warps = _align(*shapes, warps, overlap(warps, margin=3))
        first_bends, second_bends = _bends(self.filled[fixed].astype(np.float32), warp(self.filled[moving], warps))
        return _local_correlation(first_bends, second_bends, overlap(warps, margin=2))


def _depth(frames: np.ndarray, warps: np.ndarray) -> np.ndarray:
    """How many pixels each warped place lies within its frame."""
    from_centre = (warps[..., :2, :] - frames[:, :2] * SHIFT) / np.float32(PIXEL)
    room = abs(from_centre.reshape(-1, 3) @ PLACES).reshape(len(frames), 2, SIDE, SIDE)
    np.subtract(frames[:, [0, 1], [0, 1], None, None] / np.float32(PIXEL), room, out=room)
    return np.minimum(room[:, 0], room[:, 1])


def _align(fixed: np.ndarray, moving: np.ndarray, warps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Gauss-Newton steps of an affine fit. They use the slopes of the fixed image, which need computing only once."""
    count = len(fixed)
    slopes = np.stack(_slopes(fixed), axis=1).reshape(count, 2, -1) / np.float32(PIXEL)
    weighted = slopes * weights.reshape(count, 1, -1)
    # The Jacobian is each slope times (x, y, 1), so its sums are products with the places, and it is never built.
    sums = (weighted[:, :, None] * slopes[:, None]).reshape(-1, SIDE * SIDE) @ _PLACE_PRODUCTS
    inverse_hessian = np.linalg.inv(sums.reshape(count, 2, 2, 3, 3).swapaxes(2, 3).reshape(count, 6, 6) + _DAMPING)
    for _ in range(_STEPS):
        pulls = weighted * (fixed - warp(moving, warps)).reshape(count, 1, -1)
        step = inverse_hessian @ (pulls.reshape(-1, SIDE * SIDE) @ PLACES.T).reshape(count, 6, 1)
        warps = warps + warps[:, :, :2] @ step.reshape(count, 2, 3)
    return warps


def _across(images: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Filter each row. One matrix product is several times as fast as NumPy's slicing of such short rows."""
    return (images.reshape(-1, SIDE) @ matrix.T).reshape(images.shape)


def _slopes(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return _across(images, _SLOPE), _SLOPE @ images


def _bends(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Return each image's second derivative along the contours that the two share.

    Across their contours, any two aligned chests look alike, and a new grey scale changes the profile. Only the detail
    along the contours is specific to one image.
    """
    x, y = _slopes(first + second)
    xx, xy, yy = (blur(product, 1) for product in (x * x, x * y, y * y))
    bends, strength = [], xx + yy + 1e-3
    for image in (first, second):
        across, down, mixed = _across(image, _BEND), _BEND @ image, _CENTRAL_SLOPE @ _across(image, _CENTRAL_SLOPE)
        along = (across * yy - 2 * mixed * xy + down * xx) / strength
        bends.append(along - 0.1 * (across + down))  # on so coarse a grid, some of each edge leaks into `along`
    return bends


def _local_correlation(first: np.ndarray, second: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """Faint places count as much as strong ones. Those that are flat in either image, as if clipped, do not count."""
    strength = np.sqrt(blur(overlap * first**2, 1) * blur(overlap * second**2, 1))
    weights = overlap / (strength + _FAINTEST_BEND**2)
    evidence = (weights * strength).sum(axis=(1, 2))
    return (weights * blur(overlap * first * second, 1)).sum(axis=(1, 2)) / (evidence + _DOUBT)
