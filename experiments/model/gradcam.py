"""Grad-CAM (Selvaraju et al. 2017): where the evidence for a class lies."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import starmap
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.experiments.model.model import Model
from chestlab.lightning_modules.networks import Backbone, Network
from chestlab.lightning_modules.networks.cpu_kernels import LinearAsConvolution
from chestlab.lightning_modules.networks.network import visible_shares

# A node's index, whole images and that node's input -> the node's feature maps.
GetFeatureMaps = Callable[[int, Tensor, Tensor], list[Tensor]]


class Maps(NamedTuple):
    """Where the evidence lies in a batch of images. The maps of one image lack the first axis.

    Attributes:
        heats: Grad-CAM in [0, 1], of shape (B, backbones, H, W).
        fields: The part of each image that any network is shown, in [0, 1] and of shape (B, H, W).
        lesions: The probability of a lesion (B, 1, H, W), or (B, 0, H, W) unless the model was pretrained for it.
            It shows where the backbone sees disease, which need not be what decided the model's answer.
        lungs: The first segmenter's log odds (B, 1, h, w), or (B, 0, H, W) if the model has none.
    """

    heats: np.ndarray
    fields: np.ndarray
    lesions: np.ndarray
    lungs: np.ndarray

    def each(self) -> Iterator["Maps"]:
        """Return the maps of each image of the batch."""
        return starmap(Maps, zip(*self, strict=True))


class _Shown(NamedTuple):
    framed: Tensor  # a node's input
    lungs: Tensor  # as in `Maps`
    put_back: Callable[[Tensor], Tensor]  # resizes maps (B, 1, h, w) of that input onto the whole images, as (B, H, W)


def grad_cams(model: Model, images: Tensor, class_name: str, get_maps: GetFeatureMaps | None = None) -> Maps:
    """Compute Grad-CAM maps at the node that finally chooses a class.

    An ensemble's map is the mean of its members' maps. Gradients come from the network's own output layer where it has
    one, because those of an ELM are flat and erratic around confident predictions.

    Args:
        model: The model.
        images: A batch of shape (B, 1, H, W).
        class_name: The class to explain in all of them.
        get_maps: Gives feature maps that may have been computed before. By default the networks compute them all.

    Returns:
        Each image's maps, with a heat for each of `backbones_deciding`.
    """
    decisions, place = model.target.tree.decisions, _deciding(model, class_name)
    places, choice = range(place, len(model.nodes), len(decisions)), decisions[place].choices.index(class_name)
    sources, heats, lesions = model.sources, [], images[:, :0]
    shown = {source: _shown(model, source, images) for source in dict.fromkeys(sources)}
    # Members that share a frozen network share its feature maps too, which are nearly all of the work.
    for source in dict.fromkeys(sources[one] for one in places):
        network, (framed, _, put_back) = model.nodes[source].network, shown[source]
        with torch.no_grad(), LinearAsConvolution():
            maps = get_maps(source, images, framed) if get_maps else network.feature_maps(framed)
        backbone = cast(Backbone, network.backbones[0])
        if backbone.lesion_output and source == sources[place]:  # it is frozen, so one member stands for all
            lesions = _lesions(backbone, shown[source], maps[0])
        for member in (one for one in places if sources[one] == source):
            each = [put_back(one.relu()) for one in _shares(model, member, framed, maps, choice)]
            heats.append(_up_to_one(torch.stack(each, dim=1)))
    heat, field = _up_to_one(torch.stack(heats).mean(dim=0)), _field(shown.values(), images)
    return Maps(*(one.cpu().numpy() for one in (heat, field, lesions, shown[0].lungs)))


@torch.no_grad()
def _lesions(backbone: Backbone, shown: _Shown, feature_map: Tensor) -> Tensor:
    probabilities = cast(nn.Conv2d, backbone.lesion_output)(feature_map).sigmoid()
    # Black places had no part in the loss, so what the output says of them means nothing.
    return shown.put_back(probabilities * visible_shares(shown.framed, backbone, probabilities.shape[-1]))[:, None]


def _shares(model: Model, place: int, shown: Tensor, maps: list[Tensor], choice: int) -> list[Tensor]:
    node = model.nodes[place]
    with torch.enable_grad():
        logits = node.decide_without_head(node.network.embed([one.requires_grad_() for one in maps], shown))
        evidence = torch.stack([model.target.evidence(one, choice) for one in logits])
        gradients = torch.autograd.grad(evidence.sum(), maps)  # no image's evidence depends on another's maps
    return contributions(node.network, shown, maps, gradients, evidence)


def _up_to_one(heats: Tensor) -> Tensor:
    return heats / heats.amax(dim=(-2, -1), keepdim=True).clamp(min=1e-20)


def _field(shown: Iterable[_Shown], images: Tensor) -> Tensor:
    whole = torch.ones(len(images), 1, 1, 1, device=images.device)
    return torch.stack([one.put_back(whole) for one in shown]).amax(dim=0)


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
    view = model.view_of(place)
    shown, log_odds = view(images) if view else (images, images[:, :0])
    size = shown.shape[-1]
    unseen = model.nodes[place].card.network.view.margin_pixels(size)

    def put_back(small: Tensor) -> Tensor:
        large = F.pad(F.interpolate(small, size - 2 * unseen, mode="bilinear"), [unseen] * 4)
        return (view.put_back(large, log_odds, images.shape[-1]) if view else large)[:, 0]

    return _Shown(shown, log_odds, put_back)


def backbones_deciding(model: Model, class_name: str) -> list[str]:
    """Return the names of the backbones of `model` that `grad_cams` gives a map for, for `class_name`."""
    return list(map(str, model.nodes[_deciding(model, class_name)].card.network.backbones))


def _deciding(model: Model, class_name: str) -> int:
    """The number of the decision that finally chooses that class."""
    return next(place for place, one in enumerate(model.target.tree.decisions) if class_name in one.choices)
