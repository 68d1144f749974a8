"""LightningDataModules that start from a path."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import ClassVar

from chestlab.datamodules.augment import Augmentation
from chestlab.datamodules.batches import BatchDataModule
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts import Columns, choose_classes, find_samples
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.samples import SPLITS
from chestlab.datamodules.splits import Split, SplitSettings, make_split
from chestlab.errors import ChestlabError
from chestlab.terminal import notify


class ImageDataModule(BatchDataModule):
    """Any labelled data that chestlab recognises: class folders, a manifest or a public set.

    `table` and `classes` are known at once; `split` after `setup`.
    """

    layout: ClassVar[str | None] = None
    labelled: ClassVar[bool] = True

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        batch_size: int = 32,
        preprocessing: Preprocessing | None = None,
        split: SplitSettings | None = None,
        classes: Sequence[str] | None = None,
        columns: Columns | None = None,
        where: Mapping[str, str] | None = None,
        patient_pattern: str | None = None,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        cache: Path | None = None,
    ) -> None:
        table = find_samples(
            path, labelled=self.labelled, columns=columns, classes=classes, where=where, patient_pattern=patient_pattern
        )
        self.table = choose_classes(table, classes)
        if self.layout not in (None, self.table.layout):
            raise ChestlabError(f"{path} is not {self.layout}, but {self.table.layout}. Use ImageDataModule for it.")
        names = sorted({sample.label for sample in self.table.samples}) if self.labelled else []
        super().__init__({}, names, batch_size=batch_size, augmentation=augmentation, seed=seed)
        self.preprocessing = preprocessing or Preprocessing()
        self.split_settings = split or SplitSettings()
        self.cache = cache
        self.split: Split | None = None

    def prepare_data(self) -> None:
        if not self.parts:
            self._load()

    def setup(self, stage: str | None = None) -> None:
        if self.parts:
            return
        if self.labelled:
            self.split = make_split(self._load(), self.split_settings, self.seed)
            self.parts = {name: self.split.part(name) for name in SPLITS}
        else:
            self.parts = {"train": self._load()}
        for notice in self.table.notices + (self.split.notices if self.split else []):
            notify(notice)

    def _load(self) -> ImageSet:
        return load_images(self.table, self.preprocessing, self.cache)


class SarsCov2CTDataModule(ImageDataModule):
    """SARS-CoV-2 CT-scan. Patients are inferred from the files' numbers."""

    layout = "SARS-CoV-2 CT"


class CovidCTDataModule(ImageDataModule):
    """UCSD COVID-CT, with its official split and patient ids."""

    layout = "UCSD COVID-CT"


class RadiographyDataModule(ImageDataModule):
    """The COVID-19 Radiography Database, in any version. `lung_opacity` is used only if `classes` names it."""

    layout = "COVID-19 Radiography Database"


class LunaDataModule(ImageDataModule):
    """Unlabelled images, all for training: LUNA16 as downloaded, or any folder of slices or volumes."""

    labelled = False
