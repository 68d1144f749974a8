"""`Target`, the kind of thing that a model predicts. `targets` has a subclass for classes, findings and a number."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, get_args

import numpy as np
import pandas as pd
from torch import Tensor, nn

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.label_kinds import LabelKind
from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.results import Rule
from chestlab.experiments.model.head_fitting import FittedHead, HeadData
from chestlab.heads.adaptation import LinearCorrection
from chestlab.heads.pipeline import HeadSettings, check_storable
from chestlab.lightning_modules.class_tree import Node, build_tree

Loss = Callable[[Tensor, Tensor], Tensor]


class Answers(NamedTuple):
    """A model's predictions, with a row for each sample. `Target.output_names` lists the fields that apply."""

    probabilities: Tensor
    predicted: Tensor
    above_threshold: Tensor | None = None  # only if the model has a threshold
    unfamiliar: Tensor | None = None
    predicted_low: Tensor | None = None  # the ends of a number's interval
    predicted_high: Tensor | None = None


class Monitor(NamedTuple):
    """The logged validation metric by which the best epoch is chosen."""

    name: str
    mode: Literal["min", "max"]


class DecisionSettings(Protocol):
    """What was chosen on validation data for turning outputs into answers. A `ModelCard` has it."""

    threshold: float | list[float]
    rule: Rule
    margin: float | None


@dataclass(frozen=True)
class Target(ABC):
    """The labels, loss, head, calibration, decision and output columns for one kind of prediction.

    The `Evaluator` of the same `kind` computes its metrics, and the `Presentation` shows them.

    Attributes:
        classes: A name for each output.
        tree: The class tree, which is flat unless there is a hierarchy. Each decision has its own network or head.
        positive: The class that sensitivity is for, or None.
        kind: Its name in `model.json`, and that of its `LabelKind`.
        lightning_module: The class in `chestlab.lightning_modules` that trains its network. It is given by name,
            so that predicting does not import Lightning.
        monitor: The validation metric by which epochs and heads are compared.
    """

    classes: list[str]
    tree: Node
    positive: str | None

    kind: ClassVar[str]
    lightning_module: ClassVar[str] = "Classifier"
    monitor: ClassVar[Monitor] = Monitor("val/balanced_accuracy", "max")

    @classmethod
    def flat(cls, classes: list[str]) -> Self:
        """Return the target with these outputs, and with neither a hierarchy nor a positive class."""
        return cls(classes, build_tree(None, classes), None)

    @classmethod
    def configured(cls, classes: list[str], tree: Any, positive: str | None) -> Self:
        """Return the target with a recipe's tree and positive class, where those apply."""
        return cls.flat(classes)

    # Labels

    @property
    @abstractmethod
    def label_kind(self) -> LabelKind:
        """How its labels are read."""

    def encode(self, labels: pd.Series) -> np.ndarray:
        """Return the labels in the form of `Answers.predicted`."""
        return self.label_kind.encode(labels, self.classes)

    def beneath(self, node: Node, images: ImageSet) -> ImageSet:
        """Return those of `images` that the decision `node` learns from, labelled with its choices."""
        return images

    # Training

    @abstractmethod
    def loss(self, train: ImageSet, balance: bool = False, penalty: float = 0) -> Loss:
        """Return the function of a network's outputs and a batch's labels that training minimises.

        Args:
            train: The training images.
            balance: Whether rare labels are to weigh as much as common ones.
            penalty: λ of the penalised cross-entropy, where that applies.
        """

    def module_options(self, train: ImageSet, balance: bool, penalty: float) -> dict[str, Any]:
        """Return the arguments of `lightning_module` besides the network and its optimization. See `loss`."""
        return {"loss": self.loss(train, balance, penalty)}

    def balancing_key(self, train: ImageSet) -> Any:
        """Return what `balance` adds to the key of a stage that learns from `train`: False if it changes nothing."""
        return False

    def check_trained(self, module: nn.Module, train: ImageSet) -> None:
        """Raise ChestlabError if `calibration` would misread a `module` that a user trained on `train`."""
        return

    def check_head(self, settings: HeadSettings) -> None:
        """Raise ChestlabError if a head with these `settings` could not be fitted or stored."""
        check_storable(settings, len(self.classes))

    @abstractmethod
    def fit_head(self, data: HeadData) -> FittedHead:
        """Fit a classical head on `data`, and return it with its score on the metric that `monitor` names."""

    @abstractmethod
    def calibration(
        self, node: Node, outputs: np.ndarray, labels: pd.Series, train: ImageSet, balance: bool
    ) -> LinearCorrection:
        """Return the correction that calibrates the outputs of a newly trained decision.

        Args:
            node: The decision.
            outputs: Its outputs (n, choices) on the validation images.
            labels: Those images' labels.
            train: The training images.
            balance: Whether to calibrate the probabilities as if all labels were equally common.
        """

    # Deciding

    @abstractmethod
    def decision(self) -> nn.Module:
        """Return the module that turns each decision's outputs into probabilities and the most probable answer."""

    @abstractmethod
    def averaged(self, outputs: Tensor) -> Tensor:
        """Average `outputs` over the first axis, such as an ensemble's members.

        Logits are averaged as probabilities.
        """

    @abstractmethod
    def answers(self, probabilities: Tensor, predicted: Tensor, settings: DecisionSettings) -> Answers:
        """Return the final answers from the output of `decision`, `probabilities` and `predicted`, by `settings`."""

    def check_rule(self, rule: str | None) -> None:
        """Raise a ChestlabError unless `rule` is None or one that this target can follow."""
        if rule not in (None, *get_args(Rule)):
            raise ChestlabError(f"The rule is {' or '.join(get_args(Rule))}, not '{rule}'.")
        if rule == "threshold" and not self.threshold_columns:
            raise ChestlabError("The rule `threshold` needs a positive class. Train with --evaluation.positive CLASS.")

    @property
    @abstractmethod
    def kinds(self) -> int:
        """The number of groups that `kind_of` sorts answers into."""

    @abstractmethod
    def kind_of(self, answers: Tensor) -> Tensor:
        """Return a group number for each of the predicted or true `answers`. Each group has an opacity limit."""

    # Outputs

    def output_names(self, has_guard: bool) -> list[str]:
        """Return the fields of `Answers` that a model gives, in the order of its ONNX outputs."""
        optional = {"unfamiliar": has_guard, "above_threshold": self.threshold_columns}
        return ["probabilities", "predicted", *(name for name, is_there in optional.items() if is_there)]

    @property
    def answer_columns(self) -> list[str]:
        """The columns of `predict` that follow the path."""
        return ["predicted", *(f"p_{name}" for name in self.classes)]

    @abstractmethod
    def answer_cells(self, answer: Answers) -> list[Any]:
        """Return the cells under `answer_columns` for one sample's `answer`, whose fields are Python values."""

    @property
    def threshold_columns(self) -> list[str]:
        """The columns of `predict` for `Answers.above_threshold`."""
        return []

    def mean_answers(self, predicted: pd.Series) -> dict[str, float]:
        """Sum up the column `predicted`: the share that is called positive, or else that of each class or finding."""
        called = self.label_kind.indicators(predicted).reindex(columns=self.classes, fill_value=0).mean()
        return {name: float(called[name]) for name in ([self.positive] if self.positive else self.classes)}

    def mean_in_words(self, name: str, mean: float) -> tuple[str, str]:
        """Return a heading for the entry `name` of `mean_answers`, and its `mean` as text."""
        return f"Called {name}", f"{mean:.1%}"

    def slice_columns(self, alone: Answers) -> dict[str, np.ndarray]:
        """Return the output columns for `alone`, which has the answer for each slice of a scan on its own."""
        return dict(zip(self.answer_columns[1:], alone.probabilities.cpu().numpy().T, strict=True))

    # Explaining

    @abstractmethod
    def explained(self, probabilities: Any, predicted: Any) -> str:
        """Return which of `classes` Grad-CAM explains, given one sample's `probabilities` and `predicted`."""

    def evidence(self, outputs: Tensor, choice: int) -> Tensor:
        """Return the value whose gradient Grad-CAM follows, for the output `choice` among one sample's `outputs`."""
        return outputs[choice]

    def support(self, alone: Answers, about: str) -> Tensor:
        """Return how strongly each slice's own answer in `alone` supports the class `about`, from 0 to 1."""
        return alone.probabilities[:, self.classes.index(about)]
