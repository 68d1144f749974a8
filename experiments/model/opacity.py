"""Marking an image whose lungs are far denser than those of the class that it was given.

A model that has never seen a whole lung filled with fluid has no reason to call it ill, and often calls it healthy.
The guard does not notice, since the image is an ordinary chest in every other way.
"""

import numpy as np
import torch
from torch import Tensor

from chestlab.lightning_modules.networks.shrinking import shrink

SIDE = 32
_ZONES = 3  # of each lung: upper, middle and lower
_PASSING = 0.99  # the limit accepts at least this fraction of each class's training images
_LOWEST_LIMIT = -0.25  # a zone that is darker than this holds air, however rare that is in the training set
_LEAST_SPREAD = 0.02


def lung_opacity(images: Tensor, lungs: Tensor) -> Tensor:
    """Measure how dense the densest zone of the lungs is.

    Args:
        images: (B, 1, size, size) in [0, 1].
        lungs: (B, 1, any, any), the share of each pixel that is lung.

    Returns:
        (B,): the zone's mean grey less the heart's, in standard deviations of the image. A clear lung gives about -1,
        and one that is as dense as the heart gives 0.
    """
    images, lungs = shrink(images, SIDE), shrink(lungs, SIDE)
    rows = lungs.sum(dim=3, keepdim=True)
    height = (rows.cumsum(dim=2) - rows / 2) / (rows.sum(dim=2, keepdim=True) + 1e-3)  # 0 at the apex, 1 at the base
    across = torch.arange(SIDE, device=images.device).view(1, 1, 1, -1)
    is_left = (across < _mean_within(across, lungs)).float()

    centres = torch.arange(_ZONES, device=images.device).view(1, -1, 1, 1) + 0.5
    # The fourth power leaves out the pixels on the outline, which are partly chest wall.
    zones = (1.5 - 2 * (height * _ZONES - centres).abs()).clamp(0, 1) * lungs**4
    densest = _mean_within(images, torch.cat([zones * is_left, zones * (1 - is_left)], dim=1)).amax(dim=1, keepdim=True)

    lung_before = lungs.cumsum(dim=3)
    between_lungs = lung_before.clamp(max=1) * (rows - lung_before).clamp(0, 1) * (1 - lungs)
    heart = _mean_within(images, between_lungs * (height > 0.5))
    spread = images.var(dim=(2, 3), keepdim=True, correction=0).sqrt().clamp(min=_LEAST_SPREAD)
    return ((densest - heart) / spread).flatten()


def opacity_limits(opacity: np.ndarray, answers: np.ndarray, count: int) -> list[float]:
    """Return the highest usual opacity for each of `count` answers, from training images and their right `answers`."""
    each = (opacity[answers == answer] for answer in range(count))
    return [max(float(np.quantile(one, _PASSING)), _LOWEST_LIMIT) if len(one) else _LOWEST_LIMIT for one in each]


def _mean_within(values: Tensor, region: Tensor) -> Tensor:
    return (values * region).sum(dim=(2, 3), keepdim=True) / region.sum(dim=(2, 3), keepdim=True).clamp(min=1e-3)
