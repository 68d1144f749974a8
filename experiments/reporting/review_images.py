"""The images of review.html: for each sample a grey JPEG, and two small overlays that the browser lays over it."""

import base64
import io
from collections.abc import Sequence

import matplotlib
import numpy as np
import pandas as pd
from PIL import Image

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.sample_maps import maps_of_samples, with_deciding_slices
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
    images: ImageSet, samples: pd.DataFrame, models: Sequence[Model], store: FeatureStore
) -> dict[str, list[str]]:
    """Draw samples, each with what its model saw of it and where the evidence lies.

    Args:
        images: A set that holds the samples.
        samples: Their `id`, the `fold` of their model and the output that the map is `about`, in order of importance.
        models: The model of each fold, or the only one.
        store: Gives the device, and any feature maps that scoring has kept.

    Returns:
        By id, for as many as fit a page: the JPEG, the PNG that hides what was not seen, and the PNG of the map,
        each in base64, and then the path of the image or of a scan's deciding slice.
    """
    samples = samples[:_MOST_DRAWN].reset_index(drop=True)
    samples["position"] = pd.Index(images.rows["id"]).get_indexer(samples["id"])
    shown, samples = with_deciding_slices(images, samples, models, store, count=1)
    ids, paths = samples["id"].to_numpy(), shown.rows["path"].to_numpy()[samples["position"]]
    explained = maps_of_samples(shown, samples, models, store)
    return {
        ids[rank]: [*_pictures(grey, maps.heats.mean(axis=0), maps.fields, is_large=rank < MOST_LARGE), paths[rank]]
        for rank, grey, maps in progress(explained, "  Drawing the maps for review.html", len(samples))
    }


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
