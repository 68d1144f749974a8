"""Grad-CAM for many images of a set, in batches on the run's device."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.batching import BATCH_SIZE
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.features import FeatureStore, extractor_digest
from chestlab.experiments.model.gradcam import GetFeatureMaps, Maps, grad_cams
from chestlab.experiments.model.kept_maps import KeptMaps
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.scan_answers import answer_scan


def maps_of_samples(
    images: ImageSet, samples: pd.DataFrame, models: Sequence[Model], store: FeatureStore
) -> Iterator[tuple[int, np.ndarray, Maps]]:
    """Explain each sample by the model that predicted it. This rank works alone.

    Args:
        images: A set that holds the samples.
        samples: Their `position` in `images`, the `fold` of their model, and the output that the map is `about`.
        models: The model of each fold, or the only one. They are on the CPU afterwards.
        store: Gives the device, and any feature maps that scoring has kept.

    Yields:
        A sample's index in `samples`, its uint8 pixels and its maps, in no particular order.
    """
    executor = Executor(Cluster(store.cluster.device))
    for fold, own in samples.groupby("fold"):
        model = models[fold]
        get_maps = _from_kept_maps(model, store.kept_maps) if store.kept_maps else None
        for about, rows in own.groupby("about"):
            compute = partial(_as_tensors, about, get_maps)
            for (index, pixels), outputs in executor.stream(model, compute, _batches(images, rows["position"])):
                yield from zip(index, pixels, Maps(*(one.cpu().numpy() for one in outputs)).each(), strict=True)
        model.cpu()


def with_deciding_slices(
    images: ImageSet, samples: pd.DataFrame, models: Sequence[Model], store: FeatureStore, count: int
) -> tuple[ImageSet, pd.DataFrame]:
    """Replace each scan among `samples` by the `count` slices that most make its model answer what it is `about`.

    The other arguments are those of `maps_of_samples`.

    Returns:
        A set of single images, and a row of `samples` for each slice with its `position` there. Samples that are
        single images already stay as they are.
    """
    if images.slices is None:
        return images, samples
    executor, positions = Executor(Cluster(store.cluster.device)), []
    for position, fold, about in samples[["position", "fold", "about"]].itertuples(index=False):
        first, length = images.rows[["first", "count"]].iloc[position]
        pixels = images.slices.pixels(slice(first, first + length))
        ((_, slices),) = models[fold].encode_batches([(None, pixels)], executor)
        positions.append(list(first + answer_scan(models[fold], slices, about).deciding(count)))
    return images.slices, samples.assign(position=positions).explode("position").astype({"position": int})


def _batches(images: ImageSet, positions: pd.Series) -> Iterator[tuple[tuple[pd.Index, np.ndarray], np.ndarray]]:
    """Yield batches for an executor. The tag holds the pixels too, so that they need not be read again for drawing."""
    for start in range(0, len(positions), BATCH_SIZE):
        batch = positions.iloc[start : start + BATCH_SIZE]
        pixels = images.pixels(batch.to_numpy())
        yield (batch.index, pixels), pixels


def _from_kept_maps(model: Model, kept: KeptMaps) -> GetFeatureMaps:
    digests = {one: extractor_digest(model.nodes[one].network, model.view_of(one)) for one in set(model.sources)}
    return lambda place, images, framed: kept.feature_maps(digests[place], model.nodes[place].network, images, framed)


def _as_tensors(about: str, get_maps: GetFeatureMaps | None, model: Model, images: Tensor) -> list[Tensor]:
    return list(map(torch.from_numpy, grad_cams(model, images, about, get_maps)))
