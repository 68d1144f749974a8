"""Resizing square images with operations that ONNX can export."""

import torch
from torch import Tensor


def shrink(images: Tensor, side: int) -> Tensor:
    """Return square images (..., H, H) resized to (..., side, side) by area averaging.

    It uses two matrix products, because ONNX has no pooling for sizes that do not divide.
    """
    size = images.shape[-1]
    ends = torch.arange(side + 1, device=images.device)[:, None] * (size / side)
    covered = (ends - torch.arange(size, device=images.device)).clamp(0, 1)
    weights = (covered[1:] - covered[:-1]) * (side / size)
    return weights @ images @ weights.T
