"""What a network is shown of a picture once its lungs are found.

No step thresholds the mask, so the result changes smoothly with the picture, and is the same on every device.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.settings import Settings

_STRAY = 0.003  # the share of the mask that may lie beyond each side of its box
_ROOM = 1.1
_LEAST_SIDE = 0.25  # of the picture, so that the tip of a lung is not blown up
_MEAN, _SPREAD, _LEAST_SPREAD = 0.45, 0.17, 0.02


class Framing(Settings):
    mode: Literal["crop", "mask"]  # both cut the picture to the lungs' box, and `mask` blacks out the rest of the box
    standardise: bool  # the lungs get the same mean and spread in every picture
    size: int = Field(ge=32, le=2048)


class LungView(nn.Module):
    """Images (B, 1, any, any) in [0, 1] -> the pictures for a network, and the `finder`'s log odds."""

    def __init__(self, finder: LungFinder, framing: Framing) -> None:
        super().__init__()
        self.finder, self.framing = finder, framing

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        log_odds = self.finder(images)
        lungs = _sharpened(log_odds)
        grid = _grid(*_box(lungs), self.framing.size)
        pictures = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        if self.framing.standardise:
            pictures = _standardised(pictures, F.grid_sample(lungs, grid, align_corners=False))
        if self.framing.mode == "mask":
            pictures = pictures * F.grid_sample(_with_rim(lungs), grid, align_corners=False)
        return pictures, log_odds

    def put_back(self, maps: Tensor, log_odds: Tensor, size: int) -> Tensor:
        """Return maps (B, C, h, w) of the framed images at their place in whole images of `size`.

        They are 0 wherever the network saw nothing: around the box and, with `mask`, where it saw black.
        """
        lungs = _sharpened(log_odds)
        centre, reach = _box(lungs)
        maps = F.grid_sample(maps, _grid(-centre / reach, 1 / reach, size), align_corners=False)
        if self.framing.mode == "mask":
            return maps * (F.interpolate(_with_rim(lungs), size, mode="bilinear") > 0.5)
        return maps


def _sharpened(log_odds: Tensor) -> Tensor:
    return (2 * log_odds).sigmoid()


def _with_rim(lungs: Tensor) -> Tensor:
    """Lesions lie against the chest wall, so a little more than the lungs is kept."""
    return F.avg_pool2d(F.max_pool2d(lungs, 5, 1, 2), 3, 1, 1)


def _box(lungs: Tensor) -> tuple[Tensor, Tensor]:
    """Its centre and half its sides, each (B, 2) across and down, from -1 to 1. Without lungs, the whole picture."""
    mass = lungs[:, 0] + 1e-6
    lines = torch.stack([mass.sum(dim=1), mass.sum(dim=2)], dim=1)
    lines = lines / lines.sum(dim=2, keepdim=True)
    before = lines.cumsum(dim=2) - lines
    first, last = (((share - before) / lines).clamp(0, 1).mean(dim=2) * 2 - 1 for share in (_STRAY, 1 - _STRAY))
    return (first + last) / 2, ((last - first) * (_ROOM / 2)).clamp(min=_LEAST_SIDE)


def _grid(centre: Tensor, reach: Tensor, size: int) -> Tensor:
    steps = (2 * torch.arange(size, device=centre.device) + 1) / size - 1
    places = torch.stack([steps[None, :].expand(size, size), steps[:, None].expand(size, size)], dim=-1)
    return centre[:, None, None] + reach[:, None, None] * places


def _standardised(pictures: Tensor, lungs: Tensor) -> Tensor:
    weight = (lungs + 1e-6) / (lungs + 1e-6).sum(dim=(2, 3), keepdim=True)
    centred = pictures - (pictures * weight).sum(dim=(2, 3), keepdim=True)
    spread = (centred.square() * weight).sum(dim=(2, 3), keepdim=True).clamp(min=_LEAST_SPREAD**2).sqrt()
    return (centred * (_SPREAD / spread) + _MEAN).clamp(0, 1)
