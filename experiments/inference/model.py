"""A run's whole model, from image to class, and its `model/` folder of safetensors and JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from chestlab.component import reading_stored
from chestlab.datamodules.splits import Split
from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.target import Rule, Target, check_rule
from chestlab.experiments.inference.card import CARD, ModelCard, NodeCard, read_card
from chestlab.experiments.migrations import current_weights
from chestlab.experiments.run.folder import WEIGHTS
from chestlab.heads.pipeline import Layer
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.blueprint import Blueprint, Shape
from chestlab.lightning_modules.networks.transfer import load_weights, read_weights, save_weights
from chestlab.storage import write_json

_ACTIVATIONS = {"identity": nn.Identity, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "relu": nn.ReLU}


class Trace(NamedTuple):
    """A forward pass with what lay on its way. Each list has an entry for each node."""

    probabilities: Tensor
    predicted: Tensor
    logits: list[Tensor]
    features: list[Tensor]


class NodeModel(nn.Module):
    """One decision: a network, an optional head on its features, and the calibration of their logits."""

    logit_scale: Tensor
    logit_shift: Tensor

    def __init__(self, network: Network, card: NodeCard) -> None:
        super().__init__()
        self.network, self.card, self.head = network, card, nn.Sequential()
        inputs = network.num_features
        for outputs, activation in card.head:
            self.head.extend(nn.Sequential(nn.Linear(inputs, outputs), _ACTIVATIONS[activation]()))
            inputs = outputs
        self.register_buffer("logit_scale", torch.tensor(1.0))
        self.register_buffer("logit_shift", torch.zeros(inputs if card.head else network.num_classes))

    @classmethod
    def assemble(cls, network: nn.Module, head: Sequence[Layer] = (), mirror: bool = False) -> Self:
        blueprint = Blueprint.of(network)
        if blueprint is None or not isinstance(network, Network):
            raise ChestlabError(
                "A stored model must say how to build its network again. So use a Network whose backbones come from "
                "create_backbone, with one image size and view. Your own class is create_backbone('module:Class')."
            )
        card = NodeCard(
            network=Shape(**blueprint.model_dump(include=set(Shape.model_fields))),
            mirror=mirror,
            has_output=bool(network.num_classes),
            head=[(len(layer.bias), layer.activation) for layer in head],  # type: ignore[misc]
        )
        node = cls(network, card)
        for linear, layer in zip(list(node.head)[::2], head, strict=True):
            linear.load_state_dict({"weight": torch.tensor(layer.weights.T), "bias": torch.tensor(layer.bias)})
        return node

    def features(self, images: Tensor) -> Tensor:
        return self.network.features(images, self.card.mirror)

    def decide(self, features: Tensor) -> Tensor:
        return self.logit_scale * (self.head if self.card.head else self.network.output)(features) + self.logit_shift

    def decide_without_head(self, features: Tensor) -> Tensor:
        """The network's own logits, where it has any."""
        return self.network.output(features) if self.card.has_output else self.head(features)


class Model(nn.Module):
    """Images (B, 1, size, size) in [0, 1] -> probabilities (B, classes), predicted class numbers (B,) and, where a
    class is the positive one, whether each is above its threshold (B,).

    Scoring, `predict`, embeddings and ONNX all go through `forward`.
    """

    def __init__(self, card: ModelCard, nodes: Sequence[NodeModel]) -> None:
        super().__init__()
        self.card, self.target = card, card.target
        self.nodes = list(nodes)  # in the order of `target.tree.decisions`
        self.decisions = nn.ModuleList(nodes)
        self.hierarchy = self.target.decision()
        self.eval()

    @classmethod
    def assemble(cls, target: Target, split: Split, nodes: Sequence[NodeModel]) -> Self:
        card = ModelCard(
            classes=target.classes,
            positive=target.positive,
            tree=target.tree.to_list(),
            preprocessing=split.images.preprocessing,
            split=split.description,
            synthetic=split.images.table.synthetic,
            nodes=[node.card for node in nodes],
        )
        return cls(card, nodes)

    def forward(self, images: Tensor, trace: bool = False) -> tuple[Tensor, ...] | Trace:
        """A `trace` has its probabilities in float64, where those of confident answers still rank."""
        features = [node.features(images) for node in self.nodes]
        logits = [node.decide(one) for node, one in zip(self.nodes, features, strict=True)]
        answers = self.answer([one.double() for one in logits] if trace else logits)
        return Trace(answers[0], answers[1], logits, features) if trace else answers

    def answer(self, logits: Sequence[Tensor]) -> tuple[Tensor, ...]:
        probabilities, predicted = self.hierarchy(logits)
        if self.card.positive is None:
            return probabilities, predicted
        positive = self.card.classes.index(self.card.positive)
        above = probabilities[:, positive] >= self.card.threshold
        if self.card.rule == "threshold":
            is_positive = torch.arange(probabilities.shape[1], device=above.device) == positive
            runner_up = torch.where(is_positive, -1, probabilities).argmax(dim=1)
            predicted = torch.where(above, positive, torch.where(predicted == positive, runner_up, predicted))
        return probabilities, predicted, above

    def use_rule(self, rule: Rule | None) -> Self:
        """None keeps the model's own."""
        check_rule(rule, self.card.positive)
        self.card = self.card.model_copy(update={"rule": rule or self.card.rule})
        return self

    def save(self, folder: Path) -> None:
        save_weights(folder / WEIGHTS, self)
        write_json(folder / CARD, self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path, trust: bool = False) -> Self:
        """From a run folder, or its `model` folder alone. Nothing is downloaded, and no code is run unless `trust`."""
        folder = path if (path / CARD).is_file() else path / "model"
        if not (folder / CARD).is_file():
            raise ChestlabError(f"{path} holds no model. Expected the folder of a finished run.")
        card = read_card(folder)
        size, decisions = card.preprocessing.image_size, card.target.tree.decisions
        if len(decisions) != len(card.nodes):
            raise ChestlabError(f"{folder / CARD} is damaged: its tree and its nodes do not match.")
        with reading_stored(path, trust):
            nodes = [
                NodeModel(node.network.build(size, len(decision.children) * node.has_output), node)
                for decision, node in zip(decisions, card.nodes, strict=True)
            ]
        model = cls(card, nodes)
        load_weights(model, current_weights(read_weights(folder / WEIGHTS), model, card.format))
        return model
