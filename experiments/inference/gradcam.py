"""Grad-CAM (Selvaraju et al. 2017): where the evidence for a class lies."""

import matplotlib
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from chestlab.experiments.inference.model import Model


def grad_cam(model: Model, image: Tensor, class_name: str) -> list[tuple[str, np.ndarray]]:
    """For each backbone of the node that finally chooses `class_name`: its name, and a map (H, W) in [0, 1].

    `image` is (1, H, W). Gradients come from the network's own output where it has one, because an ELM's are flat
    and erratic around confident answers.
    """
    decision, node = next(
        pair for pair in zip(model.target.tree.decisions, model.nodes, strict=True) if class_name in pair[0].choices
    )
    with torch.no_grad():
        maps = node.network.feature_maps(image[None])
    with torch.enable_grad():
        logits = node.decide_without_head(node.network.embed([one.requires_grad_() for one in maps]))[0]
        gradients = torch.autograd.grad(logits[decision.choices.index(class_name)] - logits.mean(), maps)
    result, size = [], image.shape[-1]
    unseen = node.card.network.view.margin_pixels(size)
    for name, activation, gradient in zip(node.card.network.backbones, maps, gradients, strict=True):
        evidence = (gradient.mean(dim=(2, 3), keepdim=True) * activation.detach()).sum(dim=1, keepdim=True).relu()
        evidence = F.pad(F.interpolate(evidence, size - 2 * unseen, mode="bilinear")[0, 0], [unseen] * 4)
        result.append((str(name), (evidence / evidence.max().clamp(min=1e-20)).cpu().numpy()))
    return result


def overlay(pixels: np.ndarray, maps: list[tuple[str, np.ndarray]]) -> Image.Image:
    """The uint8 picture and, beside it, each map laid over it."""
    grey = np.repeat(pixels[..., None] / 255, 3, axis=2)
    panels = [grey]
    for _, heat in maps:
        opacity = 0.6 * heat[..., None]
        panels.append((1 - opacity) * grey + opacity * matplotlib.colormaps["turbo"](heat)[..., :3])
    return Image.fromarray(np.rint(np.hstack(panels) * 255).astype(np.uint8))
