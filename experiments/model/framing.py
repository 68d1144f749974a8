"""Cropping a set's images to the lungs once, and caching the result."""

import numpy as np
import torch
from torch import Tensor

from chestlab.datamodules.cache.decoding import THUMBNAIL_SIZE
from chestlab.datamodules.cache.derived import Derived, derive_once
from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.features import view_digest
from chestlab.experiments.model.precision import full_float32
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.lightning_modules.networks.shrinking import shrink

_VERSION = 1  # raise it when a view gives other pixels
_TRIED = 64
_MOST_IMPLAUSIBLE = 0.7  # many slices of a scan show no lungs


def framed(view: LungView, images: ImageSet, cluster: Cluster) -> Derived:
    """Crop images to their lungs, or read the crops from the cache. All ranks must call this together.

    Args:
        view: The segmenter and the framing.
        images: The whole images.
        cluster: The ranks, with the device to compute on.

    Returns:
        The cropped images. Its `sketches` are the lung masks, and its flags mark the implausible masks.
    """

    @torch.no_grad()
    def derive(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        with full_float32():
            cropped, log_odds = view(as_input(pixels, cluster.device))
        masks = shrink((log_odds > 0).float(), THUMBNAIL_SIZE)
        return _as_bytes(cropped), _as_bytes(masks), view.finder.is_implausible(log_odds).cpu().numpy()

    view.to(cluster.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    return cluster.everywhere(
        lambda: derive_once(images, f"{_VERSION} {view_digest(view)}", view.framing.size, derive, "  Finding the lungs")
    )


def _as_bytes(images: Tensor) -> np.ndarray:
    return (images[:, 0] * 255).round().byte().cpu().numpy()


@torch.no_grad()
def check_fits(finder: LungFinder, images: ImageSet) -> None:
    """Try the segmenter `finder` on a sample of `images`.

    Raises:
        ChestlabError: If it finds no plausible lungs in most of them.
    """
    some = as_input(images.pixels(np.random.default_rng(0).permutation(len(images))[:_TRIED]), torch.device("cpu"))
    if (share := finder.is_implausible(finder(some), strictly=True).float().mean()) > _MOST_IMPLAUSIBLE:
        raise ChestlabError(
            f"The segmenter finds no plausible lungs in {share:.0%} of the images of {images.table.name} that it "
            "tried. It must have learnt from the same kind, CT or X-ray, the same way up. "
            "Choose another --mask-data, or other `lungs` for a DataModule."
        )
