"""Running a network over many pictures."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.prefetch import one_ahead
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.precision import full_float32
from chestlab.terminal import progress

BATCH_SIZE = 32


def as_input(pixels: np.ndarray, device: torch.device) -> Tensor:
    """uint8 (B, H, W) -> float (B, 1, H, W) in [0, 1]."""
    return torch.tensor(pixels, device=device).unsqueeze(1).float().div_(255)


def apply_to_images(
    module: nn.Module, compute: Callable[[Tensor], Sequence[Tensor]], images: ImageSet, cluster: Cluster
) -> list[np.ndarray]:
    """`compute`'s outputs for all `images`, each once and in order, on every rank.

    Whole batches are dealt to the ranks, so the result does not depend on their number. It runs in float32, as
    `predict` does.
    """
    module.to(cluster.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    starts = range(0, len(images), BATCH_SIZE)
    own = {}
    share = starts[cluster.rank :: cluster.size]
    batches = one_ahead((start, images.pixels(slice(start, start + BATCH_SIZE))) for start in share)
    with torch.no_grad(), full_float32():
        for start, pixels in progress(batches, "  Running the network", len(share)):
            batch = as_input(pixels, cluster.device)
            own[start] = [output.cpu().numpy() for output in compute(batch)]
    by_start = {start: outputs for done in cluster.gather(own) for start, outputs in done.items()}
    return [np.concatenate(column) for column in zip(*(by_start[start] for start in starts), strict=True)]
