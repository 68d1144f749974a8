"""The interface for cropping images to their lungs. `chestlab.Lungs` implements it with a trained segmenter."""

from typing import TYPE_CHECKING, Protocol

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.readers.decoded_image import MAX_IMAGE_SIZE

if TYPE_CHECKING:
    import torch

_ZOOM, _LEAST_SIZE = 1.5, 128


class LungCutter(Protocol):
    """Anything that can crop a set's images to their lungs."""

    def cut(self, images: ImageSet, size: int, device: "torch.device") -> ImageSet:
        """Return `images` cropped to their lungs and resized to `size`, computing on `device`."""


def before_cutting(preprocessing: Preprocessing, enlarge: bool = True) -> Preprocessing:
    """Return `preprocessing` with the image size at which a segmenter's input is read.

    With `enlarge` it is half as large again, so that the lungs cut from an image still have full detail.
    """
    size = max(round(preprocessing.image_size * (_ZOOM if enlarge else 1)), _LEAST_SIZE)
    return preprocessing.model_copy(update={"image_size": min(size, MAX_IMAGE_SIZE)})
