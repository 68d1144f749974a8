"""Cropping and masking an image to its lungs, before a network sees it.

No step thresholds the mask, so the result changes smoothly with the image, and is the same on every device.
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
_LEAST_SIDE = 0.25  # of the image, so that the tip of a lung is not blown up
_MEAN, _SPREAD, _LEAST_SPREAD = 0.45, 0.17, 0.02


class Framing(Settings):
    """How an image is cut to its lungs, and the `size` in pixels of the result."""

    mode: Literal["crop", "mask"]  # both cut the image to the lungs' box, and `mask` blacks out the rest of the box
    standardise: bool  # the lungs get the same mean and spread in every image
    size: int = Field(ge=32, le=2048)


class LungView(nn.Module):
    """Finds the lungs, and cuts each image to them.

    Args:
        finder: A trained segmenter.
        framing: How to crop, mask and standardise.
    """

    def __init__(self, finder: LungFinder, framing: Framing) -> None:
        super().__init__()
        self.finder, self.framing = finder, framing

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the framed images (B, 1, size, size) and the finder's log odds, from images (B, 1, H, H) in [0, 1]."""
        log_odds = self.finder(images)
        lungs = _sharpened(log_odds)
        grid = _grid(*_box(lungs), self.framing.size)
        framed = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        if self.framing.standardise:
            framed = _standardised(framed, F.grid_sample(lungs, grid, align_corners=False))
        if self.framing.mode == "mask":
            framed = framed * F.grid_sample(_with_rim(lungs), grid, align_corners=False)
        return framed, log_odds

    def cut(self, masks: Tensor, log_odds: Tensor) -> Tensor:
        """Return the part of whole `masks` (B, C, H, W) that lies in the box of the lungs with these `log_odds`."""
        return F.grid_sample(masks, _grid(*_box(_sharpened(log_odds)), self.framing.size), align_corners=False)

    def put_back(self, maps: Tensor, log_odds: Tensor, size: int) -> Tensor:
        """Move maps of the framed images, such as Grad-CAM's, to their position in the whole images.

        Args:
            maps: (B, C, h, w).
            log_odds: What `forward` returned for these images.
            size: The side in pixels of the result.

        Returns:
            Maps (B, C, size, size) that are 0 outside the lungs' box and, with `mask`, wherever the image was black.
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
    """Its centre and half its sides, each (B, 2) across and down, from -1 to 1. Without lungs, the whole image."""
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


def _standardised(framed: Tensor, lungs: Tensor) -> Tensor:
    weight = (lungs + 1e-6) / (lungs + 1e-6).sum(dim=(2, 3), keepdim=True)
    centred = framed - (framed * weight).sum(dim=(2, 3), keepdim=True)
    spread = (centred.square() * weight).sum(dim=(2, 3), keepdim=True).clamp(min=_LEAST_SPREAD**2).sqrt()
    return (centred * (_SPREAD / spread) + _MEAN).clamp(0, 1)
