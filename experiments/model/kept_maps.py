"""Keeping the feature maps of test images in memory, so that Grad-CAM need not run the backbones on them again."""

import hashlib
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from chestlab.lightning_modules.networks import Network

_MOST_BYTES = 2**30  # about 1,600 images for `robust`; the maps of further images are computed twice


class KeptMaps:
    """Feature maps on a CPU, where the backbones are most of the cost of a report.

    An image is recognised by its pixels, because an `Executor` hands out images without their ids. An `extractor` is
    the `extractor_digest` of the network and lung view that gave the maps.
    """

    def __init__(self) -> None:
        self._maps: dict[tuple[str, bytes], list[Tensor]] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._maps)

    @property
    def is_full(self) -> bool:
        """Whether the limit of memory is reached."""
        return self._bytes >= _MOST_BYTES

    def keep(self, extractor: str, images: Tensor, maps: Sequence[Tensor], wanted: Collection[bytes]) -> None:
        """Keep the `maps` of those whole `images` (B, 1, H, W) whose `image_digest` is among the `wanted`."""
        for place, digest in enumerate(map(image_digest, images)):
            if digest in wanted and not self.is_full:
                self._maps[extractor, digest] = own = [one[place].clone() for one in maps]
                self._bytes += sum(one.nbytes for one in own)

    def feature_maps(self, extractor: str, network: Network, images: Tensor, framed: Tensor) -> list[Tensor]:
        """Return `network.feature_maps(framed)`, computing only those that were not kept for the whole `images`."""
        each = [self._maps.get((extractor, image_digest(image))) for image in images]
        missing = [place for place, maps in enumerate(each) if maps is None]
        computed = zip(*(network.feature_maps(framed[missing]) if missing else []), strict=True)
        return [torch.stack(column) for column in zip(*(maps or next(computed) for maps in each), strict=True)]


def image_digest(image: Tensor) -> bytes:
    """Return a hash of an `image` (1, H, W) on the CPU."""
    return hashlib.sha256(image.contiguous().numpy().data).digest()
