"""The guard, which flags images that are unlike a model's training data.

It looks at an image's coarse outline. The network's features would not do, because training makes them ignore whatever
does not separate the classes. The guard stores only averages and weights, and no image.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.lightning_modules.networks.shrinking import shrink

SIDE = 32
_DIRECTIONS, _CELLS, _COARSE = 8, 6, 8
WIDTH = _DIRECTIONS * _CELLS**2 + _COARSE**2
HIDDEN = 600
_LEAST_SPREAD = 0.02  # an image with a lower standard deviation counts as blank
_DISTANCE_WEIGHT = 0.5


class Guard(nn.Module):
    """Scores how unfamiliar images are. It maps (B, 1, size, size) in [0, 1] to (B,), and a score above 0 is flagged.

    The score has two parts. An ELM, trained to tell augmented training images from corrupted ones, catches known
    faults. The logarithm of a Mahalanobis distance catches images of kinds that the ELM never saw.
    """

    mean: Tensor
    whitening: Tensor
    hidden_weights: Tensor
    hidden_bias: Tensor
    output_weights: Tensor
    offset: Tensor

    def __init__(self) -> None:
        super().__init__()
        shapes = {
            "mean": (WIDTH,),
            "whitening": (WIDTH, WIDTH),
            "hidden_weights": (WIDTH, HIDDEN),
            "hidden_bias": (HIDDEN,),
            "output_weights": (HIDDEN + WIDTH + 1,),
            "offset": (),
        }
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def forward(self, images: Tensor) -> Tensor:
        small = shrink(images, SIDE)
        outlines = outline(small)
        score = self.expand(outlines) @ self.output_weights + _DISTANCE_WEIGHT * self.log_distance(outlines)
        return torch.where(_spread(small).flatten() < _LEAST_SPREAD, 1.0, score - self.offset)

    def expand(self, outlines: Tensor) -> Tensor:
        """Return the inputs of the ELM's output layer for `outlines`: hidden units, centred outlines and a constant."""
        centred = outlines - self.mean
        hidden = (centred @ self.hidden_weights + self.hidden_bias).relu()
        return torch.cat([hidden, centred, torch.ones_like(centred[:, :1])], dim=1)

    def log_distance(self, outlines: Tensor) -> Tensor:
        """Return the logarithm of the squared Mahalanobis distance of `outlines` from the training mean."""
        return ((outlines - self.mean) @ self.whitening).square().mean(dim=1).clamp(min=1e-6).log()


def outline(small: Tensor) -> Tensor:
    """Describe `small` images (B, 1, SIDE, SIDE) by their edge directions and coarse brightness, as (B, WIDTH)."""
    small = (small - small.mean(dim=(2, 3), keepdim=True)) / _spread(small).clamp(min=_LEAST_SPREAD)
    across, down = small[..., 1:-1, 2:] - small[..., 1:-1, :-2], small[..., 2:, 1:-1] - small[..., :-2, 1:-1]
    angles = (torch.arange(_DIRECTIONS, device=small.device) * (2 * torch.pi / _DIRECTIONS)).view(1, -1, 1, 1)
    along = (across * angles.cos() + down * angles.sin()) / ((across.square() + down.square()).sqrt() + 0.1)
    edges = F.avg_pool2d(along.relu() ** 3, (SIDE - 2) // _CELLS).sqrt()
    return torch.cat([2.5 * edges.flatten(1), 0.3 * F.avg_pool2d(small, SIDE // _COARSE).flatten(1)], dim=1)


def _spread(images: Tensor) -> Tensor:
    return (images - images.mean(dim=(2, 3), keepdim=True)).square().mean(dim=(2, 3), keepdim=True).sqrt()
