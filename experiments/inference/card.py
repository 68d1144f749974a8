"""model.json: all that a stored model says of itself."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from chestlab.datamodules.readers import Preprocessing
from chestlab.experiments.config.validation import validate
from chestlab.experiments.evaluation.target import Rule, Target
from chestlab.experiments.migrations import current_card
from chestlab.lightning_modules.class_tree import build_tree
from chestlab.lightning_modules.networks.blueprint import Shape
from chestlab.settings import Settings
from chestlab.storage import FORMAT, read_versioned_json

CARD = "model.json"


class NodeCard(Settings):
    network: Shape
    mirror: bool = False
    has_output: bool  # False where no classifier stage trained the network
    head: list[tuple[PositiveInt, Literal["identity", "tanh", "sigmoid", "relu"]]]  # each layer's width and activation


class ModelCard(Settings):
    format: int = FORMAT
    classes: list[str]
    positive: str | None
    threshold: float = 0.5  # on the positive class's probability, at the operating point
    rule: Rule = "most_probable"  # which fills `predicted`
    tree: list[Any]
    preprocessing: Preprocessing
    split: str
    synthetic: bool
    nodes: list[NodeCard]

    @property
    def target(self) -> Target:
        return Target(self.classes, build_tree(self.tree, self.classes), self.positive)


def read_card(folder: Path) -> ModelCard:
    return validate(ModelCard, current_card(read_versioned_json(folder / CARD)), CARD)
