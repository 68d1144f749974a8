"""Files -> samples -> splits -> batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chestlab.datamodules.augment import Augmentation as Augmentation
    from chestlab.datamodules.batch import Batch as Batch
    from chestlab.datamodules.datasets import CovidCTDataModule as CovidCTDataModule
    from chestlab.datamodules.datasets import ImageDataModule as ImageDataModule
    from chestlab.datamodules.datasets import LunaDataModule as LunaDataModule
    from chestlab.datamodules.datasets import RadiographyDataModule as RadiographyDataModule
    from chestlab.datamodules.datasets import SarsCov2CTDataModule as SarsCov2CTDataModule
    from chestlab.datamodules.layouts import Columns as Columns
    from chestlab.datamodules.readers import Preprocessing as Preprocessing
    from chestlab.datamodules.readers import read_image as read_image
    from chestlab.datamodules.readers.margins import trim_margins as trim_margins
    from chestlab.datamodules.splits import SplitSettings as SplitSettings

# Imported on first use, so that reading or auditing images does not wait for torch.
_MODULES = {
    "Augmentation": "augment",
    "Batch": "batch",
    "Columns": "layouts",
    "CovidCTDataModule": "datasets",
    "ImageDataModule": "datasets",
    "LunaDataModule": "datasets",
    "Preprocessing": "readers",
    "RadiographyDataModule": "datasets",
    "SarsCov2CTDataModule": "datasets",
    "SplitSettings": "splits",
    "read_image": "readers",
    "trim_margins": "readers.margins",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
