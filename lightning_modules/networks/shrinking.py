"""Resizing square pictures in a way that ONNX can follow."""

import torch
from torch import Tensor


def shrink(images: Tensor, side: int) -> Tensor:
    """Averaging by area, as two products: ONNX has no pooling for sizes that do not divide."""
    size = images.shape[-1]
    ends = torch.arange(side + 1, device=images.device)[:, None] * (size / side)
    covered = (ends - torch.arange(size, device=images.device)).clamp(0, 1)
    weights = (covered[1:] - covered[:-1]) * (side / size)
    return weights @ images @ weights.T
