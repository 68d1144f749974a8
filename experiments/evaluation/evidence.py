"""Measuring whether a model looks at the lungs and lesions, and how well baselines do without seeing into the lungs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image

from chestlab.datamodules.audit.shortcuts import Baseline, with_lung_masks
from chestlab.datamodules.cache.decoding import THUMBNAIL_SIZE
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.masks.finding import LESIONS, LUNGS, Mask, MaskKind, find_masks
from chestlab.datamodules.masks.reading import read_masks, resized
from chestlab.datamodules.readers.margins import Box
from chestlab.errors import ChestlabError, DataChangedError
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.shares import mean_interval, share_of
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.framing import framed
from chestlab.experiments.model.gradcam import Maps
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.sample_maps import maps_of_samples
from chestlab.experiments.model.segmenter import mask_at
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.storage import fingerprint
from chestlab.terminal import progress

_MOST_MAPS, _MOST_MAPS_OF_A_MEMBER = 100, 25
_HITS = ("peak_in_lesion", "lesion_map_peak_in_lesion")  # each is 0 or 1 for an image


class LungEvidence(NamedTuple):
    """What lung and lesion masks show about a model. It is empty if there are no masks.

    Attributes:
        baselines: Further shortcut baselines, which need lung masks.
        blocks: The `attention` and `lesions` fields of the results.
        notices: Messages about masks that could not be used.
    """

    baselines: dict[str, Baseline]
    blocks: dict[str, Any]
    notices: list[str]


def lung_evidence(
    images: ImageSet,
    predictions: BasePredictions,
    models: Sequence[Model],
    store: FeatureStore,
    is_member: bool = False,
) -> LungEvidence:
    """Compare Grad-CAM maps with lung and lesion masks on a sample of the test images.

    The lung masks come from the model's segmenter if it has one, and otherwise from the set. A scan is judged by its
    middle slice.

    Args:
        images: A set that includes the predicted images.
        predictions: The predictions, in the model's own classes.
        models: The model, or one model for each fold.
        store: Gives the device, and any feature maps that scoring has kept.
        is_member: Whether the model is one fold of an ensemble, which is judged on a smaller sample.
    """
    images, notices = images.where(images.rows["split"] != "unused"), list[str]()
    lungs = {} if models[0].views else _masks(images, LUNGS, notices)
    lesions = _masks(images, LESIONS, notices)
    baselines = {}
    if view := models[0].view_of(0):
        baselines = with_lung_masks(lambda some: _lungs_in_thumbnails(view, some))
    elif len(lungs) == len(images):
        baselines = with_lung_masks(lambda some: np.stack([lungs[one].small for one in some.rows["id"]]))

    ids, rows = predictions.column("id"), pd.Index(images.rows["id"]).get_indexer(predictions.column("id"))
    # By their hashes, which is a random order that is the same for every model.
    shuffled, most = np.argsort([fingerprint(one) for one in ids]), _MOST_MAPS_OF_A_MEMBER if is_member else _MOST_MAPS
    of_lungs = [place for place in shuffled if models[0].views or ids[place] in lungs][:most]
    of_lesions = [place for place in shuffled if ids[place] in lesions and lesions[ids[place]].small.any()][:most]
    places, measured, target = list(dict.fromkeys(of_lungs + of_lesions)), {}, models[0].target
    samples = pd.DataFrame(
        {
            "position": rows[places],
            "fold": 0 if predictions.fold is None else predictions.fold[places],
            "about": [target.explained(predictions.probability[one], predictions.predicted[one]) for one in places],
        },
        index=places,
    )
    for place, _, maps in progress(maps_of_samples(images, samples, models, store), "  Grad-CAM", len(places)):
        figures = _measure(maps, lungs.get(ids[place]), lesions.get(ids[place]) if place in of_lesions else None)
        measured[place] = figures | {"group": predictions.group[place]}
    table = pd.DataFrame.from_dict(measured, "index")
    blocks = {
        "attention": _means(table.loc[of_lungs], ["in_lungs", "lung_area"]),
        "lesions": _means(table.loc[of_lesions], [*_HITS, "chance", "chance_in_lungs"]),
    }
    return LungEvidence(baselines, blocks, notices)


def _lungs_in_thumbnails(view: LungView, images: ImageSet) -> np.ndarray:
    found = framed(view, replace(images, slices=None), Cluster(torch.device("cpu"))).sketches.of(images)
    masks = np.zeros_like(found)
    for mask, lungs, box in zip(masks, found, images.boxes, strict=True):
        inside_margins = box.cut(mask)
        inside_margins[:] = Image.fromarray(lungs).resize(inside_margins.shape[::-1], Image.Resampling.BILINEAR)
    return masks


class _Mask(NamedTuple):
    small: np.ndarray  # fits the image's thumbnail
    at: Callable[[int], np.ndarray]  # bool, at any size; fits the image's pixels, whose margins may be trimmed


def _masks(images: ImageSet, kind: MaskKind, notices: list[str]) -> dict[str, _Mask]:
    """Return the masks by image id. The run does not need them, so an unusable mask causes only a notice."""

    def reader(file: Mask, number: int, box: Box) -> Callable[[int], np.ndarray]:
        return lambda size: resized(box.cut(next(read_masks([file], [number]))), size) > 127

    try:
        found = find_masks(images.table, kind)
        images = images.where(images.rows["file"].isin(found))
        files, slices = [found[file] for file in images.rows["file"]], images.rows["slice"].tolist()
        small = (resized(mask, THUMBNAIL_SIZE) for mask in read_masks(files, slices))
        return dict(zip(images.rows["id"], map(_Mask, small, map(reader, files, slices, images.boxes)), strict=True))
    except DataChangedError:  # the results would depend on when the run came to read them
        raise
    except (ChestlabError, OSError) as error:
        notices.append(f"The set's masks are not used as evidence: {error}")
        return {}


def _measure(maps: Maps, lungs: _Mask | None, lesion: _Mask | None) -> dict[str, Any]:
    """Measure one image's Grad-CAM map. Areas and chance levels are fractions of what the network is shown."""
    heat, seen, size = maps.heats.mean(axis=0), maps.fields, len(maps.fields)
    inside = mask_at(maps.lungs[0], (size, size)) if len(maps.lungs) else lungs and lungs.at(size)
    figures = dict[str, Any]()
    if inside is not None and heat.any():
        figures |= {"in_lungs": heat[inside].sum() / heat.sum(), "lung_area": seen[inside].sum() / seen.sum()}
    if lesion:
        spot = lesion.at(size)
        figures["peak_in_lesion"] = float(heat.any() and spot.flat[heat.argmax()])
        if len(maps.lesions):
            figures["lesion_map_peak_in_lesion"] = float(spot.flat[maps.lesions[0].argmax()])
        figures["chance"] = seen[spot].sum() / seen.sum()
        figures["chance_in_lungs"] = spot[inside].mean() if inside is not None and inside.any() else np.nan
    return figures


def _means(table: pd.DataFrame, names: list[str]) -> dict[str, Any] | None:
    if names[0] not in table:
        return None
    table = table.dropna(subset=names[0])
    if not len(table):
        return None
    names = [name for name in names if name in table and table[name].notna().all()]
    group = pd.factorize(table["group"])[0]
    intervals = {name: mean_interval(table[name].to_numpy(), group) for name in names}
    intervals |= {name: share_of(table[name].to_numpy(), group >= 0, group).bounds() for name in names if name in _HITS}
    return {"n": len(table), **table[names].mean(), "intervals": intervals}
