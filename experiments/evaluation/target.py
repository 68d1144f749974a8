"""What a model is asked: one class of several, perhaps by way of a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.class_meanings import positive_class
from chestlab.lightning_modules.class_tree import Node, build_tree
from chestlab.lightning_modules.hierarchy import Hierarchy

Rule = Literal["most_probable", "threshold"]


@dataclass(frozen=True)
class Target:
    classes: list[str]
    tree: Node
    positive: str | None  # None where the names do not settle it

    @classmethod
    def of(cls, classes: Sequence[str], tree: Any = None, positive: str | None = None) -> Self:
        return cls(list(classes), build_tree(tree, classes), positive_class(classes, positive))

    @staticmethod
    def beneath(node: Node, images: ImageSet) -> ImageSet:
        """The pictures that a node learns from, labelled with its choices."""
        images = images.where(images.rows["label"].isin(node.leaves))
        return images.assign(label=images.rows["label"].map(node.choice_of_class), leaf=images.rows["label"])

    @staticmethod
    def choices_at(node: Node, labels: pd.Series) -> np.ndarray:
        """The number of the right choice for each label, or -1 for one that is not beneath the node."""
        return pd.Index(node.choices).get_indexer(labels.map(node.choice_of_class))

    def numbers(self, labels: pd.Series) -> np.ndarray:
        return pd.Index(self.classes).get_indexer(labels)

    def positive_at(self, node: Node) -> str | None:
        return node.choice_of_class.get(self.positive or "") or positive_class(node.choices)

    def decision(self) -> Hierarchy:
        """From each node's logits to probabilities and a class."""
        return Hierarchy(self.tree, self.classes)


def check_rule(rule: str | None, positive: str | None) -> None:
    if rule not in (None, *get_args(Rule)):
        raise ChestlabError(f"The rule is {' or '.join(get_args(Rule))}, not '{rule}'.")
    if rule == "threshold" and positive is None:
        raise ChestlabError("The rule `threshold` needs a positive class. Train with --evaluation.positive CLASS.")
