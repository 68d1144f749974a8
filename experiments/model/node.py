"""`NodeModel`, which makes one decision of the class tree for one member of an ensemble."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.experiments.model.card import NodeCard
from chestlab.heads.adaptation import LinearCorrection
from chestlab.heads.pipeline import Layer
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.blueprint import Blueprint, Shape

_ACTIVATIONS = {"identity": nn.Identity, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "relu": nn.ReLU}


class NodeModel(nn.Module):
    """A `network`, an optional head on its features, and the calibration of their logits, as `card` describes."""

    logit_scale: Tensor
    logit_shift: Tensor
    site_weights: Tensor

    def __init__(self, network: Network, card: NodeCard) -> None:
        super().__init__()
        self.network, self.card, self.head = network, card, nn.Sequential()
        inputs = width = network.num_features
        for outputs, activation in card.head:
            self.head.extend(nn.Sequential(nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()))
            inputs = outputs
        choices = inputs if card.head else network.num_classes
        self.register_buffer("logit_scale", torch.ones((choices,) if card.scales_each else ()))
        self.register_buffer("logit_shift", torch.zeros(choices))
        self.register_buffer("site_weights", torch.zeros(width, choices) if card.refitted else None)

    @classmethod
    def assemble(cls, network: nn.Module, head: Sequence[Layer] = (), mirror: bool = False) -> Self:
        """Build an uncalibrated node from trained parts.

        Args:
            network: The trained network.
            head: The layers of a classical head, which replace the network's output layer.
            mirror: Average the features of each image and its mirror image.

        Raises:
            ChestlabError: If the network cannot be rebuilt from a description, and so could not be stored.
        """
        blueprint = Blueprint.of(network)
        if blueprint is None or not isinstance(network, Network):
            raise ChestlabError(
                "A stored model must say how to build its network again. So use a Network whose backbones come from "
                "create_backbone, with one image size and view. Your own class is create_backbone('module:Class')."
            )
        card = NodeCard(
            network=Shape(**blueprint.model_dump(include=set(Shape.model_fields))),
            timm_vit_only=blueprint.timm_vit_only,
            mirror=mirror,
            has_output=bool(network.num_classes),
            head=[(len(layer.bias), layer.activation) for layer in head],  # type: ignore[misc]
        )
        node = cls(network, card)
        for linear, layer in zip(list(node.head)[::2], head, strict=True):
            linear.load_state_dict({"weight": torch.tensor(layer.weights.T), "bias": torch.tensor(layer.bias)})
        return node

    def features(self, images: Tensor) -> Tensor:
        """Return the features of `images` (B, 1, size, size), of shape (B, features)."""
        return self.network.features(images, self.card.mirror)

    def decide(self, features: Tensor) -> Tensor:
        """Return the calibrated logits for `features`, from the head if there is one."""
        logits = self.logit_scale * (self.head if self.card.head else self.network.output)(features) + self.logit_shift
        return logits + features @ self.site_weights if self.card.refitted else logits

    def decide_without_head(self, features: Tensor) -> Tensor:
        """Return the uncalibrated logits of the network's own output layer for `features`.

        A node without such a layer uses its head, and a refitted node uses `decide`.
        """
        if self.card.refitted:
            return self.decide(features)
        return self.network.output(features) if self.card.has_output else self.head(features)

    def correct(self, correction: LinearCorrection) -> None:
        """Apply a linear `correction` to this node's logits from now on, on top of earlier ones."""
        scale = torch.tensor(correction.scale).float()
        self.logit_scale = self.logit_scale * scale
        self.card = self.card.model_copy(update={"scales_each": bool(self.logit_scale.ndim)})
        self.logit_shift = self.logit_shift * scale + torch.tensor(correction.shift).float()
        if correction.weights is not None or self.card.refitted:
            before = self.site_weights * scale if self.card.refitted else 0
            self.site_weights = before + torch.tensor(0 if correction.weights is None else correction.weights).float()
            self.card = self.card.model_copy(update={"refitted": True})
