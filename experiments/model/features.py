"""Computing the features of images, and caching them in memory while a command runs."""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.altering import Variation
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.executor import Executor
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.storage import fingerprint

T = TypeVar("T")

_MOST_BYTES = 2**31
_SLICES_AT_ONCE = 10_000


class FeatureStore:
    """Computes and caches features, so that folds with the same frozen network, and scoring, reuse them.

    Args:
        cluster: The ranks that share the work.
        devices: How many GPUs or CPU cores this process uses, as for `Executor`.
    """

    def __init__(self, cluster: Cluster, devices: int | None = None) -> None:
        self.cluster, self.executor = cluster, Executor(cluster, devices)
        self._known: dict[str, tuple[pd.Index, np.ndarray]] = {}  # the least recently used entry comes first
        self._results: dict[str, Any] = {}
        self._network: tuple[str, Network] | None = None

    def frozen_network(self, name: object, build: Callable[[], Network]) -> Network:
        """Return a copy of the network that `build` gives, which is called unless `name` was the latest asked for."""
        if self._network is None or self._network[0] != fingerprint(name):
            self._network = fingerprint(name), build()
        return deepcopy(self._network[1])

    def once(self, name: object, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which is called only the first time that `name` is asked for.

        It is for small results that folds would compute again. `name` is anything that JSON can hold.
        """
        if (key := fingerprint(name)) not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def on_this_rank(self) -> "FeatureStore":
        """Return a store with the same cached features, for work that this rank does without the others."""
        alone = FeatureStore(Cluster(self.cluster.device))
        alone._known, alone._results = dict(self._known), self._results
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
        key = f"{network_digest(network, leave_out=('pooling.', 'output.'))} {mirror} {images.preprocessing}"
        key += f"{images.altered} {view and view_digest(view)} {variation}"
        ids, vectors = self._known.pop(key, (pd.Index([]), np.empty((0, network.num_features), np.float32)))
        if len(new := images.where(ids.get_indexer(images.rows["id"]) < 0)):
            extractor = _Extractor(network, mirror, view)
            (added,) = self.executor.apply(extractor, _Extractor.forward, new, variation or as_input)
            ids, vectors = ids.append(pd.Index(new.rows["id"])), np.concatenate([vectors, added])
        while self._known and vectors.nbytes + sum(one.nbytes for _, one in self._known.values()) > _MOST_BYTES:
            del self._known[next(iter(self._known))]
        if vectors.nbytes <= _MOST_BYTES:
            self._known[key] = ids, vectors
        return vectors[ids.get_indexer(images.rows["id"])]


class _Extractor(torch.nn.Module):
    """Crops and encodes images. It crops afresh, as `predict` does, because cached crops are rounded to 8 bits."""

    def __init__(self, network: Network, mirror: bool, view: LungView | None) -> None:
        super().__init__()
        self.network, self.mirror, self.view = network, mirror, view

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return [self.network.features(self.view(images)[0] if self.view else images, self.mirror)]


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
