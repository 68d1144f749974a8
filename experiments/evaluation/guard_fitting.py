"""Fitting the guard, which flags unfamiliar images, from the model's training images alone.

Mildly augmented copies stand for familiar images from another hospital, and corrupted copies for unfamiliar ones.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.guard import HIDDEN, SIDE, WIDTH, Guard, outline
from chestlab.lightning_modules.networks.shrinking import shrink

_MOST_EXAMPLES, _EXAMPLES_PER_IMAGE = 2000, 16
_PENALTY = 30
_PASSING = 0.98  # the guard must accept at least this fraction of the held-out images


def fit_guard(train: ImageSet, held_out: ImageSet | None = None) -> Guard:
    """Fit a guard, always with the same seed.

    Args:
        train: The images that count as familiar.
        held_out: The images on which its threshold is set. By default they are those of `train`.
    """
    guard, images = Guard(), _some_of(train)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        examples = images[torch.arange(np.clip(_EXAMPLES_PER_IMAGE * len(images), 256, _MOST_EXAMPLES)) % len(images)]
        alike, unlike = _outlines(_augmented(examples)), _outlines(_corrupted(_augmented(examples)))
        guard.mean = alike.mean(dim=0)
        guard.hidden_weights = torch.randn(WIDTH, HIDDEN) / (alike - guard.mean).square().sum(dim=1).mean().sqrt()
        guard.hidden_bias = torch.randn(HIDDEN) / 2
    variances, axes = torch.linalg.eigh(alike.double().T.cov())
    guard.whitening = (axes / (variances + variances.mean()).sqrt()).float()
    guard.whitening /= (guard.log_distance(alike).median() / 2).exp()  # a typical image's distance is then 1

    inputs, votes = guard.expand(torch.cat([alike, unlike])), torch.tensor([-1.0, 1.0]).repeat_interleave(len(alike))
    gram = (inputs.T @ inputs).double() + _PENALTY * torch.eye(inputs.shape[1])
    guard.output_weights = torch.linalg.solve(gram, (inputs.T @ votes).double()).float()
    guard.offset = guard(_some_of(held_out or train)).quantile(_PASSING).clamp(0, 0.9)
    return guard


def modalities_of(images: ImageSet) -> list[str]:
    """Return the modalities that the files of `images` state, or an empty list unless every file states one."""
    stated = set(images.rows["modality"])
    return [] if "" in stated else sorted(stated)


def _some_of(images: ImageSet) -> Tensor:
    images = images.single_images()[0]
    chosen = np.random.default_rng(0).permutation(len(images))[:_MOST_EXAMPLES]
    portions = np.array_split(chosen, len(chosen) // 64 + 1)
    return torch.cat([shrink(as_input(images.pixels(one), torch.device("cpu")), SIDE) for one in portions])


def _outlines(images: Tensor) -> Tensor:
    return torch.cat([outline(few) for few in images.split(64)])  # three times as fast, as they fit a core's cache


def _augmented(images: Tensor) -> Tensor:
    """Change the gamma and the framing at random. Half of the images also get black bars."""
    images = images.clamp(0, 1) ** _uniform(images, -0.7, 0.7).exp().view(-1, 1, 1, 1)
    images = _moved(images, (0.8, 1.05), 0.08, 0.1, "border")
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images, _moved(images, (1, 1.4), 0.25, 0, "zeros"))


def _corrupted(images: Tensor) -> Tensor:
    inverted, flipped, turned, tumbled, close, shifted, clouds, framed = images.tensor_split(8)
    return torch.cat(
        [
            1 - inverted,
            flipped.flip(2),
            *(half.rot90(turns, (2, 3)) for half, turns in zip(turned.tensor_split(2), (1, 3), strict=True)),
            1 - _moved(tumbled, (0.7, 1.4), 0.2, torch.pi, "zeros"),
            _moved(close, (0.2, 0.5), 0.6, torch.pi, "reflection"),
            *(few.roll(_far_shift(), (2, 3)) for few in shifted.tensor_split(30)),
            _clouds(clouds),
            _moved(_clouds(framed), (1, 1.3), 0.15, 0, "zeros"),
        ]
    )


def _far_shift() -> tuple[int, int]:
    return int(torch.randint(SIDE // 4, 3 * SIDE // 4, ())), int(torch.randint(SIDE, ()))


def _clouds(like: Tensor) -> Tensor:
    """Return noise at several scales, with roughly the spectrum of a photograph."""
    count = len(like)
    layers = (
        F.interpolate(torch.randn(count, 1, side, side), SIDE, mode="bicubic") * torch.rand(count, 1, 1, 1) / side**0.5
        for side in (2, 4, 8, 16, 32)
    )
    return (sum(layers) * _uniform(like, 1, 8).view(-1, 1, 1, 1)).sigmoid()


def _moved(images: Tensor, field: tuple[float, float], shift: float, angle: float, padding: str) -> Tensor:
    """Zoom, shift and rotate at random, and mirror half. `field` is the range of the visible fraction of each side."""
    wide, high, turn = _uniform(images, *field), _uniform(images, *field), _uniform(images, -angle, angle)
    mirror, (right, down) = _uniform(images, -1, 1).sign(), (_uniform(images, -shift, shift) for _ in range(2))
    rows = [mirror * wide * turn.cos(), -wide * turn.sin(), right, mirror * high * turn.sin(), high * turn.cos(), down]
    grid = F.affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def _uniform(like: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(len(like))
