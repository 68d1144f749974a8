"""The target for one class out of several, which may be reached through a tree of decisions."""

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from chestlab.datamodules.class_meanings import positive_class
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.label_kinds import ClassLabels
from chestlab.datamodules.loading.balance import classes_of, equalising_weights, is_imbalanced
from chestlab.experiments.model.head_fitting import FittedHead, HeadData, fit_classifier
from chestlab.experiments.model.target import Answers, DecisionSettings, Loss, Target
from chestlab.heads.adaptation import LinearCorrection
from chestlab.heads.calibration import fit_balanced_calibration, fit_logit_scale
from chestlab.lightning_modules.class_tree import Node, build_tree
from chestlab.lightning_modules.hierarchy import Hierarchy
from chestlab.lightning_modules.losses import penalized_cross_entropy
from chestlab.storage import fingerprint


class Classes(Target):
    """The `Target` for classes. Each decision gives a logit for each choice, and an answer is a class's index."""

    kind = ClassLabels.name

    @classmethod
    def configured(cls, classes: list[str], tree: Any, positive: str | None) -> Self:
        return cls(classes, build_tree(tree, classes), positive_class(classes, positive))

    @property
    def label_kind(self) -> ClassLabels:
        return ClassLabels()

    def beneath(self, node: Node, images: ImageSet) -> ImageSet:
        images = images.where(images.rows["label"].isin(node.leaves))
        return images.assign(label=images.rows["label"].map(node.choice_of_class), leaf=images.rows["label"])

    def loss(self, train: ImageSet, balance: bool = False, penalty: float = 0) -> Loss:
        """Classes are balanced by how often their images are drawn, and not by the loss."""
        return partial(penalized_cross_entropy, penalty=penalty)

    def balancing_key(self, train: ImageSet) -> Any:
        return is_imbalanced(train) and fingerprint(classes_of(train).tolist())

    def fit_head(self, data: HeadData) -> FittedHead:
        return fit_classifier(data)

    def calibration(
        self, node: Node, outputs: np.ndarray, labels: pd.Series, train: ImageSet, balance: bool
    ) -> LinearCorrection:
        choice = choices_at(node, labels)
        logits, classes, choice = (one[choice >= 0] for one in (outputs, labels, choice))
        if balance and is_imbalanced(train):
            return LinearCorrection(*fit_balanced_calibration(logits, choice, equalising_weights(classes)))
        return LinearCorrection(fit_logit_scale(logits, choice), np.zeros(logits.shape[1]))

    def decision(self) -> nn.Module:
        return Hierarchy(self.tree, self.classes)

    def averaged(self, outputs: Tensor) -> Tensor:
        return outputs.log_softmax(dim=-1).logsumexp(dim=0)

    def answers(self, probabilities: Tensor, predicted: Tensor, settings: DecisionSettings) -> Answers:
        if not self.positive:
            return Answers(probabilities, predicted)
        positive = self.classes.index(self.positive)
        above = probabilities[:, positive] >= settings.threshold  # type: ignore[operator]
        if settings.rule == "threshold":
            is_positive = torch.arange(probabilities.shape[1], device=above.device) == positive
            runner_up = torch.where(is_positive, -1, probabilities).argmax(dim=1)
            predicted = torch.where(above, positive, torch.where(predicted == positive, runner_up, predicted))
        return Answers(probabilities, predicted, above)

    @property
    def kinds(self) -> int:
        return len(self.classes)

    def kind_of(self, answers: Tensor) -> Tensor:
        return answers

    def answer_cells(self, answer: Answers) -> list[Any]:
        return [self.classes[int(answer.predicted)], *answer.probabilities]

    @property
    def threshold_columns(self) -> list[str]:
        return ["above_threshold"] if self.positive else []

    def explained(self, probabilities: Any, predicted: Any) -> str:
        return self.classes[int(predicted)]

    def evidence(self, outputs: Tensor, choice: int) -> Tensor:
        return outputs[choice] - outputs.mean()


def choices_at(node: Node, labels: pd.Series) -> np.ndarray:
    """Return the index of the right choice at `node` for each of `labels`, or -1 for a class that is not beneath it."""
    return pd.Index(node.choices).get_indexer(labels.map(node.choice_of_class))
