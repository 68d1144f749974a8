"""The batches in which a network is given images."""

import numpy as np
import torch
from torch import Tensor

BATCH_SIZE = 32


def as_input(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Convert uint8 `pixels` of shape (B, H, W) to floats in [0, 1] of shape (B, 1, H, W) on `device`."""
    return torch.tensor(pixels, device=device).unsqueeze(1).float().div_(255)
