"""Drawing Grad-CAM and lesion maps over their images."""

from collections.abc import Iterable

import matplotlib
import numpy as np
from PIL import Image

from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.gradcam import Maps, grad_cams
from chestlab.experiments.model.model import Model


def explain(model: Model, pixels: np.ndarray, class_name: str) -> Image.Image:
    """Return the `overlays` of `model`'s evidence for `class_name` in uint8 images (n, H, W)."""
    maps = grad_cams(model, as_input(pixels, next(model.parameters()).device), class_name)
    return overlays(zip(pixels, maps.each(), strict=True))


def overlays(explained: Iterable[tuple[np.ndarray, Maps]]) -> Image.Image:
    """Draw a row for each pair of a uint8 image (H, W) and its own maps.

    A row has the image and then, for each backbone, what the network saw of it with Grad-CAM laid over that.
    The lesion map, if there is one, comes last.
    """
    rows = []
    for pixels, maps in explained:
        grey = np.repeat(pixels[..., None] / 255, 3, axis=2)
        seen = grey * maps.fields[..., None]
        rows.append(np.hstack([grey, *(_tinted(seen, heat) for heat in [*maps.heats, *maps.lesions])]))
    return Image.fromarray(np.rint(np.vstack(rows) * 255).astype(np.uint8))


def _tinted(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    opacity = 0.6 * heat[..., None]
    return (1 - opacity) * grey + opacity * matplotlib.colormaps["turbo"](heat)[..., :3]
