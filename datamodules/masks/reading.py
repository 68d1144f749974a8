"""Reading masks as they are saved: as black and white, as numbered regions, in colour, or as a volume."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from chestlab.datamodules.masks.finding import Mask
from chestlab.datamodules.masks.volumes import read_mask_volume
from chestlab.datamodules.readers import UnreadableError, explaining_faults
from chestlab.datamodules.readers.decoded_image import check_size
from chestlab.datamodules.readers.raster import FORMATS, grey_on_black
from chestlab.datamodules.readers.volume import is_volume, read_header
from chestlab.errors import ChestlabError, DataChangedError

_MOST_REGIONS = 8  # a mask with more values has soft edges, or a JPEG's noise
_CORNERS = np.ix_([0, -1], [0, -1])
_ADVICE = "Save it as white on black, with no frame"


def read_masks(masks: Sequence[Mask], slices: Sequence[int]) -> Iterator[np.ndarray]:
    """Read masks one at a time. A mask of several files is their union.

    Args:
        masks: One for each image.
        slices: Each image's place in its volume, or -1 if it is a file of its own.

    Yields:
        bool (H, W), at the mask's own size, or at its scan's if it had to be resampled.

    Raises:
        UnreadableError: If a file is damaged, has no recognisable background, or does not fit its scan.
        DataChangedError: If a mask was fixed, and its files have changed since.
    """
    opened, stacks = None, []
    for mask, number in zip(masks, slices, strict=True):
        if mask != opened:
            opened, stacks = mask, _read_stacks(mask)
        for file, stack in zip(mask.files, stacks, strict=True):
            if number >= len(stack) or (number < 0 and len(stack) > 1):
                raise UnreadableError(file, f"has {len(stack)} slices, which do not match those of {mask.image.name}")
        yield _union([stack[max(number, 0)] for stack in stacks])


def resized(values: np.ndarray, size: int) -> np.ndarray:
    """Return `values`, a uint8 image or a bool mask, as uint8 (size, size). A pixel that a mask fills is 255."""
    image = Image.fromarray(values).convert("L")
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def _union(parts: list[np.ndarray]) -> np.ndarray:
    """Return the union of the masks, at the size of the largest."""
    size = max(parts, key=np.size).shape[::-1]
    return np.any([np.asarray(Image.fromarray(part).resize(size, Image.Resampling.NEAREST)) for part in parts], axis=0)


def _read_stacks(mask: Mask) -> list[np.ndarray]:
    try:
        return [_read_stack(file, mask.image) for file in mask.files]
    finally:  # checked after reading, so that it covers what was read; a change also explains any other error
        if changed := [file.path for file in mask.hashed if file.has_changed()]:
            raise DataChangedError.of(changed)


def _read_stack(file: Path, image: Path) -> np.ndarray:
    with explaining_faults(file):
        if is_volume(file):
            return read_mask_volume(file, image)
        mask = _foreground(_read_channels(file))
        if is_volume(image) and sum(length > 1 for length in read_header(image).GetSize()) > 2:
            raise ChestlabError(f"is a single slice, but {image.name} is a volume")
        return mask[None]


def _read_channels(path: Path) -> np.ndarray:
    """Return the file's values as (H, W, channels), with transparent parts black."""
    with path.open("rb") as file, Image.open(file, formats=FORMATS) as stored:
        check_size(*stored.size)
        image = ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":
        return np.nan_to_num(np.asarray(image))[..., None]
    if image.mode in ("1", "L", "LAB"):
        return np.asarray(grey_on_black(image))[..., None]
    colours = image.convert("RGBA")
    on_black = np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "black"), colours))[..., :3]
    alpha = np.asarray(colours)[..., 3:]
    return alpha if not on_black.any() and alpha.min() < alpha.max() else on_black


def _foreground(channels: np.ndarray) -> np.ndarray:
    """Whatever differs from the background. That is black if two corners are, and else the colour of the border."""
    brightest = channels.max(axis=-1)
    if (brightest[_CORNERS] <= 0).sum() >= 2:
        return _above_noise(brightest)
    border = np.concatenate([channels[0], channels[-1], channels[:, 0], channels[:, -1]])
    background = np.median(border, axis=0).astype(np.float32)
    distance = abs(channels - background).max(axis=-1)
    inside = _above_noise(distance)
    if not inside.any() and background.min() == background.max():
        raise ChestlabError(f"is white or grey all over, so it outlines nothing. {_ADVICE}")
    in_between = (distance > 0.2 * distance.max()) & (distance < 0.8 * distance.max())
    if inside[_CORNERS].sum() > 1 or in_between.mean() > 0.4 or _is_panel(inside):
        raise ChestlabError(f"has no plain background, as a mask should. {_ADVICE}")
    return inside


def _above_noise(values: np.ndarray) -> np.ndarray:
    step = max(values.shape) // 512 + 1
    return values > (0 if len(np.unique(values[::step, ::step])) <= _MOST_REGIONS else values.max() / 2)


def _is_panel(inside: np.ndarray) -> bool:
    """Whether it is one large rectangle, as in a saved plot, whose white margin is not the mask's background."""
    box = inside[np.ix_(inside.any(axis=1), inside.any(axis=0))]
    return bool(box.size > 0.4 * inside.size and box.mean() > 0.97)
