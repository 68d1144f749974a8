"""The batches in which a network is given images."""

import numpy as np
import torch
from torch import Tensor

BATCH_SIZE = 32
_PIXELS_FOR_A_CORE = 4 * 224**2  # smaller batches reread the weights too often, and larger ones reuse no memory


def images_for_a_core(pixels_each: int) -> int:
    """Return how many images with `pixels_each` pixels make a good batch for one CPU core."""
    return max(1, _PIXELS_FOR_A_CORE // pixels_each)


def as_input(pixels: np.ndarray, device: torch.device) -> Tensor:
    """Convert uint8 `pixels` of shape (B, H, W) to floats in [0, 1] of shape (B, 1, H, W) on `device`."""
    return torch.tensor(pixels, device=device).unsqueeze(1).float().div_(255)
