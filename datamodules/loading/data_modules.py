"""LightningDataModules that start from a path."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Self

import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.label_kinds import LabelScale
from chestlab.datamodules.layouts import Columns, Selection
from chestlab.datamodules.loading.augment import Augmentation
from chestlab.datamodules.loading.batches import BatchDataModule, Transform
from chestlab.datamodules.loading.lungs import LungCutter, before_cutting
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.samples import SPLITS, PatientIds, SampleTable
from chestlab.datamodules.scans import Level, load_at_level
from chestlab.datamodules.sets import Data, find_sets, find_sets_to_train_on
from chestlab.datamodules.skipped import Skipped
from chestlab.datamodules.splits.settings import SplitSettings
from chestlab.datamodules.splits.splitting import Split, make_split
from chestlab.errors import ChestlabError
from chestlab.terminal import notify
from chestlab.validation import validate


class ImageDataModule(BatchDataModule):
    """Any labelled data that chestlab recognises: class folders, a manifest or a public set.

    Creating it reads nothing. The files are listed when `table` or `classes` is first asked for, and `split` and
    `parts` are known after `setup`.

    Args:
        path: A folder, a CSV or xlsx manifest, a sets.yaml, or a list of these.
        image_size: The width and height that images are stretched to. By default it is `preprocessing`'s, 224.
        batch_size: The number of samples in a batch on each device.
        preprocessing: The CT window, the grey scale and the number of slices from a volume.
        split: How to divide the images. By default, each patient and each set of duplicates stays in one split.
        classes: The classes to use; by default all.
        mapping: For a label, its new name, or None to leave it out. `*` stands for every other label.
        columns: A manifest's headings, where they are not the usual ones.
        where: For a column of the manifest, the values whose rows are kept, with commas between them.
        patient_pattern: A regular expression for the patient id in a path.
        patient_ids: `per_site` if each site numbers its own patients, and `shared` if an id is one person everywhere.
        skip_bad: Leave out the rows and files that cannot be used. `skipped` lists them.
        target: `number` if each label is a number to predict, for a `Regressor`.
        findings: Whether an image can have several labels. By default it is inferred.
        uncertain: What a finding counts as where its cell says that the reader was not sure.
        level: `scan` makes a volume, a series or a patient's folder one sample, for a `Network` with `pooling`.
        lungs: Cut each image to its lungs: the folder of a run with a segmenter, or a `chestlab.Lungs`.
        augmentation: The augmentation of training batches. By default crops and flips, and stronger ones for MoCo.
        transform: A function of one training image, float (1, H, W) in [0, 1], to use instead of `augmentation`.
        balance: Show each class equally often in training, where their sizes differ.
        balance_sites: Within each class, show each site equally often.
        seed: The seed of the split and of the order of batches.
        cache: Where decoded images are kept; by default `CHESTLAB_CACHE`, or the user's cache folder.

    Raises:
        ChestlabError: If an option for selecting the data is invalid, or both `augmentation` and `transform` are given.
    """

    layout: ClassVar[str | None] = None
    labelled: ClassVar[bool] = True

    def __init__(
        self,
        path: Data,
        *,
        image_size: int | None = None,
        batch_size: int = 32,
        preprocessing: Preprocessing | None = None,
        split: SplitSettings | None = None,
        classes: Sequence[str] | None = None,
        mapping: Mapping[str, str | None] | None = None,
        columns: Columns | None = None,
        where: Mapping[str, str] | None = None,
        patient_pattern: str | None = None,
        patient_ids: PatientIds = "auto",
        skip_bad: bool = False,
        target: Literal["number", "classes"] | None = None,
        findings: bool | None = None,
        uncertain: Literal["unknown", "present", "absent"] = "unknown",
        level: Level = "image",
        lungs: str | PathLike[str] | LungCutter | None = None,
        augmentation: Augmentation | None = None,
        transform: Transform | None = None,
        balance: bool = True,
        balance_sites: bool = False,
        seed: int = 0,
        cache: Path | None = None,
    ) -> None:
        settings = {
            "classes": None if classes is None else list(classes),
            "map": dict(mapping or {}),
            "columns": columns or Columns(),
            "where": dict(where or {}),
            "patient_pattern": patient_pattern or None,
            "patient_ids": patient_ids,
            "skip_bad": skip_bad,
            "target": target,
            "findings": findings,
            "uncertain": uncertain,
        }
        self.path, self.selection = path, validate(Selection, settings)
        # `Lungs` is looked up by name, because it belongs to `experiments`, which this package must not import.
        self.lungs: LungCutter | None = (
            resolve_name("chestlab:Lungs")(lungs) if isinstance(lungs, str | PathLike) else lungs
        )
        super().__init__(
            {},
            [],
            batch_size=batch_size,
            augmentation=augmentation,
            transform=transform,
            balance=balance,
            balance_sites=balance_sites,
            seed=seed,
        )
        sized = {"image_size": image_size} if image_size else {}
        self.preprocessing = Preprocessing.model_validate(dict(preprocessing or Preprocessing()) | sized)
        self.split_settings = SplitSettings.model_validate(split or {})
        self.cache, self.level = cache, level
        self.split: Split | None = None
        self.whole_parts: dict[str, ImageSet] = {}  # `parts` before they are cut to the lungs
        # Plain data, so that checkpoints load with `weights_only`. No path is among them, as a path can name a patient.
        plain = {"preprocessing": self.preprocessing.model_dump(), "split": self.split_settings.model_dump()}
        self.save_hyperparameters(
            plain
            | {
                "batch_size": batch_size,
                "level": level,
                "balance": balance,
                "balance_sites": balance_sites,
                "seed": seed,
            }
        )

    @classmethod
    def from_parts(cls, parts: dict[str, ImageSet], classes: Sequence[str], **options: Any) -> Self:
        """Build a module from images that are already split. This is how a run keeps the test set from its stages.

        `parts`, `classes` and `options` are the arguments of `BatchDataModule`.
        """
        module = cls.__new__(cls)
        BatchDataModule.__init__(module, parts, classes, **options)
        module.table, module.preprocessing, module.split = parts["train"].table, parts["train"].preprocessing, None
        module.whole_parts, module.lungs = parts, None
        return module

    @cached_property
    def table(self) -> SampleTable:
        """The files with their labels and patients. No image is decoded.

        Raises:
            ChestlabError: If the data is missing, cannot be understood, or is not the set that this class is for.
        """
        if self.labelled:
            table = find_sets_to_train_on(self.path, self.selection)
        else:
            table = find_sets(self.path, self.selection, labelled=False)
        if self.layout not in (None, table.layout):
            raise ChestlabError(f"{self.path} is not {self.layout}, but {table.layout}. Use ImageDataModule for it.")
        return table

    @property
    def classes(self) -> list[str]:
        if self.labelled and not self._classes:
            self._classes = self.table.label_kind.outputs(sample.label for sample in self.table.samples)
        return self._classes

    @property
    def skipped(self) -> list[Skipped]:
        """What `skip_bad` left out, each with its reason. Unreadable files are among them after `setup`."""
        return (self.parts["train"] if self.parts else self.table).skipped

    @property
    def label_scale(self) -> LabelScale:
        """The mean and the standard deviation of the training labels, for a `Regressor`. This calls `setup`.

        Raises:
            ChestlabError: If the labels are not numbers.
        """
        self.setup()
        if not self.table.label_kind.are_numbers:
            raise ChestlabError('Only numbers have a scale. Build the DataModule with target="number".')
        return LabelScale.of(self.parts["train"].rows["label"].to_numpy(float))

    def prepare_data(self) -> None:
        if not self.parts:
            self._as_served(self._load())

    def setup(self, stage: str | None = None) -> None:
        if self.parts:
            return
        images = self._load()
        if self.labelled:
            self.split = make_split(images, self.split_settings, self.seed)
            images = self.split.images
        self.whole_parts, self.parts = self._parts_of(images), self._parts_of(self._as_served(images))
        for notice in self.table.notices + images.notices + (self.split.notices if self.split else []):
            notify(notice)

    def _load(self) -> ImageSet:
        reading = before_cutting(self.preprocessing) if self.lungs else self.preprocessing
        return load_at_level(self.table, reading, self.level, self.cache)

    def _parts_of(self, images: ImageSet) -> dict[str, ImageSet]:
        return (
            {name: images.where(images.rows["split"] == name) for name in SPLITS} if self.split else {"train": images}
        )

    def _as_served(self, images: ImageSet) -> ImageSet:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        return self.lungs.cut(images, self.preprocessing.image_size, device) if self.lungs else images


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
