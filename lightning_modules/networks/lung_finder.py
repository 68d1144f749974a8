"""A trained segmenter, which also knows what its masks should look like."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from chestlab.lightning_modules.networks.shrinking import shrink
from chestlab.lightning_modules.networks.transfer import load_weights
from chestlab.lightning_modules.networks.unet import UNet

_RARE, _DOUBT_MARGIN = 0.01, 2


class LungFinder(nn.Module):
    """Segments the lungs: square images (B, 1, H, H) in [0, 1] -> log odds (B, 1, `size`, `size`).

    Args:
        size: The side in pixels to which images are resized, a multiple of 32.
    """

    limits: Tensor  # of a plausible mask: the least area, the most area and the most doubt

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.unet = size, UNet()
        self.register_buffer("limits", torch.tensor([0.0, 1.0, torch.inf]))

    @classmethod
    def from_weights(cls, size: int, weights: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Return a finder of `size` in eval mode, with the `weights` whose names start with `prefix`.

        Raises:
            ChestlabError: If a weight is missing or has another shape.
        """
        load_weights(finder := cls(size), weights, prefix)
        return finder.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.unet(images if images.shape[-1] == self.size else shrink(images, self.size))

    def is_implausible(self, log_odds: Tensor, strictly: bool = False) -> Tensor:
        """Return whether each mask (B,) is far smaller, larger or more uncertain than those of the training images.

        Args:
            log_odds: This module's output.
            strictly: Use a tighter limit on uncertainty, which suits a judgement of many images at once.
        """
        area, doubt = area_and_doubt(log_odds)
        return (
            (area < self.limits[0])
            | (area > self.limits[1])
            | (doubt > self.limits[2] / (_DOUBT_MARGIN if strictly else 1))
        )

    def learn_limits(self, area: Tensor, doubt: Tensor) -> None:
        """Set the limits of a plausible mask, from `area_and_doubt` of its masks for images that show lungs.

        The limits leave room for children's lungs and for disease.
        """
        limits = (
            area.quantile(_RARE) / 2,
            (area.quantile(1 - _RARE) + 1.5) / 2.5,
            _DOUBT_MARGIN * doubt.quantile(1 - _RARE),
        )
        self.limits = torch.stack(limits).to(self.limits)


def area_and_doubt(log_odds: Tensor) -> tuple[Tensor, Tensor]:
    """Return each mask's share of the image (B,) and its uncertainty (B,), from its log odds (B, 1, H, W).

    The uncertainty is the undecided area over the square root of the lungs' area: the width of the mask's outline.
    """
    lung = log_odds.sigmoid()
    area = lung.mean(dim=(1, 2, 3))
    return area, (4 * lung * (1 - lung)).mean(dim=(1, 2, 3)) / (area + 1e-4).sqrt()
