"""Serving images and their masks to a Lightning Trainer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler

from chestlab.datamodules.batch import Batch
from chestlab.datamodules.masks.augment import vary

Pairs = tuple[np.ndarray, np.ndarray]  # images and masks, each uint8 (n, size, size)


class MaskDataModule(LightningDataModule):
    """Batches of images for training a segmenter, with their masks as labels.

    Args:
        train: The training images and their masks.
        val: The validation images and their masks.
        batch_size: The number of images in a batch on each device.
        steps: The number of batches in an epoch. It is fixed so that thirty masks are trained on for as long as
            thousands.
        is_ct: Whether to augment the images as CT or as X-rays.
        seed: The seed of the order of images.
    """

    def __init__(self, train: Pairs, val: Pairs, *, batch_size: int, steps: int, is_ct: bool, seed: int) -> None:
        super().__init__()
        self.train, self.val = train, val
        self.batch_size, self.steps, self.is_ct, self.seed = batch_size, steps, is_ct, seed

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.train, _Draws, each=self.steps * self.batch_size, seed=self.seed)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.val, DistributedSampler, shuffle=False)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        images, masks = batch.image / 255, batch.label / 255
        if self.trainer and self.trainer.training:
            images, masks = vary(images, masks, self.is_ct)
        return batch._replace(image=images, label=masks)

    def _loader(self, pairs: Pairs, sampler: type[DistributedSampler[int]], **options: Any) -> DataLoader[Any]:
        def gather(rows: list[int]) -> Batch:
            images, masks = (torch.from_numpy(one[rows])[:, None] for one in pairs)
            return Batch(images, masks, torch.tensor(rows), torch.tensor(rows))

        rows: Any = range(len(pairs[0]))
        size, rank = (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        order = sampler(rows, num_replicas=size, rank=rank, **options)
        return DataLoader(rows, self.batch_size, sampler=order, collate_fn=gather, generator=torch.Generator())


class _Draws(DistributedSampler[int]):
    """Samples `each` rows for every rank. The draw depends only on the seed and the epoch."""

    def __init__(self, rows: Any, each: int, **options: Any) -> None:
        super().__init__(rows, **options)
        self._count, self.num_samples = len(rows), each

    def __iter__(self) -> Iterator[int]:
        random = np.random.default_rng([self.seed, self.epoch])
        drawn = random.permutation(np.resize(random.permutation(self._count), self.num_samples * self.num_replicas))
        return iter(drawn[self.rank :: self.num_replicas].tolist())
