"""Attention blocks. Each starts as the identity, so that pretrained features pass through it unharmed."""

import torch
from torch import Tensor, nn


def _gate(logits: Tensor) -> Tensor:
    return 2 * logits.sigmoid()  # 1 where the logit is 0


def _bottleneck(channels: int, reduction: int = 16) -> nn.Sequential:
    narrow = max(channels // reduction, 8)
    widen = nn.Linear(narrow, channels)
    nn.init.zeros_(widen.weight)
    nn.init.zeros_(widen.bias)
    return nn.Sequential(nn.Linear(channels, narrow), nn.ReLU(), widen)


class SqueezeExcite(nn.Module):
    """Squeeze-and-excitation (Hu et al. 2018): scales each channel of a feature map (B, `channels`, H, W)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mlp = _bottleneck(channels)

    def forward(self, x: Tensor) -> Tensor:
        return x * _gate(self.mlp(x.mean(dim=(2, 3))))[:, :, None, None]


class CBAM(nn.Module):
    """Channel and then spatial attention (Woo et al. 2018) on a feature map (B, `channels`, H, W)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mlp = _bottleneck(channels)
        self.spatial = nn.Conv2d(2, 1, kernel_size=7, padding=3, bias=False)
        nn.init.zeros_(self.spatial.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = x * _gate(self.mlp(x.mean(dim=(2, 3))) + self.mlp(x.amax(dim=(2, 3))))[:, :, None, None]
        return x * _gate(self.spatial(torch.stack([x.mean(dim=1), x.amax(dim=1)], dim=1)))
