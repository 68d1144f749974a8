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
    """Images (B, 1, any, any) in [0, 1] -> the log odds of lung (B, 1, `size`, `size`)."""

    limits: Tensor  # of a plausible mask: the least area, the most area and the most doubt

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.unet = size, UNet()
        self.register_buffer("limits", torch.tensor([0.0, 1.0, torch.inf]))

    @classmethod
    def from_weights(cls, size: int, weights: Mapping[str, Tensor], prefix: str = "") -> Self:
        load_weights(finder := cls(size), weights, prefix)
        return finder.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.unet(images if images.shape[-1] == self.size else shrink(images, self.size))

    def is_implausible(self, log_odds: Tensor, strictly: bool = False) -> Tensor:
        """(B,): the mask is far smaller, larger or more doubtful than those of the pictures that it learnt from.

        `strictly` leaves no margin for doubt, and suits a verdict on many pictures.
        """
        area, doubt = area_and_doubt(log_odds)
        return (
            (area < self.limits[0])
            | (area > self.limits[1])
            | (doubt > self.limits[2] / (_DOUBT_MARGIN if strictly else 1))
        )

    def learn_limits(self, area: Tensor, doubt: Tensor) -> None:
        """From those of its answers on pictures that show lungs. The margins leave room for children and disease."""
        limits = (
            area.quantile(_RARE) / 2,
            (area.quantile(1 - _RARE) + 1.5) / 2.5,
            _DOUBT_MARGIN * doubt.quantile(1 - _RARE),
        )
        self.limits = torch.stack(limits).to(self.limits)


def area_and_doubt(log_odds: Tensor) -> tuple[Tensor, Tensor]:
    """Each (B,). Doubt is the undecided area over the root of the lungs' area: how broad the mask's outline is."""
    lung = log_odds.sigmoid()
    area = lung.mean(dim=(1, 2, 3))
    return area, (4 * lung * (1 - lung)).mean(dim=(1, 2, 3)) / (area + 1e-4).sqrt()
