"""Cropping and standardising a backbone's input. It is part of the network, so an exported model includes it."""

from pydantic import Field
from torch import Tensor

from chestlab.settings import Settings

_MEAN, _SPREAD = 0.45, 0.225  # ImageNet's, on average
_LEAST_SPREAD = 0.02  # or a blank image would be all noise


class View(Settings):
    """Crops and standardises images (B, 1, H, W) in [0, 1] when it is called on them. By default it changes nothing."""

    margin: float = Field(default=0, ge=0, le=0.25, description="The share cut off each edge, where markers lie")
    standardise: bool = Field(default=False, description="Give every image the same mean and standard deviation")

    def margin_pixels(self, size: int) -> int:
        """Return how many pixels are cut off each edge of an image whose side has `size` pixels."""
        return round(self.margin * size)

    def without_margin(self, images: Tensor) -> Tensor:
        """Return images (..., H, W) with the margin cut off each edge."""
        height, width = images.shape[-2:]
        top, left = self.margin_pixels(height), self.margin_pixels(width)
        return images[..., top : height - top, left : width - left]

    def __call__(self, images: Tensor) -> Tensor:
        images = self.without_margin(images)
        if not self.standardise:
            return images
        centred = images - images.mean(dim=(2, 3), keepdim=True)
        spread = centred.square().mean(dim=(2, 3), keepdim=True).clamp(min=_LEAST_SPREAD**2).sqrt()
        return centred * (_SPREAD / spread) + _MEAN
