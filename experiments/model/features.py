"""Computing the features of images, and caching them in memory while a command runs."""

import hashlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import pandas as pd
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.altering import Variation
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.batching import BATCH_SIZE, as_input
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.kept_maps import KeptMaps, image_digest
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.storage import fingerprint

_OnMaps = Callable[[torch.Tensor, Sequence[torch.Tensor]], None]  # takes whole images and their feature maps

_MOST_BYTES = 2**31
_SLICES_AT_ONCE = 10_000
_MOST_EXPLAINED = 10_000  # hashing more would be wasted, as their feature maps would not fit in memory


class FeatureStore:
    """Computes and caches features, so that folds with the same frozen network, and scoring, reuse them.

    Attributes:
        kept_maps: The feature maps of the images given to `will_explain`, as far as they have been computed.

    Args:
        cluster: The ranks that share the work.
        devices: How many GPUs or CPU cores this process uses, as for `Executor`.
    """

    def __init__(self, cluster: Cluster, devices: int | None = None) -> None:
        self.cluster, self.executor = cluster, Executor(cluster, devices)
        self._known: dict[str, tuple[pd.Index, np.ndarray]] = {}  # the least recently used entry comes first
        self.kept_maps, self._explained = KeptMaps(), set[str]()
        self._network: tuple[str, Network] | None = None

    def frozen_network(self, name: object, build: Callable[[], Network]) -> Network:
        """Return a copy of the network that `build` gives, which is called unless `name` was the latest asked for."""
        if self._network is None or self._network[0] != fingerprint(name):
            self._network = fingerprint(name), build()
        return deepcopy(self._network[1])

    def will_explain(self, images: ImageSet) -> None:
        """Keep the feature maps of `images` from now on, for Grad-CAM. A GPU computes them again instead."""
        if self.cluster.device.type == "cpu" and self.cluster.is_leader:
            self._explained.update(images.rows["id"][:_MOST_EXPLAINED])

    def on_this_rank(self) -> "FeatureStore":
        """Return a store with the same cached features, for work that this rank does without the others."""
        alone = FeatureStore(Cluster(self.cluster.device))
        alone._known, alone.kept_maps, alone._explained = dict(self._known), self.kept_maps, self._explained
        return alone

    def features(
        self,
        network: Network,
        mirror: bool,
        images: ImageSet,
        view: LungView | None = None,
        variation: Variation | None = None,
    ) -> np.ndarray:
        """Return the features of images or scans. All ranks must call this together.

        Args:
            network: The network that computes them.
            mirror: Average them with those of the mirror image.
            images: The samples. The slices of a scan are pooled if the network has a pooling layer.
            view: Crops each image to its lungs first.
            variation: Augments each image before that.

        Returns:
            A float32 array of shape (samples, features).
        """
        if images.slices is None or network.pooling is None:
            return self.of_images(network, mirror, images, view, variation)
        portion, pooled = images.rows["count"].cumsum() // _SLICES_AT_ONCE, list[torch.Tensor]()
        for scans in (images.where(portion == number) for number in portion.unique()):
            slices = torch.from_numpy(self.of_images(network, mirror, scans.single_images()[0], view, variation))
            with torch.no_grad():
                pooled += map(network.pooling.cpu(), slices.split(scans.rows["count"].tolist()))
        return torch.stack(pooled).numpy()

    def of_images(
        self,
        network: Network,
        mirror: bool,
        images: ImageSet,
        view: LungView | None = None,
        variation: Variation | None = None,
    ) -> np.ndarray:
        """Return the features of single images, without pooling. The arguments are those of `features`."""
        digest = extractor_digest(network, view)
        key = f"{digest} {mirror} {images.preprocessing} {images.altered} {variation}"
        ids, vectors = self._known.pop(key, (pd.Index([]), np.empty((0, network.num_features), np.float32)))
        if len(new := images.where(ids.get_indexer(images.rows["id"]) < 0)):
            extract = partial(_Extractor.forward, on_maps=None if variation else self._keeping(digest, new))
            (added,) = self.executor.apply(_Extractor(network, mirror, view), extract, new, variation or as_input)
            ids, vectors = ids.append(pd.Index(new.rows["id"])), np.concatenate([vectors, added])
        while self._known and vectors.nbytes + sum(one.nbytes for _, one in self._known.values()) > _MOST_BYTES:
            del self._known[next(iter(self._known))]
        if vectors.nbytes <= _MOST_BYTES:
            self._known[key] = ids, vectors
        return vectors[ids.get_indexer(images.rows["id"])]

    def _keeping(self, digest: str, images: ImageSet) -> _OnMaps | None:
        """Return what keeps the feature maps of those of `images` that will be explained, or None if none will."""
        places = np.flatnonzero(images.rows["id"].isin(self._explained))
        if not len(places) or self.kept_maps.is_full:
            return None
        batches = (images.pixels(places[start : start + BATCH_SIZE]) for start in range(0, len(places), BATCH_SIZE))
        wanted = {image_digest(image) for pixels in batches for image in as_input(pixels, self.cluster.device)}
        return partial(self.kept_maps.keep, digest, wanted=wanted)


class _Extractor(torch.nn.Module):
    """Crops and encodes images. It crops afresh, as `predict` does, because cached crops are rounded to 8 bits."""

    def __init__(self, network: Network, mirror: bool, view: LungView | None) -> None:
        super().__init__()
        self.network, self.mirror, self.view = network, mirror, view

    def forward(self, images: torch.Tensor, on_maps: _OnMaps | None) -> list[torch.Tensor]:
        framed = self.view(images)[0] if self.view else images
        maps = self.network.feature_maps(framed)
        if on_maps:
            on_maps(images, maps)
        return [self.network.features(framed, self.mirror, maps)]


def extractor_digest(network: Network, view: LungView | None) -> str:
    """Return a hash of all that decides the features of an image, when `network` sees it through `view`."""
    return f"{network_digest(network, leave_out=('pooling.', 'output.'))} {view and view_digest(view)}"


def view_digest(view: LungView) -> str:
    """Return a hash of the segmenter's weights and the framing in `view`."""
    return weights_digest(view, f"{view.framing} {view.finder.size}")


def network_digest(network: Network, leave_out: tuple[str, ...] = ()) -> str:
    """Return a hash of the architecture and weights of `network`, except those with a prefix in `leave_out`."""
    blueprint = Blueprint.of(network)
    shape = blueprint.model_dump(exclude={"num_classes"}) if blueprint else id(network)
    return weights_digest(network, str(shape), leave_out)


def weights_digest(module: torch.nn.Module, shape: str = "", leave_out: tuple[str, ...] = ()) -> str:
    """Return a hash of the text `shape` and the weights of `module`, except those with a prefix in `leave_out`."""
    digest = hashlib.sha256(shape.encode())
    for key, value in module.state_dict().items():
        if not key.startswith(leave_out):
            digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
