"""What the values of an image or scan say about its grey scale, where the file does not state one."""

from typing import Literal, NamedTuple

import numpy as np

from chestlab.errors import ChestlabError

AIR = -500  # Hounsfield units below this are air or lung
BONE = 500  # few Hounsfield values of a chest lie above this
USUAL_CT_OFFSET = 1024
OVERSHOOT = 1.25  # an image up to this much too bright for a scale loses less by clipping than by another scale

_CT_OFFSETS = (USUAL_CT_OFFSET, 32768)
_BIT_DEPTHS = (8, 10, 12, 14, 16, 32)
_BEYOND_HOUNSFIELD = 8000
_SAMPLE_SIZE = 65_536
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Evidence(NamedTuple):
    """Statistics of an image's values, from which its grey scale is inferred. A few stray pixels do not move them."""

    kind: Literal["hounsfield", "ct", "signed", "unsigned"]  # "ct" is known to be CT, but its offset is not known
    black: float  # with `white`, the image's own range
    white: float
    upper_quartile: float
    bright: float  # the 99th percentile
    ct_offset: float | None  # the offset, if any, whose subtraction makes the values look like Hounsfield units
    blank: bool


def examine(values: np.ndarray) -> Evidence | None:
    """Return what `values` reveal of their grey scale, or None if that is obvious: uint8, or floats from 0 to 1.

    Raises:
        ChestlabError: If a value is not finite.
    """
    if values.dtype == np.uint8:
        return None
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ChestlabError("holds values that are not finite")
    sample = sample_of(values)
    ct_offset = next((offset for offset in _CT_OFFSETS if _looks_like_hounsfield(sample - offset)), None)
    padded = low < AIR and _is_padding(low, sample)
    dark, upper_quartile, bright = np.percentile(sample[sample > low] if padded else sample, [1, 75, 99]).tolist()

    def evidence(kind: Literal["hounsfield", "signed", "unsigned"], black: float, white: float) -> Evidence:
        return Evidence(kind, black, white, upper_quartile, bright, ct_offset, blank=dark == bright)

    if ct_offset is None and low < AIR and not padded and bright < _BEYOND_HOUNSFIELD:
        return evidence("hounsfield", low, high)
    if ct_offset is None and dark < -abs(bright) / 20:  # smaller negative values are only noise around black
        reach = bright - dark
        near = values[(values >= dark - reach) & (values <= bright + reach)]
        return evidence("signed", float(near.min()), float(near.max()))
    fractional = values.dtype.kind == "f"
    if fractional and bright <= OVERSHOOT:
        return None
    # Scanners store 10, 12 or 14 bits in 16, so white is the top of the smallest usual depth that fits.
    depths = (2, 4, *_BIT_DEPTHS) if fractional else _BIT_DEPTHS
    return evidence("unsigned", 0, next((2.0**bits - 1 for bits in depths if bright < 2**bits), high))


def sample_of(values: np.ndarray) -> np.ndarray:
    """Return a flat float64 sample of `values`, which is the same each time.

    The positions follow the golden ratio, because a fixed stride could fall in step with the rows.
    """
    if values.size <= _SAMPLE_SIZE:
        return values.ravel().astype(float)
    places = (np.arange(_SAMPLE_SIZE) * _GOLDEN_RATIO % 1 * values.size).astype(np.int64)
    return values.reshape(-1)[places].astype(float)


def _looks_like_hounsfield(sample: np.ndarray) -> bool:
    """CT has a peak of air and a peak of soft tissue with little between. An X-ray's greys are spread out."""

    def share(low: float, high: float) -> float:
        return float(np.mean((sample >= low) & (sample < high)))

    smaller_peak = min(share(-np.inf, -700), share(-150, 150))
    # Rules out 10-bit images, whose values end just below water at the usual offset.
    straddles_water = share(0, np.inf) > 0.02
    return smaller_peak >= 0.1 and share(-600, -200) < smaller_peak / 2 and share(400, np.inf) < 0.1 and straddles_water


def _is_padding(lowest: float, sample: np.ndarray) -> bool:
    """Whether the lowest value lies alone beneath values that cannot be Hounsfield units."""
    rest = sample[sample > lowest]
    return rest.size > 0 and bool(np.mean(rest < -200) < 0.01 and np.mean(rest > BONE) >= 0.1)
