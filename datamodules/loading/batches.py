"""Serving decoded images to a Lightning Trainer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from chestlab.datamodules.batch import Batch
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.augment import Augmentation, ContrastiveAugmentation
from chestlab.datamodules.loading.balance import BalancedSampler, strata_of
from chestlab.datamodules.loading.prefetch import PrefetchingLoader
from chestlab.errors import ChestlabError

SAMPLED_SLICES = 16

Transform = Callable[[torch.Tensor], torch.Tensor]


class CachedDataset(Dataset[Batch]):
    """A dataset that reads a whole batch from the cache's memory map at once, so it needs no worker processes.

    Args:
        images: The images or scans.
        classes: The names of the network's outputs, by which labels are encoded.
        slices: How many slices are sampled from each scan.
    """

    def __init__(self, images: ImageSet, classes: Sequence[str], slices: int = SAMPLED_SLICES) -> None:
        rows = images.rows
        self._images, self._slices, self._labels = images, slices, labels_of(images, classes)
        self._groups = torch.tensor(pd.factorize(rows.get("group", rows["id"]))[0])
        self.draws_from: DistributedSampler[int] | None = None  # in training, its seed and epoch choose a scan's slices

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, position: int) -> Batch:
        return self.__getitems__([position])

    def __getitems__(self, positions: list[int]) -> Batch:
        samples = torch.tensor(positions)
        pixels = torch.from_numpy(self._pixels(np.array(positions))).unsqueeze(-3)
        return Batch(pixels, self._labels[samples], samples, self._groups[samples])

    def _pixels(self, positions: np.ndarray) -> np.ndarray:
        """Cut each scan into equal stretches and take a slice from each: at random in training, else the middle one."""
        if self._images.slices is None:
            return self._images.pixels(positions)
        first, count = (self._images.rows[column].to_numpy()[positions, None] for column in ("first", "count"))
        within: Any = 0.5
        if (sampler := self.draws_from) is not None:
            within = np.random.default_rng([sampler.seed, sampler.epoch, *positions]).random((len(first), self._slices))
        chosen = first + ((np.arange(self._slices) + within) / self._slices * count).astype(int)
        pixels = self._images.slices.pixels(chosen.ravel())
        return pixels.reshape(*chosen.shape, *pixels.shape[1:])


def labels_of(images: ImageSet, classes: Sequence[str]) -> torch.Tensor:
    """Return the labels of `images` encoded for a network with the outputs `classes`, as `Batch.label` holds them."""
    labels = torch.tensor(images.table.label_kind.encode(images.rows["label"], classes))
    return labels.float() if labels.is_floating_point() else labels


def check_batch_fits(n_images: int, batch_size: int, devices: int) -> None:
    """Check that `n_images` training images fill one batch of `batch_size` on each of `devices`.

    Raises:
        ChestlabError: If they do not.
    """
    if n_images < batch_size * devices:
        raise ChestlabError(
            f"An epoch would have no steps: there are {n_images} training images, and one step takes "
            f"{batch_size * devices} (batch size {batch_size} on {devices} devices). Lower the batch size."
        )


class BatchDataModule(LightningDataModule):
    """Batches of images that are already decoded and split.

    Training batches are augmented once they are on the device. A LightningModule whose `views` attribute is 2 gets two
    augmented copies of each image, and by default the stronger, contrastive augmentation.

    Args:
        parts: The images of `train`, and of `val` and `test` if there are any.
        classes: The names of the network's outputs.
        batch_size: The number of samples in a batch on each device.
        augmentation: The augmentation of training batches.
        transform: A function of one training image, float (1, H, W) in [0, 1], to use instead of `augmentation`.
        balance: Show each class equally often in training, if their sizes differ.
        balance_sites: Within each class, show each site equally often.
        seed: The seed of the order of batches.
        sampled_slices: How many slices are sampled from each scan.
        val_batch_size: Another batch size for validation.

    Raises:
        ChestlabError: If both `augmentation` and `transform` are given.
    """

    def __init__(
        self,
        parts: dict[str, ImageSet],
        classes: Sequence[str],
        *,
        batch_size: int = 32,
        augmentation: Augmentation | None = None,
        transform: Transform | None = None,
        balance: bool = True,
        balance_sites: bool = False,
        seed: int = 0,
        sampled_slices: int = SAMPLED_SLICES,
        val_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.parts = parts
        self._classes = list(classes)
        self.batch_size, self.val_batch_size = batch_size, val_batch_size
        if augmentation and transform:
            raise ChestlabError("Give `augmentation` or `transform`, not both: a transform replaces the augmentation.")
        self.augmentation, self.transform = augmentation, transform
        self.balance, self.balance_sites = balance, balance_sites
        self.seed = seed
        self.sampled_slices = sampled_slices

    @property
    def classes(self) -> list[str]:
        """The name of each output that a network needs, in the order of the labels' numbers."""
        return self._classes

    def train_dataloader(self) -> DataLoader[Batch]:
        check_batch_fits(len(self.parts["train"]), self.batch_size, self.trainer.world_size if self.trainer else 1)
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Batch] | list[DataLoader[Batch]]:
        return self._loader("val") if "val" in self.parts else []

    def test_dataloader(self) -> DataLoader[Batch]:
        if "test" not in self.parts:
            raise ChestlabError("This DataModule has no test set, as unlabelled images are all for training.")
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Load the test set, or all images if they are unlabelled. Lightning divides them among the ranks itself."""
        return self._loader("test" if "test" in self.parts else "train", padded=False)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        image = batch.image.float().div_(255)
        if self.trainer is None or not self.trainer.training:
            return batch._replace(image=image)
        if self._is_contrastive:
            return batch._replace(image=self._augmented(image), second_view=self._augmented(image))
        return batch._replace(image=self._augmented(image.flatten(0, -4)).unflatten(0, image.shape[:-3]))

    def dataset(self, part: str) -> CachedDataset:
        """Return the dataset of `part`, which is `train`, `val` or `test`."""
        return CachedDataset(self.parts[part], self.classes, self.sampled_slices)

    def _augmented(self, images: torch.Tensor) -> torch.Tensor:
        if self.transform:  # one at a time, since torchvision's would draw once for a whole batch
            return torch.stack([self.transform(image) for image in images])
        return (self.augmentation or (ContrastiveAugmentation() if self._is_contrastive else Augmentation()))(images)

    @property
    def _is_contrastive(self) -> bool:
        return self.trainer is not None and getattr(self.trainer.lightning_module, "views", 1) == 2

    def _loader(self, part: str, padded: bool = True) -> DataLoader[Batch]:
        dataset, trainer = self.dataset(part), self.trainer
        training = padded and part == "train"
        # A DistributedSampler is used on one device too, because its order depends only on the seed and the epoch.
        # For evaluation it pads the ranks to equal length, and the repeats are dropped again by `Batch.sample`.
        options: dict[str, Any] = {
            "num_replicas": trainer.world_size if trainer else 1,
            "rank": trainer.global_rank if trainer else 0,
            "shuffle": training,
            "seed": self.seed,
            "drop_last": training,
        }
        sampler: DistributedSampler[int] = DistributedSampler(dataset, **options)
        learns_labels = training and not self._is_contrastive
        if learns_labels and (strata := strata_of(self.parts[part], self.balance, self.balance_sites)):
            sampler = BalancedSampler(*strata, **options)
        dataset.draws_from = sampler if training else None
        return PrefetchingLoader(
            dataset,
            batch_size=(part == "val" and self.val_batch_size) or self.batch_size,
            sampler=sampler if padded else None,
            collate_fn=_already_collated,  # type: ignore[arg-type]
            drop_last=training,
            pin_memory=trainer is not None and trainer.strategy.root_device.type == "cuda",
            generator=torch.Generator(),  # so that starting an epoch draws nothing from the global generator
        )


def _already_collated(batch: Batch) -> Batch:
    return batch
