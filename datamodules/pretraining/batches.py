"""Batches with the labels of every task, and with lesion masks that follow their images through augmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from chestlab.datamodules.batch import Batch, Task
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.augment import Augmentation
from chestlab.datamodules.loading.batches import BatchDataModule, CachedDataset
from chestlab.datamodules.pretraining.tasks import encode_labels

LESION_SIZE = 32  # the width of a stored lesion mask, which is finer than most feature maps
_NEARLY_BLACK = 0.02

LesionMasks = Mapping[str, np.ndarray]  # uint8 (LESION_SIZE, LESION_SIZE), by the image's id


class MultiTaskDataModule(BatchDataModule):
    """Serves batches for `MultiTask`. Pixels are read from the cache's memory map, so memory does not grow with them.

    Args:
        parts: The images of `train` and `val`.
        tasks: The tasks whose labels fill `Batch.label`, as `encode_labels` gives them.
        lesions: The masks that fill `Batch.lesions`. If there are none, that stays None.
        keeps_black: Whether black stays black under augmentation, as it must around masked lungs.
        **options: The other arguments of `BatchDataModule`.
    """

    def __init__(
        self, parts: dict[str, ImageSet], tasks: Sequence[Task], lesions: LesionMasks, keeps_black: bool, **options: Any
    ) -> None:
        super().__init__(parts, [], balance=False, **options)  # the loss weighs the classes, task by task
        self.tasks, self.lesions, self.keeps_black = tasks, lesions, keeps_black

    def dataset(self, part: str) -> CachedDataset:
        return _MultiTaskDataset(self.parts[part], self.tasks, self.lesions)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        image, lesions = batch.image.float() / 255, batch.lesions
        if self.trainer is None or not self.trainer.training:
            return batch._replace(image=image)
        augmentation = self.augmentation or Augmentation()
        if lesions is None:
            image = augmentation.move(image)
        else:
            large = F.interpolate(lesions.nan_to_num(), image.shape[2:], mode="bilinear")
            image, moved = augmentation.move(torch.cat([image, large], dim=1)).split(1, dim=1)
            lesions = F.adaptive_avg_pool2d(moved, LESION_SIZE).where(~lesions.isnan(), torch.nan)
        visible = (image / _NEARLY_BLACK).clamp(max=1) if self.keeps_black else 1
        return batch._replace(image=augmentation.alter_tone(image.contiguous()) * visible, lesions=lesions)


class _MultiTaskDataset(CachedDataset):
    def __init__(self, images: ImageSet, tasks: Sequence[Task], lesions: LesionMasks) -> None:
        super().__init__(images, [])
        self._task_labels = torch.from_numpy(encode_labels(images, tasks))
        self._ids, self._lesions = images.rows["id"].to_numpy(), lesions

    def __getitems__(self, positions: list[int]) -> Batch:
        batch = super().__getitems__(positions)._replace(label=self._task_labels[positions])
        if not self._lesions:
            return batch
        unknown = np.full((LESION_SIZE, LESION_SIZE), np.nan)
        masks = np.array([self._lesions.get(one, unknown) for one in self._ids[positions]], np.float32)
        return batch._replace(lesions=torch.from_numpy(masks)[:, None] / 255)
