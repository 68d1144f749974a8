"""What every reader returns, and the rules that they share."""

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


class Preprocessing(Settings):
    """From a file to the pixels that a network sees."""

    image_size: int = Field(default=224, ge=32, le=MAX_IMAGE_SIZE, description="Pictures are stretched to this square")
    trim_margins: bool = Field(default=True, description="First cut off black, white or evenly grey margins")
    window_level: float = Field(default=-600, description="The centre of the CT window, in Hounsfield units")
    window_width: PositiveFloat = Field(default=1500, description="Its width")
    slices_per_scan: PositiveInt = Field(default=8, description="Slices taken from a volume")
    white_levels: Annotated[list[PositiveFloat], Listed, Field(min_length=1)] | None = Field(
        default=None, description="White in files that do not state their range, one for each depth; else inferred"
    )
    ct_offset: float | None = Field(
        default=None, description="Such files are CT, stored as Hounsfield units plus this; else inferred"
    )


class NotAChestPicture(Exception):
    """A sound file that is left out, such as a CT localizer. The message says what it is."""


@dataclass(frozen=True)
class Picture:
    pixels: np.ndarray  # float32 (H, W) in [0, 1], dense tissue bright
    format: str
    mode: str
    slice: int = -1  # within a volume
    patient: str = ""
    modality: str = ""  # `CT`, `X-ray` or another of DICOM's codes, where the file says
    series: str = ""  # a hash: no header text but the patient id is kept
    stack: str = ""  # a hash that the CT slices of one series share, even if their series UIDs differ
    position: float = 0.0  # within a series, from feet to head
    evidence: Evidence | None = None  # on the grey scale, where the file does not state one
    notes: tuple[str, ...] = ()  # for `Notes`
    stored_size: tuple[int, int] | None = None  # width and height, if `pixels` are no longer at it
    prepared: tuple[np.ndarray, Box] | None = None  # what `for_model` gave while they still were

    @property
    def size(self) -> tuple[int, int]:
        return self.stored_size or (self.pixels.shape[1], self.pixels.shape[0])

    def within_scan(self, preprocessing: Preprocessing) -> "Picture":
        """Where all slices are read, each is scaled down at once, so that they are never held at full size."""
        if preprocessing.slices_per_scan < MAX_SLICES:
            return self
        small = _stretched(self.pixels, preprocessing.image_size)
        return replace(self, pixels=small, stored_size=self.size, prepared=self.for_model(preprocessing))

    def for_model(self, preprocessing: Preprocessing) -> tuple[np.ndarray, Box]:
        """Return the uint8 square that a model is given, and the part of the image that it shows."""
        if self.prepared:
            return self.prepared
        box = content_box(self.pixels) if preprocessing.trim_margins else WHOLE
        return self.resized(preprocessing.image_size, box), box

    def resized(self, size: int, box: Box = WHOLE) -> np.ndarray:
        """Return uint8 (size, size). What lies in `box` is stretched, so that none of it is cut off."""
        return np.rint(_stretched(box.cut(self.pixels), size) * 255).astype(np.uint8)


def _stretched(pixels: np.ndarray, size: int) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR))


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


def luminance(rgb: np.ndarray) -> np.ndarray:
    return (rgb[..., :3] @ np.array([0.299, 0.587, 0.114], np.float32)).clip(0, 1)
