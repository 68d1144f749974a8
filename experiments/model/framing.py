"""A set's pictures as a `LungView` frames them. They are made once, and kept in the cache."""

import numpy as np
import torch
from torch import Tensor

from chestlab.datamodules.cache.decoding import THUMBNAIL_SIZE
from chestlab.datamodules.cache.derived import Derived, derive_once
from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.features import view_digest
from chestlab.experiments.model.precision import full_float32
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.lightning_modules.networks.shrinking import shrink

_VERSION = 1  # raise it when a view gives other pixels


def framed(view: LungView, images: ImageSet, cluster: Cluster) -> Derived:
    """The sketches are the masks, and the flags mark the implausible ones. All ranks call this together."""

    @torch.no_grad()
    def derive(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with full_float32():
            pictures, log_odds = view(as_input(pixels, cluster.device))
        masks = shrink((log_odds > 0).float(), THUMBNAIL_SIZE)
        return _as_bytes(pictures), _as_bytes(masks), view.finder.is_implausible(log_odds).cpu().numpy()

    view.to(cluster.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    return cluster.everywhere(
        lambda: derive_once(images, f"{_VERSION} {view_digest(view)}", view.framing.size, derive, "  Finding the lungs")
    )


def _as_bytes(images: Tensor) -> np.ndarray:
    return (images[:, 0] * 255).round().byte().cpu().numpy()
