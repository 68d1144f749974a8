"""A run's whole model, from image to class, and its `model/` folder of safetensors and JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from chestlab.datamodules.readers import Preprocessing
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import NetworkSettings
from chestlab.experiments.config.validation import validate
from chestlab.experiments.networks import WEIGHTS, build_network, read_weights, save_weights
from chestlab.heads.pipeline import Layer
from chestlab.lightning_modules.class_tree import build_tree
from chestlab.lightning_modules.hierarchy import Hierarchy
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.transfer import load_weights
from chestlab.settings import Settings
from chestlab.storage import FORMAT, read_versioned_json, write_json

_ACTIVATIONS = {"identity": nn.Identity, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "relu": nn.ReLU}


class NodeCard(Settings):
    network: NetworkSettings
    mirror: bool = False
    has_output: bool  # False where no classifier stage trained the network
    head: list[tuple[PositiveInt, Literal["identity", "tanh", "sigmoid", "relu"]]]  # each layer's width and activation


class ModelCard(Settings):
    """model.json."""

    format: int = FORMAT
    classes: list[str]
    positive: str
    threshold: float = 0.5  # on the positive class's probability, at the operating point
    tree: list[Any]
    preprocessing: Preprocessing
    split: str
    synthetic: bool
    nodes: list[NodeCard]


class NodeModel(nn.Module):
    """One decision: a network, an optional head on its features, and the calibration of their logits."""

    logit_scale: Tensor

    def __init__(self, network: Network, card: NodeCard) -> None:
        super().__init__()
        self.network, self.card, self.head = network, card, nn.Sequential()
        inputs = network.num_features
        for outputs, activation in card.head:
            self.head.extend(nn.Sequential(nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()))
            inputs = outputs
        self.register_buffer("logit_scale", torch.tensor(1.0))

    @classmethod
    def assemble(cls, network: Network, settings: NetworkSettings, head: Sequence[Layer], mirror: bool = False) -> Self:
        card = NodeCard(
            network=settings.model_copy(update={"checkpoint": None}),
            mirror=mirror,
            has_output=not isinstance(network.output, nn.Identity),
            head=[(len(layer.bias), layer.activation) for layer in head],  # type: ignore[misc]
        )
        node = cls(network, card)
        for linear, layer in zip(list(node.head)[::2], head, strict=True):
            linear.load_state_dict({"weight": torch.tensor(layer.weights.T), "bias": torch.tensor(layer.bias)})
        return node

    def features(self, images: Tensor) -> Tensor:
        return self.network.features(images, self.card.mirror)

    def decide(self, features: Tensor) -> Tensor:
        return self.logit_scale * (self.head if self.card.head else self.network.output)(features)

    def decide_without_head(self, features: Tensor) -> Tensor:
        """The network's own logits, where it has any."""
        return self.network.output(features) if self.card.has_output else self.head(features)

    def forward(self, images: Tensor) -> Tensor:
        return self.decide(self.features(images))


class Model(nn.Module):
    """Images (B, 1, size, size) in [0, 1] -> probabilities (B, classes) and predicted class numbers (B,)."""

    def __init__(self, card: ModelCard, nodes: Sequence[NodeModel]) -> None:
        super().__init__()
        self.card = card
        self.tree = build_tree(card.tree, card.classes)
        self.nodes = list(nodes)  # in the order of `tree.decisions`
        self.decisions = nn.ModuleList(nodes)
        self.hierarchy = Hierarchy(self.tree, card.classes)
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.hierarchy([node(images) for node in self.decisions])

    def save(self, folder: Path) -> None:
        save_weights(folder / WEIGHTS, self)
        write_json(folder / "model.json", self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        """From a run folder, or its `model` folder alone. Nothing is downloaded, and no stored code is run."""
        folder = path if (path / "model.json").is_file() else path / "model"
        if not (folder / "model.json").is_file():
            raise ChestlabError(f"{path} holds no model. Expected the folder of a finished run.")
        card = validate(ModelCard, read_versioned_json(folder / "model.json"), "model.json")
        size, decisions = card.preprocessing.image_size, build_tree(card.tree, card.classes).decisions
        if len(decisions) != len(card.nodes):
            raise ChestlabError(f"{folder / 'model.json'} is damaged: its tree and its nodes do not match.")
        nodes = [
            NodeModel(build_network(node.network, size, len(decision.children) * node.has_output), node)
            for decision, node in zip(decisions, card.nodes, strict=True)
        ]
        model = cls(card, nodes)
        load_weights(model, read_weights(folder / WEIGHTS))
        return model
