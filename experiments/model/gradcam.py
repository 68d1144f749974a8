"""Grad-CAM (Selvaraju et al. 2017): where the evidence for a class lies."""

from collections.abc import Callable, Sequence
from typing import cast

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.model import Model
from chestlab.lightning_modules.networks import Backbone, Network
from chestlab.lightning_modules.networks.network import visible_shares


def grad_cam(model: Model, image: Tensor, class_name: str) -> list[tuple[str, np.ndarray]]:
    """Compute Grad-CAM maps at the node that finally chooses a class.

    An ensemble's map is the mean of its members' maps. Gradients come from the network's own output layer where it has
    one, because those of an ELM are flat and erratic around confident predictions.

    Args:
        model: The model.
        image: One image, of shape (1, H, W).
        class_name: The class to explain.

    Returns:
        For each backbone of the node, its name and a map of shape (H, W) in [0, 1].
    """
    decisions, place = model.target.tree.decisions, _deciding(model, class_name)
    places, choice = range(place, len(model.nodes), len(decisions)), decisions[place].choices.index(class_name)
    heats = np.mean([_maps(model, one, image, choice) for one in places], axis=0)
    names = backbones_deciding(model, class_name)
    return [(name, heat / max(heat.max(), 1e-20)) for name, heat in zip(names, heats, strict=True)]


def field_of_view(model: Model, image: Tensor) -> np.ndarray:
    """Return a mask of shape (H, W) in [0, 1] of the part of `image` that any network of `model` is shown."""
    whole = torch.ones(1, 1, 1, 1, device=image.device)
    fields = [_shown(model, place, image)[1](whole) for place in dict.fromkeys(model.sources)]
    return torch.stack(fields).amax(dim=0).cpu().numpy()


@torch.no_grad()
def lesion_map(model: Model, image: Tensor) -> np.ndarray | None:
    """Return the probability of a lesion (H, W) in `image` (1, H, W), or None if the model was not pretrained for it.

    It shows where the backbone sees disease, which need not be what decided the model's answer.
    """
    backbone = cast(Backbone, model.nodes[0].network.backbones[0])  # frozen, so all members have the same one
    if backbone.lesion_output is None:
        return None
    shown, put_back = _shown(model, 0, image)
    probabilities = backbone.lesion_output(backbone(shown)).sigmoid()
    # Black places had no part in the loss, so what the output says of them means nothing.
    return put_back(probabilities * visible_shares(shown, backbone, probabilities.shape[-1])).cpu().numpy()


def _maps(model: Model, place: int, image: Tensor, choice: int) -> list[np.ndarray]:
    node, (shown, put_back) = model.nodes[place], _shown(model, place, image)
    with torch.no_grad():
        maps = node.network.feature_maps(shown)
    with torch.enable_grad():
        logits = node.decide_without_head(node.network.embed([one.requires_grad_() for one in maps], shown))[0]
        evidence = model.target.evidence(logits, choice)
        gradients = torch.autograd.grad(evidence, maps)
    heats = [put_back(one.relu()) for one in contributions(node.network, shown, maps, gradients, evidence)]
    return [(heat / heat.max().clamp(min=1e-20)).cpu().numpy() for heat in heats]


@torch.no_grad()
def contributions(
    network: Network, image: Tensor, maps: Sequence[Tensor], gradients: Sequence[Tensor], evidence: Tensor
) -> list[Tensor]:
    """Return what each place of each feature map adds to the evidence, as (1, 1, h, w).

    Grad-CAM averages the gradients over all places, which suits a network that averages its features. It would miss
    their spread, and weigh black places. With such pooling each place keeps its own gradient (as in HiResCAM, Draelos
    and Carin 2020), and the bias is shared out. Under a linear head, the places then add up to the evidence exactly.

    Args:
        network: The network.
        image: Its input, of shape (1, 1, H, W).
        maps: Its `feature_maps` of that image.
        gradients: The gradient of `evidence` with respect to each of `maps`.
        evidence: The output that is explained.
    """
    pairs = list(zip(maps, gradients, strict=True))
    if not (network.options["spread"] or network.options["ignore_black"]):
        return [(gradient.mean(dim=(2, 3), keepdim=True) * one).sum(dim=1, keepdim=True) for one, gradient in pairs]
    shares = [(gradient * one).sum(dim=1, keepdim=True) for one, gradient in pairs]
    bias = (evidence - sum(share.sum() for share in shares)) / len(shares)
    return [
        share + bias * network.pooling_weights(image, cast(Backbone, backbone), share.shape[-1]) / share.numel()
        for backbone, share in zip(network.backbones, shares, strict=True)
    ]


@torch.no_grad()
def _shown(model: Model, place: int, image: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return a node's input, and a function that resizes one of its maps (1, 1, h, w) back onto `image`."""
    view = model.view_of(place)
    shown, log_odds = view(image[None]) if view else (image[None], image)
    size = shown.shape[-1]
    unseen = model.nodes[place].card.network.view.margin_pixels(size)

    def put_back(small: Tensor) -> Tensor:
        large = F.pad(F.interpolate(small, size - 2 * unseen, mode="bilinear"), [unseen] * 4)
        return (view.put_back(large, log_odds, image.shape[-1]) if view else large)[0, 0]

    return shown, put_back


def explain(model: Model, pixels: np.ndarray, class_name: str) -> Image.Image:
    """Draw the evidence for `class_name` in uint8 images (n, H, W), with a row for each image.

    A row has the image and then, for each backbone, what the network saw of it with Grad-CAM laid over that.
    The model's `lesion_map`, if it has one, comes last.
    """
    rows = []
    for one, image in zip(pixels, as_input(pixels, next(model.parameters()).device), strict=True):
        grey = np.repeat(one[..., None] / 255, 3, axis=2)
        seen = grey * field_of_view(model, image)[..., None]
        heats = [*(heat for _, heat in grad_cam(model, image, class_name)), lesion_map(model, image)]
        rows.append(np.hstack([grey, *(_tinted(seen, heat) for heat in heats if heat is not None)]))
    return Image.fromarray(np.rint(np.vstack(rows) * 255).astype(np.uint8))


def backbones_deciding(model: Model, class_name: str) -> list[str]:
    """Return the names of the backbones of `model` that `grad_cam` gives a map for, for `class_name`."""
    return list(map(str, model.nodes[_deciding(model, class_name)].card.network.backbones))


def _deciding(model: Model, class_name: str) -> int:
    """The number of the decision that finally chooses that class."""
    return next(place for place, one in enumerate(model.target.tree.decisions) if class_name in one.choices)


def _tinted(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    opacity = 0.6 * heat[..., None]
    return (1 - opacity) * grey + opacity * matplotlib.colormaps["turbo"](heat)[..., :3]
