"""Grad-CAM (Selvaraju et al. 2017): where the evidence for a class lies."""

from collections.abc import Callable

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.model import Model


def grad_cam(model: Model, image: Tensor, class_name: str) -> list[tuple[str, np.ndarray]]:
    """For each backbone of the node that finally chooses `class_name`: its name, and a map (H, W) in [0, 1].

    `image` is (1, H, W). An ensemble's map is the mean of its members'. Gradients come from the network's own output
    where it has one, because an ELM's are flat and erratic around confident answers.
    """
    decisions, place = model.target.tree.decisions, _deciding(model, class_name)
    places, choice = range(place, len(model.nodes), len(decisions)), decisions[place].choices.index(class_name)
    heats = np.mean([_maps(model, one, image, choice) for one in places], axis=0)
    names = backbones_deciding(model, class_name)
    return [(name, heat / max(heat.max(), 1e-20)) for name, heat in zip(names, heats, strict=True)]


def field_of_view(model: Model, image: Tensor) -> np.ndarray:
    """Return (H, W) in [0, 1]: the part of `image` that some network of the model is shown."""
    whole = torch.ones(1, 1, 1, 1, device=image.device)
    fields = [_shown(model, place, image)[1](whole) for place in dict.fromkeys(model.sources)]
    return torch.stack(fields).amax(dim=0).cpu().numpy()


def _maps(model: Model, place: int, image: Tensor, choice: int) -> list[np.ndarray]:
    node, (picture, put_back) = model.nodes[place], _shown(model, place, image)
    with torch.no_grad():
        maps = node.network.feature_maps(picture)
    with torch.enable_grad():
        logits = node.decide_without_head(node.network.embed([one.requires_grad_() for one in maps], picture))[0]
        gradients = torch.autograd.grad(model.target.evidence(logits, choice), maps)
    result = []
    for activation, gradient in zip(maps, gradients, strict=True):
        weighted = gradient.mean(dim=(2, 3), keepdim=True) * activation.detach()
        evidence = put_back(weighted.sum(dim=1, keepdim=True).relu())
        result.append((evidence / evidence.max().clamp(min=1e-20)).cpu().numpy())
    return result


@torch.no_grad()
def _shown(model: Model, place: int, image: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """What a node's network is given, and the way from one of its maps (1, 1, h, w) to a map of `image`."""
    view = model.view_of(place)
    picture, log_odds = view(image[None]) if view else (image[None], image)
    size = picture.shape[-1]
    unseen = model.nodes[place].card.network.view.margin_pixels(size)

    def put_back(small: Tensor) -> Tensor:
        large = F.pad(F.interpolate(small, size - 2 * unseen, mode="bilinear"), [unseen] * 4)
        return (view.put_back(large, log_odds, image.shape[-1]) if view else large)[0, 0]

    return picture, put_back


def explain(model: Model, pixels: np.ndarray, class_name: str) -> Image.Image:
    """Draw the evidence for `class_name` in uint8 images (n, H, W), with a row for each image.

    A row has the image and then, for each backbone, what the network saw of it with Grad-CAM laid over that.
    """
    rows = []
    for one, image in zip(pixels, as_input(pixels, next(model.parameters()).device), strict=True):
        grey = np.repeat(one[..., None] / 255, 3, axis=2)
        seen = grey * field_of_view(model, image)[..., None]
        rows.append(np.hstack([grey, *(_tinted(seen, heat) for _, heat in grad_cam(model, image, class_name))]))
    return Image.fromarray(np.rint(np.vstack(rows) * 255).astype(np.uint8))


def backbones_deciding(model: Model, class_name: str) -> list[str]:
    """Return the names of the backbones that `grad_cam` gives a map for."""
    return list(map(str, model.nodes[_deciding(model, class_name)].card.network.backbones))


def _deciding(model: Model, class_name: str) -> int:
    """The number of the decision that finally chooses that class."""
    return next(place for place, one in enumerate(model.target.tree.decisions) if class_name in one.choices)


def _tinted(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    opacity = 0.6 * heat[..., None]
    return (1 - opacity) * grey + opacity * matplotlib.colormaps["turbo"](heat)[..., :3]
