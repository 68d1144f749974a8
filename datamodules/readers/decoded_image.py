"""The decoded image that every reader returns, the preprocessing settings, and the limits on size."""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt

from chestlab.datamodules.readers.evidence import Evidence
from chestlab.datamodules.readers.margins import WHOLE, Box, content_box
from chestlab.errors import ChestlabError
from chestlab.settings import Listed, Settings

MAX_IMAGE_SIZE = 2048
MAX_PIXELS = 80_000_000
MAX_SLICES = 5_000
MAX_VOXELS = 1_500_000_000

_STRIP_ROWS = 128


class Preprocessing(Settings):
    """The settings that turn a file into the pixels that a network sees."""

    image_size: int = Field(default=224, ge=32, le=MAX_IMAGE_SIZE, description="Images are stretched to this square")
    trim_margins: bool = Field(default=True, description="First cut off black, white or evenly grey margins")
    window_level: float = Field(default=-600, description="The centre of the CT window, in Hounsfield units")
    window_width: PositiveFloat = Field(default=1500, description="The width of the CT window, in Hounsfield units")
    slices_per_scan: PositiveInt = Field(default=8, description="How many slices are taken from a volume")
    white_levels: Annotated[list[PositiveFloat], Listed, Field(min_length=1)] | None = Field(
        default=None,
        description="The value of white in files that state no range, one for each bit depth; else inferred",
    )
    ct_offset: float | None = Field(
        default=None,
        description="Files that state no range are CT, stored as Hounsfield units plus this; else inferred",
    )


class NotAChestImage(Exception):
    """An intact file holds nothing to classify, such as a CT localizer. The message says what it holds."""


@dataclass(frozen=True)
class DecodedImage:
    """One image or slice as it was read from a file, with what the file's header says of it."""

    pixels: np.ndarray  # float32 (H, W) in [0, 1], dense tissue bright
    format: str
    mode: str
    slice: int = -1  # its index within a volume; -1 for a single image
    patient: str = ""
    modality: str = ""  # `CT`, `X-ray` or another of DICOM's codes, where the file says
    series: str = ""  # a hash of the series UID, because no header text but the patient id is kept
    stack: str = ""  # a hash that the CT slices of one series share, even if their series UIDs differ
    position: float = 0.0  # within a series, from feet to head
    evidence: Evidence | None = None  # on the grey scale, where the file does not state one
    notes: tuple[str, ...] = ()  # for `Notes`
    stored_size: tuple[int, int] | None = None  # the original width and height, if `pixels` were scaled down
    prepared: tuple[np.ndarray, Box] | None = None  # the result of `for_model` from before they were scaled down

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the image in its file."""
        return self.stored_size or (self.pixels.shape[1], self.pixels.shape[0])

    def within_scan(self, preprocessing: Preprocessing) -> "DecodedImage":
        """Return the slice, scaled down at once if `preprocessing` reads all slices, to save memory."""
        if preprocessing.slices_per_scan < MAX_SLICES:
            return self
        small = _stretched(self.pixels, preprocessing.image_size)
        return replace(self, pixels=small, stored_size=self.size, prepared=self.for_model(preprocessing))

    def for_model(self, preprocessing: Preprocessing) -> tuple[np.ndarray, Box]:
        """Return the uint8 square that a model with this `preprocessing` is given, and the part that it shows."""
        if self.prepared:
            return self.prepared
        box = content_box(self.pixels) if preprocessing.trim_margins else WHOLE
        return self.resized(preprocessing.image_size, box), box

    def resized(self, size: int, box: Box = WHOLE) -> np.ndarray:
        """Return uint8 (size, size). What lies in `box` is stretched, so that none of it is cut off."""
        return np.rint(_stretched(box.cut(self.pixels), size) * 255).astype(np.uint8)


def _stretched(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resize across and then down, as Pillow does, but without its copies of a whole large image."""
    if len(pixels) <= 4 * _STRIP_ROWS:
        return _resized(pixels, size, size)
    strips = (pixels[start : start + _STRIP_ROWS] for start in range(0, len(pixels), _STRIP_ROWS))
    return _resized(np.concatenate([_resized(strip, size, len(strip)) for strip in strips]), size, size)


def _resized(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


def check_size(width: int, height: int, slices: int = 1) -> None:
    """Refuse an image or volume that is too large. Call it with the header's figures, before decoding any pixel.

    Raises:
        ChestlabError: If `width`, `height` and `slices` exceed the limit on pixels, slices or voxels.
    """
    for count, limit, unit in [
        (width * height, MAX_PIXELS, "pixels"),
        (slices, MAX_SLICES, "slices"),
        (width * height * slices, MAX_VOXELS, "voxels"),
    ]:
        if count > limit:
            raise ChestlabError(f"has {count:,} {unit}; the limit is {limit:,}")


def apply_window(values: np.ndarray, level: float, width: float) -> np.ndarray:
    """Map `values` in the window of `width` around `level` to float32 in [0, 1], clipping the rest."""
    return np.clip((values.astype(np.float32) - level) / width + 0.5, 0, 1).astype(np.float32)


def luminance(rgb: np.ndarray) -> np.ndarray:
    """Return the grey of `rgb`, whose last axis holds the colours in [0, 1]."""
    return (rgb[..., :3] @ np.array([0.299, 0.587, 0.114], np.float32)).clip(0, 1)
