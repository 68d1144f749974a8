"""Grad-CAM (Selvaraju et al. 2017): where the evidence for a class lies."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.model import Model
from chestlab.lightning_modules.networks import Backbone, Network
from chestlab.lightning_modules.networks.cpu_kernels import LinearAsConvolution
from chestlab.lightning_modules.networks.network import visible_shares

_Shown = tuple[Tensor, Callable[[Tensor], Tensor]]


class Maps(NamedTuple):
    """Where the evidence lies in some images.

    Attributes:
        heats: Grad-CAM in [0, 1], of shape (B, backbones, H, W).
        fields: The part of each image that any network is shown, in [0, 1] and of shape (B, H, W).
    """

    heats: np.ndarray
    fields: np.ndarray


def grad_cams(model: Model, images: Tensor, class_name: str) -> Maps:
    """Compute Grad-CAM maps at the node that finally chooses a class.

    An ensemble's map is the mean of its members' maps. Gradients come from the network's own output layer where it has
    one, because those of an ELM are flat and erratic around confident predictions.

    Args:
        model: The model.
        images: A batch of shape (B, 1, H, W).
        class_name: The class to explain in all of them.

    Returns:
        Each image's maps, one for each of `backbones_deciding`.
    """
    decisions, place = model.target.tree.decisions, _deciding(model, class_name)
    places, choice = range(place, len(model.nodes), len(decisions)), decisions[place].choices.index(class_name)
    sources, heats = model.sources, []
    shown = {source: _shown(model, source, images) for source in dict.fromkeys(sources)}
    # Members that share a frozen network share its feature maps too, which are nearly all of the work.
    for source in dict.fromkeys(sources[one] for one in places):
        framed, put_back = shown[source]
        with torch.no_grad(), LinearAsConvolution():
            maps = model.nodes[source].network.feature_maps(framed)
        for member in (one for one in places if sources[one] == source):
            each = [put_back(one.relu()) for one in _shares(model, member, framed, maps, choice)]
            heats.append(_up_to_one(torch.stack(each, dim=1)))
    return Maps(_up_to_one(torch.stack(heats).mean(dim=0)).cpu().numpy(), _field(shown.values(), images))


@torch.no_grad()
def lesion_map(model: Model, image: Tensor) -> np.ndarray | None:
    """Return the probability of a lesion (H, W) in `image` (1, H, W), or None if the model was not pretrained for it.

    It shows where the backbone sees disease, which need not be what decided the model's answer.
    """
    backbone = cast(Backbone, model.nodes[0].network.backbones[0])  # frozen, so all members have the same one
    if backbone.lesion_output is None:
        return None
    shown, put_back = _shown(model, 0, image[None])
    probabilities = backbone.lesion_output(backbone(shown)).sigmoid()
    # Black places had no part in the loss, so what the output says of them means nothing.
    return put_back(probabilities * visible_shares(shown, backbone, probabilities.shape[-1]))[0].cpu().numpy()


def _shares(model: Model, place: int, shown: Tensor, maps: list[Tensor], choice: int) -> list[Tensor]:
    node = model.nodes[place]
    with torch.enable_grad():
        logits = node.decide_without_head(node.network.embed([one.requires_grad_() for one in maps], shown))
        evidence = torch.stack([model.target.evidence(one, choice) for one in logits])
        gradients = torch.autograd.grad(evidence.sum(), maps)  # no image's evidence depends on another's maps
    return contributions(node.network, shown, maps, gradients, evidence)


def _up_to_one(heats: Tensor) -> Tensor:
    return heats / heats.amax(dim=(-2, -1), keepdim=True).clamp(min=1e-20)


def _field(shown: Iterable[_Shown], images: Tensor) -> np.ndarray:
    whole = torch.ones(len(images), 1, 1, 1, device=images.device)
    return torch.stack([put_back(whole) for _, put_back in shown]).amax(dim=0).cpu().numpy()


@torch.no_grad()
def contributions(
    network: Network, image: Tensor, maps: Sequence[Tensor], gradients: Sequence[Tensor], evidence: Tensor
) -> list[Tensor]:
    """Return what each place of each feature map adds to the evidence, as (B, 1, h, w).

    Grad-CAM averages the gradients over all places, which suits a network that averages its features. It would miss
    their spread, and weigh black places. With such pooling each place keeps its own gradient (as in HiResCAM, Draelos
    and Carin 2020), and the bias is shared out. Under a linear head, the places then add up to the evidence exactly.

    Args:
        network: The network.
        image: Its input, of shape (B, 1, H, W).
        maps: Its `feature_maps` of those images.
        gradients: The gradient of `evidence` with respect to each of `maps`.
        evidence: The output that is explained, for each image.
    """
    pairs = list(zip(maps, gradients, strict=True))
    if not (network.options["spread"] or network.options["ignore_black"]):
        return [(gradient.mean(dim=(2, 3), keepdim=True) * one).sum(dim=1, keepdim=True) for one, gradient in pairs]
    shares = [(gradient * one).sum(dim=1, keepdim=True) for one, gradient in pairs]
    bias = (evidence.reshape(-1, 1, 1, 1) - sum(one.sum(dim=(2, 3), keepdim=True) for one in shares)) / len(shares)
    return [
        share + bias * network.pooling_weights(image, cast(Backbone, backbone), share.shape[-1]) / share[0].numel()
        for backbone, share in zip(network.backbones, shares, strict=True)
    ]


@torch.no_grad()
def _shown(model: Model, place: int, images: Tensor) -> _Shown:
    """Return a node's input, and a function that resizes its maps (B, 1, h, w) back onto `images`, as (B, H, W)."""
    view = model.view_of(place)
    shown, log_odds = view(images) if view else (images, images)
    size = shown.shape[-1]
    unseen = model.nodes[place].card.network.view.margin_pixels(size)

    def put_back(small: Tensor) -> Tensor:
        large = F.pad(F.interpolate(small, size - 2 * unseen, mode="bilinear"), [unseen] * 4)
        return (view.put_back(large, log_odds, images.shape[-1]) if view else large)[:, 0]

    return shown, put_back


def explain(model: Model, pixels: np.ndarray, class_name: str) -> Image.Image:
    """Draw the evidence for `class_name` in uint8 images (n, H, W), with a row for each image.

    A row has the image and then, for each backbone, what the network saw of it with Grad-CAM laid over that.
    The model's `lesion_map`, if it has one, comes last.
    """
    rows = []
    for one, image in zip(pixels, as_input(pixels, next(model.parameters()).device), strict=True):
        grey = np.repeat(one[..., None] / 255, 3, axis=2)
        maps = grad_cams(model, image[None], class_name)
        seen, heats = grey * maps.fields[0][..., None], [*maps.heats[0], lesion_map(model, image)]
        rows.append(np.hstack([grey, *(_tinted(seen, heat) for heat in heats if heat is not None)]))
    return Image.fromarray(np.rint(np.vstack(rows) * 255).astype(np.uint8))


def backbones_deciding(model: Model, class_name: str) -> list[str]:
    """Return the names of the backbones of `model` that `grad_cams` gives a map for, for `class_name`."""
    return list(map(str, model.nodes[_deciding(model, class_name)].card.network.backbones))


def _deciding(model: Model, class_name: str) -> int:
    """The number of the decision that finally chooses that class."""
    return next(place for place, one in enumerate(model.target.tree.decisions) if class_name in one.choices)


def _tinted(grey: np.ndarray, heat: np.ndarray) -> np.ndarray:
    opacity = 0.6 * heat[..., None]
    return (1 - opacity) * grey + opacity * matplotlib.colormaps["turbo"](heat)[..., :3]
