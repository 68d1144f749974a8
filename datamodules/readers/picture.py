"""What every reader returns, and the rules that they share."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt

from chestlab.errors import ChestlabError
from chestlab.settings import Settings

MAX_PIXELS = 80_000_000
MAX_SLICES = 5_000
MAX_VOXELS = 1_500_000_000

_BIT_DEPTHS = (8, 10, 12, 14, 16, 32)
_AIR = -500  # only Hounsfield units go below this


class Preprocessing(Settings):
    """From a file to the pixels that a network sees."""

    image_size: int = Field(default=224, ge=32, le=2048)
    window_level: float = -600
    window_width: PositiveFloat = 1500
    slices_per_scan: PositiveInt = 8


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # float32 (H, W) in [0, 1], dense tissue bright
    format: str
    mode: str
    slice: int = -1  # within a volume
    patient: str = ""
    series: str = ""  # a hash: no header text but the patient id is kept
    position: float = 0.0  # within a series, from feet to head

    def resized(self, size: int) -> np.ndarray:
        """uint8 (size, size). The picture is stretched, so that none of it is cut off."""
        resized = Image.fromarray(self.pixels).resize((size, size), Image.Resampling.BILINEAR)
        return np.rint(np.asarray(resized) * 255).astype(np.uint8)


def check_size(width: int, height: int, slices: int = 1) -> None:
    """Call this with the header's figures, before any pixel is decoded."""
    for count, limit, unit in [
        (width * height, MAX_PIXELS, "pixels"),
        (slices, MAX_SLICES, "slices"),
        (width * height * slices, MAX_VOXELS, "voxels"),
    ]:
        if count > limit:
            raise ChestlabError(f"has {count:,} {unit}; the limit is {limit:,}")


def apply_window(values: np.ndarray, level: float, width: float) -> np.ndarray:
    return np.clip((values.astype(np.float32) - level) / width + 0.5, 0, 1).astype(np.float32)


def to_unit_range(values: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Scale values whose file does not state their range."""
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ChestlabError("holds values that are not finite")
    if low < _AIR:
        return apply_window(values, preprocessing.window_level, preprocessing.window_width)
    if low < 0:
        return apply_window(values, (low + high) / 2, (high - low) or 1)
    if values.dtype.kind == "f" and high <= 1:
        return values.astype(np.float32)
    # Scanners store 10, 12 or 14 bits in 16, so white is the top of the smallest usual depth that fits.
    white = next((2**bits - 1 for bits in _BIT_DEPTHS if high < 2**bits), high)
    return (values / white).clip(max=1).astype(np.float32)


def luminance(rgb: np.ndarray) -> np.ndarray:
    return (rgb[..., :3] @ np.array([0.299, 0.587, 0.114], np.float32)).clip(0, 1)
