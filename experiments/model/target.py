"""What a model is asked: one class of several, perhaps by way of a tree, or each of several findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.datamodules.class_meanings import positive_class
from chestlab.datamodules.findings import as_label, truth_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Rule
from chestlab.lightning_modules.class_tree import Node, build_tree
from chestlab.lightning_modules.hierarchy import Hierarchy


@dataclass(frozen=True)
class Target:
    classes: list[str]
    tree: Node
    positive: str | None  # None where the names do not settle it

    predictions: ClassVar[type[Predictions]] = Predictions

    @staticmethod
    def for_data(images: ImageSet, tree: Any = None, positive: str | None = None) -> "Target":
        """A recipe's tree and positive class do not apply to findings."""
        if images.table.findings:
            return Findings(images.classes, build_tree(None, images.classes), None)
        return Target(images.classes, build_tree(tree, images.classes), positive_class(images.classes, positive))

    def beneath(self, node: Node, images: ImageSet) -> ImageSet:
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

    def decision(self) -> nn.Module:
        """From each node's logits to probabilities and the most probable answer."""
        return Hierarchy(self.tree, self.classes)

    def averaged(self, logits: Tensor) -> Tensor:
        """Logits that give the mean probabilities over the first axis."""
        return logits.log_softmax(dim=-1).logsumexp(dim=0)

    @property
    def threshold_columns(self) -> list[str]:
        return ["above_threshold"] * bool(self.positive)

    def at_threshold(self, probabilities: Tensor, predicted: Tensor, threshold: Any) -> tuple[Tensor, Tensor]:
        """The answers by the threshold, and which are above it."""
        positive = self.classes.index(self.positive or "")
        above = probabilities[:, positive] >= threshold
        is_positive = torch.arange(probabilities.shape[1], device=above.device) == positive
        runner_up = torch.where(is_positive, -1, probabilities).argmax(dim=1)
        return torch.where(above, positive, torch.where(predicted == positive, runner_up, predicted)), above

    @property
    def kinds(self) -> int:
        """How many kinds of answer `kind_of` tells apart."""
        return len(self.classes)

    def kind_of(self, answers: Tensor) -> Tensor:
        """Sort predicted or true answers into a few kinds whose images look alike: here, their classes."""
        return answers

    def name(self, predicted: Any) -> str:
        return self.classes[int(predicted)]

    def explained(self, probabilities: Any, predicted: Any) -> str:
        """The class or finding that Grad-CAM shows for one answer."""
        return self.name(predicted)

    def evidence(self, logits: Tensor, choice: int) -> Tensor:
        return logits[choice] - logits.mean()

    def check_rule(self, rule: str | None) -> None:
        if rule not in (None, *get_args(Rule)):
            raise ChestlabError(f"The rule is {' or '.join(get_args(Rule))}, not '{rule}'.")
        if rule == "threshold" and not self.threshold_columns:
            raise ChestlabError("The rule `threshold` needs a positive class. Train with --evaluation.positive CLASS.")


class Findings(Target):
    """One node, with the log odds of each finding. An answer says of each whether it is present."""

    predictions = FindingPredictions

    def beneath(self, node: Node, images: ImageSet) -> ImageSet:
        return images

    def numbers(self, labels: pd.Series) -> np.ndarray:
        return truth_of(labels, self.classes)

    def decision(self) -> nn.Module:
        return _EachFinding()

    def averaged(self, logits: Tensor) -> Tensor:
        return F.logsigmoid(logits).logsumexp(dim=0) - F.logsigmoid(-logits).logsumexp(dim=0)

    @property
    def threshold_columns(self) -> list[str]:
        return [f"above_threshold_{name}" for name in self.classes]

    def at_threshold(self, probabilities: Tensor, predicted: Tensor, threshold: Any) -> tuple[Tensor, Tensor]:
        above = probabilities >= torch.tensor(threshold, dtype=probabilities.dtype, device=probabilities.device)
        return above.long(), above

    @property
    def kinds(self) -> int:
        return 2

    def kind_of(self, answers: Tensor) -> Tensor:
        """0 for an image without findings, and 1 for any other."""
        return answers.abs().amax(dim=1)

    def name(self, predicted: Any) -> str:
        return as_label(name for name, is_present in zip(self.classes, predicted, strict=True) if is_present)

    def explained(self, probabilities: Any, predicted: Any) -> str:
        return self.classes[int(torch.as_tensor(probabilities).argmax())]

    def evidence(self, logits: Tensor, choice: int) -> Tensor:
        return logits[choice]


class _EachFinding(nn.Module):
    def forward(self, logits: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return logits[0].sigmoid(), (logits[0] > 0).long()
