"""Grad-CAM (Selvaraju et al. 2017): where the evidence for a class lies."""

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from chestlab.experiments.inference.model import Model
from chestlab.experiments.inference.node import NodeModel


def grad_cam(model: Model, image: Tensor, class_name: str) -> list[tuple[str, np.ndarray]]:
    """For each backbone of the node that finally chooses `class_name`: its name, and a map (H, W) in [0, 1].

    `image` is (1, H, W). An ensemble's map is the mean of its members'. Gradients come from the network's own output
    where it has one, because an ELM's are flat and erratic around confident answers.
    """
    decisions = model.target.tree.decisions
    place = next(place for place, decision in enumerate(decisions) if class_name in decision.choices)
    nodes = model.nodes[place :: len(decisions)]
    heats = np.mean([_maps(model, node, image, decisions[place].choices.index(class_name)) for node in nodes], axis=0)
    names = map(str, nodes[0].card.network.backbones)
    return [(name, heat / max(heat.max(), 1e-20)) for name, heat in zip(names, heats, strict=True)]


def _maps(model: Model, node: NodeModel, image: Tensor, choice: int) -> list[np.ndarray]:
    with torch.no_grad():
        maps = node.network.feature_maps(image[None])
    with torch.enable_grad():
        logits = node.decide_without_head(node.network.embed([one.requires_grad_() for one in maps]))[0]
        gradients = torch.autograd.grad(model.target.evidence(logits, choice), maps)
    result, size = [], image.shape[-1]
    unseen = node.card.network.view.margin_pixels(size)
    for activation, gradient in zip(maps, gradients, strict=True):
        evidence = (gradient.mean(dim=(2, 3), keepdim=True) * activation.detach()).sum(dim=1, keepdim=True).relu()
        evidence = F.pad(F.interpolate(evidence, size - 2 * unseen, mode="bilinear")[0, 0], [unseen] * 4)
        result.append((evidence / evidence.max().clamp(min=1e-20)).cpu().numpy())
    return result


def overlay(pixels: np.ndarray, maps: list[tuple[str, np.ndarray]]) -> Image.Image:
    """The uint8 picture and, beside it, each map laid over it."""
    grey = np.repeat(pixels[..., None] / 255, 3, axis=2)
    panels = [grey]
    for _, heat in maps:
        opacity = 0.6 * heat[..., None]
        panels.append((1 - opacity) * grey + opacity * matplotlib.colormaps["turbo"](heat)[..., :3])
    return Image.fromarray(np.rint(np.hstack(panels) * 255).astype(np.uint8))


def overlays(pictures: list[np.ndarray], maps: list[list[tuple[str, np.ndarray]]]) -> Image.Image:
    """Of several slices, one beneath the other."""
    return Image.fromarray(np.vstack([np.asarray(overlay(*pair)) for pair in zip(pictures, maps, strict=True)]))
