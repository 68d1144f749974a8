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
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.features import view_digest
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
    executor, name = Executor(Cluster(cluster.device)), f"{_VERSION} {view_digest(view)}"

    def derive(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        ((_, (cropped, masks, flags)),) = executor.stream(view, _frame, [(None, pixels)])
        return cropped.cpu().numpy(), masks.cpu().numpy(), flags.cpu().numpy()

    def cached(some: ImageSet) -> Derived:
        return derive_once(some, name, view.framing.size, derive, "  Finding the lungs")

    # Ranks that share a cache each fill in a part of it. The result is held, or the cache might evict that part.
    share = _share_of_this_rank(images, cluster)
    own = cluster.everywhere(lambda: cached(share) if len(share) else None)
    return own if own is not None and cluster.size == 1 else cluster.everywhere(lambda: cached(images))


def _share_of_this_rank(images: ImageSet, cluster: Cluster) -> ImageSet:
    """Two caches that are mistaken for one cost only time, since each rank then frames what it still misses."""
    caches = cluster.gather((str(images.cache.resolve()), images.cache.exists() and images.cache.stat().st_ino))
    sharing = [rank for rank, cache in enumerate(caches) if cache == caches[cluster.rank]]
    is_own = np.arange(len(images)) % len(sharing) == sharing.index(cluster.rank)
    return images if is_own.all() else images.where(is_own)


def _frame(view: LungView, images: Tensor) -> list[Tensor]:
    cropped, log_odds = view(images)
    masks = shrink((log_odds > 0).float(), THUMBNAIL_SIZE)
    return [_as_bytes(cropped), _as_bytes(masks), view.finder.is_implausible(log_odds)]


def _as_bytes(images: Tensor) -> Tensor:
    return (images[:, 0] * 255).round().byte()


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
