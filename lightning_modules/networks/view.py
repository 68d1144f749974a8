"""What a backbone is shown of a picture. It is part of the network, so that an exported model includes it."""

from pydantic import Field
from torch import Tensor

from chestlab.settings import Settings

_MEAN, _SPREAD = 0.45, 0.225  # ImageNet's, on average
_LEAST_SPREAD = 0.02  # or a blank picture would be all noise


class View(Settings):
    """Call it on images (B, 1, H, W) in [0, 1]."""

    margin: float = Field(default=0, ge=0, le=0.25, description="The share cut off each edge, where markers lie")
    standardise: bool = Field(default=False, description="Give every picture the same mean and spread")

    def margin_pixels(self, size: int) -> int:
        return round(self.margin * size)

    def without_margin(self, images: Tensor) -> Tensor:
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
