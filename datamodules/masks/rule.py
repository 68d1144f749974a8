"""Segmenting the lungs in a CT slice by a threshold, as the air inside the body.

The rule misses dense lesions, so it gives no mask where the lungs do not look healthy.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage
from scipy.spatial import ConvexHull

from chestlab.datamodules.masks.reading import resized

RULE_SIZE = 128
_LEAST_PART, _LEAST_BODY_PART = 0.0015, 0.025  # as shares of the image's area
_LEAST_TWO_TONED, _LEAST_TRUSTED = 0.87, 0.6
_MOST_HAZE = 0.12


def rule_mask(pixels: np.ndarray) -> np.ndarray | None:
    """Return the lung mask of `pixels`, a square uint8 slice in any lung window.

    The mask is bool (128, 128). The result is None where the rule cannot be trusted.
    """
    pixels = resized(pixels, RULE_SIZE)
    level, _ = _two_tones(pixels)
    bright = ndimage.binary_opening(pixels > level, border_value=0)
    if (large := sum(_parts(bright, _LEAST_BODY_PART), np.zeros(pixels.shape))).mean() < 0.1:
        return None
    body = _hull(large > 0)
    # The threshold is set again inside the body, where the black around the field of view does not count.
    tissue = np.percentile(pixels[body], 75)
    # In a slice without lungs, Otsu's threshold would separate fat from muscle.
    level = min(_two_tones(pixels[body])[0], 0.75 * tissue)
    air, rim = ndimage.binary_opening((pixels < level) & body), body & ~ndimage.binary_erosion(body, iterations=2)
    lungs, is_little = np.zeros_like(body), air.sum() < 0.15 * body.sum()
    for part in _parts(air, _LEAST_PART):
        edge = part & ~ndimage.binary_erosion(part)
        is_outside, is_bowel = (edge & rim).sum() > 0.3 * edge.sum(), is_little and _lies_in_front(part, body)
        if not (is_outside or is_bowel or _is_airway(part, body)):
            lungs |= ndimage.binary_fill_holes(_closed(part, len(pixels) / 40))
    is_beyond_lungs = not lungs.any() and np.mean(pixels[body] < 0.8 * tissue) < 0.2
    return lungs if is_beyond_lungs or _is_healthy(pixels, lungs, body, level) else None


def looks_like_ct(images: np.ndarray) -> bool:
    """Return whether `images`, a uint8 sample (n, size, size) of a set, look like CT.

    CT has two main tones, air and tissue. A radiograph has every grey between them, and the rule seldom finds lungs in
    it.
    """
    edge = images.shape[-1] // 6
    if np.median([_two_tones(one[edge:-edge, edge:-edge])[1] for one in images]) > _LEAST_TWO_TONED:
        return True
    return bool(np.mean([mask is not None and mask.any() for mask in map(rule_mask, images)]) > _LEAST_TRUSTED)


def _parts(region: np.ndarray, least: float) -> list[np.ndarray]:
    numbers, _ = ndimage.label(region)
    return [numbers == one for one in np.flatnonzero(np.bincount(numbers.ravel()) > least * region.size) if one]


def _two_tones(pixels: np.ndarray) -> tuple[float, float]:
    """Otsu's threshold, and the share of the variance that it explains."""
    share = np.bincount(pixels.ravel(), minlength=256) / pixels.size
    below, moment = share.cumsum(), (share * np.arange(256)).cumsum()
    between = (moment[-1] * below - moment) ** 2 / (below * (1 - below)).clip(min=1e-9)
    return float(np.flatnonzero(between >= 0.999 * between.max()).mean()), between.max() / max(pixels.var(), 1)


def _hull(region: np.ndarray) -> np.ndarray:
    """Return the convex hull. Filling holes would not do, because a tight crop opens the lungs to the image's edge."""
    points = np.argwhere(region & ~ndimage.binary_erosion(region))[:, ::-1]
    hull = Image.new("1", region.shape[::-1])
    ImageDraw.Draw(hull).polygon(points[ConvexHull(points).vertices].ravel().tolist(), fill=1)
    return np.asarray(hull)


def _is_airway(part: np.ndarray, body: np.ndarray) -> bool:
    across, whole = np.flatnonzero(part.any(axis=0)), np.flatnonzero(body.any(axis=0))
    return bool(part.sum() < 0.025 * body.sum() and abs(across.mean() - whole.mean()) < 0.1 * len(whole))


def _lies_in_front(part: np.ndarray, body: np.ndarray) -> bool:
    """Return whether the part is at the front of the body, as bowel gas is. The bases of the lungs lie behind."""
    down, whole = np.flatnonzero(part.any(axis=1)), np.flatnonzero(body.any(axis=1))
    return bool(down.mean() < whole[0] + 0.38 * len(whole))


def _closed(region: np.ndarray, radius: float) -> np.ndarray:
    room = int(radius) + 2
    grown = ndimage.distance_transform_edt(~np.pad(region, room)) <= radius
    return (ndimage.distance_transform_edt(grown) > radius)[room:-room, room:-room]


def _is_healthy(pixels: np.ndarray, lungs: np.ndarray, body: np.ndarray, level: float) -> bool:
    """Return whether both lungs have smooth outlines and little haze. If not, a lesion was probably cut out."""
    middle = round(np.flatnonzero(body.any(axis=0)).mean())
    sides = sorted([lungs[:, :middle].sum(), lungs[:, middle:].sum()])
    if sides[0] < 0.3 * sides[1] or not lungs.any():
        return False
    parts = _parts(lungs, 0)
    dents = sum((_closed(part, len(pixels) / 12) & ~lungs).sum() for part in parts)
    air, tissue = np.percentile(pixels[lungs], 20), np.median(pixels[body & (pixels >= level)])
    hazy = pixels[ndimage.binary_erosion(lungs)] > air + 0.35 * (tissue - air)
    return bool(len(parts) <= 3 and dents < 0.08 * lungs.sum() and hazy.sum() <= _MOST_HAZE * len(hazy))
