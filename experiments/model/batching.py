"""The batches in which a network is given images."""

import numpy as np
import torch
from torch import Tensor

BATCH_SIZE = 32


def as_input(pixels: np.ndarray, device: torch.device) -> Tensor:
    """uint8 (B, H, W) -> float (B, 1, H, W) in [0, 1]."""
    return torch.tensor(pixels, device=device).unsqueeze(1).float().div_(255)
