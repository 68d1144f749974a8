"""Reading masks as they are saved: as black and white, as numbered regions, in colour, or as a volume."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from chestlab.datamodules.readers import UnreadableError, explaining_faults
from chestlab.datamodules.readers.picture import check_size
from chestlab.datamodules.readers.raster import FORMATS, grey_on_black
from chestlab.datamodules.readers.volume import is_volume, read_voxels

_MOST_REGIONS = 8  # a mask with more values has soft edges, or a JPEG's noise
_LUNA_TRACHEA = 5


def read_masks(files: Sequence[Path], slices: Sequence[int]) -> Iterator[np.ndarray]:
    """Each as bool (H, W), at its own size. `slices` is -1 for a file of one picture."""
    opened, stack = None, np.empty(0)
    for file, number in zip(files, slices, strict=True):
        if file != opened:
            with explaining_faults(file):
                opened, stack = file, _volume(file) if is_volume(file) else _picture(file)[None]
        if number >= len(stack) or (number < 0 and len(stack) > 1):
            raise UnreadableError(file, f"has {len(stack)} slices, which do not match those of its picture")
        yield stack[max(number, 0)]


def resized(values: np.ndarray, size: int) -> np.ndarray:
    """A uint8 picture or a bool mask as uint8 (size, size). A pixel that the mask fills is 255."""
    picture = Image.fromarray(values).convert("L")
    return np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR))


def _volume(path: Path) -> np.ndarray:
    voxels = read_voxels(path)
    is_luna = path.parent.name.casefold().startswith("seg-lungs")
    return (voxels > 0) & (voxels != _LUNA_TRACHEA) if is_luna else voxels > 0


def _picture(path: Path) -> np.ndarray:
    with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
        check_size(*image.size)
        upright = ImageOps.exif_transpose(image)
        values = np.asarray(upright if upright.mode[0] in "IF" else grey_on_black(upright))
    step = max(values.shape) // 512 + 1
    return values > (0 if len(np.unique(values[::step, ::step])) <= _MOST_REGIONS else values.max() / 2)
