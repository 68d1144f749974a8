"""A segmenter's answers as PNG files."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from chestlab.datamodules.readers import without_image_suffix
from chestlab.experiments.predict.inputs import Item
from chestlab.ownership import remember
from chestlab.storage import atomic_write
from chestlab.terminal import notify


def mask_at(log_odds: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """bool, for `size` as width and height. The log odds are enlarged and not the mask, which keeps it smooth."""
    return np.asarray(Image.fromarray(log_odds).resize((size[0], size[1]), Image.Resampling.BILINEAR)) > 0


class MaskWriter:
    """One file for each picture, at its size and under its relative path. The lungs are white."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._taken = folder, set[str]()

    def write(self, items: Sequence[Item], log_odds: Sequence[Tensor]) -> None:
        """Each of `log_odds` is one segmenter's (B, 1, size, size). An ensemble's are averaged."""
        for item, own in zip(items, torch.cat(list(log_odds), dim=1).mean(dim=1).cpu().numpy(), strict=True):
            mask = np.zeros(item.size[::-1], bool)
            inside_margins = item.box.cut(mask)
            inside_margins[:] = mask_at(own, inside_margins.shape[::-1])
            with atomic_write(path := self._folder / self._free_name(item)) as file:
                Image.fromarray(mask).convert("L").save(file, "PNG", compress_level=1)
            remember(path)

    def _free_name(self, item: Item) -> str:
        stem = without_image_suffix(item.relative) + (f"#{item.slice}" if item.slice >= 0 else "")
        names = (f"{stem}{f'-{number}' * (number > 1)}.png" for number in count(1))
        name = next(name for name in names if name.casefold() not in self._taken)
        if name != f"{stem}.png":
            notify(f"Another picture's mask is {stem}.png, so that of {item.path} is {name}.")
        self._taken.add(name.casefold())
        return name
