"""Writing predicted lung masks as PNG files."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from chestlab.datamodules.readers import without_image_suffix
from chestlab.experiments.model.segmenter import mask_at
from chestlab.experiments.predict.inputs import Item
from chestlab.ownership import remember
from chestlab.storage import atomic_write
from chestlab.terminal import notify


class MaskWriter:
    """Writes a mask for each image into `folder`, at the image's size and under its relative path. Lungs are white."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._taken = folder, set[str]()

    def write(self, items: Sequence[Item], log_odds: Sequence[Tensor]) -> None:
        """Write the masks of a batch.

        Args:
            items: The images of the batch.
            log_odds: Each segmenter's output, of shape (B, 1, size, size). Those of an ensemble are averaged.
        """
        for item, own in zip(items, torch.cat(list(log_odds), dim=1).mean(dim=1).cpu().numpy(), strict=True):
            mask = np.zeros(item.size[::-1], bool)
            inside_margins = item.box.cut(mask)
            inside_margins[:] = mask_at(own, inside_margins.shape[::-1])
            path = self._folder / self._free_name(item)
            with atomic_write(path) as file:
                Image.fromarray(mask).convert("L").save(file, "PNG", compress_level=1)
            remember(path)

    def _free_name(self, item: Item) -> str:
        stem = without_image_suffix(item.relative) + (f"#{item.slice}" if item.slice >= 0 else "")
        names = (f"{stem}.png" if number == 1 else f"{stem}-{number}.png" for number in count(1))
        name = next(name for name in names if name.casefold() not in self._taken)
        if name != f"{stem}.png":
            notify(f"Another image's mask is {stem}.png, so that of {item.path} is {name}.")
        self._taken.add(name.casefold())
        return name
