"""A small U-Net (Ronneberger et al. 2015) that finds the lungs."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_WIDTHS = (16, 32, 48, 64, 96)
SIZE_STEP = 2 ** len(_WIDTHS)
_LEAST_SPREAD = 0.02


class UNet(nn.Module):
    """Images (B, 1, size, size) in [0, 1] -> the log odds of lung, in the same shape. `size` is a multiple of 32.

    It works at half the size and below, where it costs a small share of any classifier. Lungs have smooth outlines, so
    little is lost by enlarging its answer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(_layer(inputs, outputs, stride=2), _layer(outputs, outputs))
            for inputs, outputs in pairwise((1, *_WIDTHS))
        )
        self.narrow = nn.ModuleList(nn.Conv2d(wide, narrow, 1) for wide, narrow in pairwise(_WIDTHS[::-1]))
        self.up = nn.ModuleList(_layer(width, width) for width in _WIDTHS[-2::-1])
        self.output = nn.Conv2d(_WIDTHS[0], 1, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        centred = images - images.mean(dim=(2, 3), keepdim=True)
        spread = centred.square().mean(dim=(2, 3), keepdim=True).clamp(min=_LEAST_SPREAD**2).sqrt()
        maps, skipped = (centred / spread).contiguous(memory_format=torch.channels_last), []
        for level in self.down:
            skipped.append(maps := level(maps))
        for narrow, layer, skip in zip(self.narrow, self.up, skipped[-2::-1], strict=True):
            maps = layer(F.interpolate(narrow(maps), scale_factor=2.0) + skip)
        return F.interpolate(self.output(maps).float(), scale_factor=2.0, mode="bilinear")


def _layer(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
