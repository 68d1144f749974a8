"""The images of review.html: for each sample a grey JPEG, and two small overlays that the browser lays over it."""

import base64
import io
from collections.abc import Iterator, Sequence

import matplotlib
import numpy as np
import pandas as pd
import torch
from PIL import Image

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.batching import BATCH_SIZE
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.gradcam import grad_cams
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.scan_answers import answer_scan
from chestlab.terminal import progress

# The samples that most need a look are drawn large. These limits keep the page below about 150 MB.
_MOST_DRAWN = 25_000
MOST_LARGE = 1_500
_LARGE, _SMALL = (320, 80), (112, 28)  # the sides of an image and of its overlays
_LEVELS = 16

_STEPS = np.linspace(0, 1, _LEVELS)
_HEAT = np.column_stack([matplotlib.colormaps["turbo"](_STEPS)[:, :3], 0.6 * _STEPS])
_SHADE = np.column_stack([np.zeros((_LEVELS, 3)), 1 - _STEPS])


def draw_samples(
    images: ImageSet, samples: pd.DataFrame, models: Sequence[Model], device: torch.device
) -> dict[str, list[str]]:
    """Draw samples, each with what its model saw of it and where the evidence lies.

    Args:
        images: A set that holds the samples.
        samples: Their `id`, the `fold` of their model and the output that the map is `about`, in order of importance.
        models: The model of each fold, or the only one.
        device: Where the models run. They are on the CPU afterwards.

    Returns:
        By id, for as many as fit a page: the JPEG, the PNG that hides what was not seen, and the PNG of the map,
        each in base64, and then the path of the image or of a scan's deciding slice.
    """
    samples = samples[:_MOST_DRAWN].reset_index(drop=True)
    samples["position"] = pd.Index(images.rows["id"]).get_indexer(samples["id"])
    executor = Executor(Cluster(device))

    def each() -> Iterator[tuple[str, list[str]]]:
        for fold, own in samples.groupby("fold"):
            model = models[fold].to(device)
            for about, rows in own.groupby("about"):
                yield from _draw(model, images, rows, about, executor)
            model.cpu()

    return dict(progress(each(), "  Drawing the maps for review.html", len(samples)))


def deciding_slices(model: Model, pixels: np.ndarray, about: str, count: int) -> np.ndarray:
    """Return the indices of the `count` slices in a scan's `pixels` that most make `model` answer `about`."""
    executor = Executor(Cluster(next(model.parameters()).device))
    ((_, slices),) = model.encode_batches([(None, pixels)], executor)
    return answer_scan(model, slices, about).deciding(count)


def _draw(
    model: Model, images: ImageSet, rows: pd.DataFrame, about: str, executor: Executor
) -> Iterator[tuple[str, list[str]]]:
    def maps_of(model: Model, batch: torch.Tensor) -> list[torch.Tensor]:
        return list(map(torch.from_numpy, grad_cams(model, batch, about)))

    shown, places = images if images.slices is None else images.slices, rows["position"].to_numpy()
    if images.slices is not None:
        scans = images.rows[["first", "count"]].iloc[places].to_numpy()
        places = np.array(
            [first + deciding_slices(model, shown.pixels(slice(first, first + n)), about, 1)[0] for first, n in scans]
        )
    portions = (slice(start, start + BATCH_SIZE) for start in range(0, len(rows), BATCH_SIZE))
    batches = ((portion, shown.pixels(places[portion])) for portion in portions)
    for portion, maps in executor.stream(model, maps_of, batches):
        ids, paths = rows["id"].iloc[portion].items(), shown.rows["path"].iloc[places[portion]]
        arrays = shown.pixels(places[portion]), *(one.cpu().numpy() for one in maps)
        for (rank, name), path, grey, heats, field in zip(ids, paths, *arrays, strict=True):
            yield name, [*_pictures(grey, heats.mean(axis=0), field, is_large=rank < MOST_LARGE), path]


def _pictures(grey: np.ndarray, heat: np.ndarray, field: np.ndarray, is_large: bool) -> list[str]:
    side, overlay_side = (min(len(grey), one) for one in (_LARGE if is_large else _SMALL))
    image = Image.fromarray(grey).resize((side, side), Image.Resampling.BILINEAR)
    overlays = _overlay(field, _SHADE, overlay_side), _overlay(heat / max(heat.max(), 1e-20), _HEAT, overlay_side)
    return [_encoded(image, "JPEG", quality=75, optimize=True), *overlays]


def _overlay(values: np.ndarray, colours: np.ndarray, side: int) -> str:
    small = np.asarray(Image.fromarray(values).resize((side, side), Image.Resampling.BILINEAR))
    image = Image.fromarray(np.rint(small.clip(0, 1) * (_LEVELS - 1)).astype(np.uint8))
    image.putpalette(np.rint(colours * 255).astype(np.uint8).tobytes(), "RGBA")
    return _encoded(image, "PNG", bits=4)


def _encoded(image: Image.Image, form: str, **options: object) -> str:
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return base64.b64encode(buffer.getvalue()).decode()
