"""What the data layer knows of cutting images to their lungs. The segmenter that does it is `chestlab.Lungs`."""

from typing import TYPE_CHECKING, Protocol

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.readers.picture import MAX_IMAGE_SIZE

if TYPE_CHECKING:
    import torch

_ZOOM, _LEAST_SIZE = 1.5, 128


class LungCutter(Protocol):
    def cut(self, images: ImageSet, size: int, device: "torch.device") -> ImageSet:
        """Return `images` with their lungs in place of their pixels, at `size`."""


def before_cutting(preprocessing: Preprocessing, enlarge: bool = True) -> Preprocessing:
    """Return how to read images for a segmenter. They are enlarged so that the lungs cut from them have full detail."""
    size = max(round(preprocessing.image_size * (_ZOOM if enlarge else 1)), _LEAST_SIZE)
    return preprocessing.model_copy(update={"image_size": min(size, MAX_IMAGE_SIZE)})
