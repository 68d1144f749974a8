"""The target for a number, such as an age or a severity score, with an interval around each prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor, nn

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.label_kinds import LabelScale, NumberLabels
from chestlab.datamodules.loading.balance import equalising_weights
from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.number_verdict import rounded
from chestlab.experiments.model.head_fitting import FittedHead, HeadData
from chestlab.experiments.model.target import Answers, DecisionSettings, Loss, Monitor, Target
from chestlab.heads.adaptation import LinearCorrection
from chestlab.heads.pipeline import HeadSettings, as_layers, build_regression_head, check_storable_regressor
from chestlab.lightning_modules.class_tree import Node


class Number(Target):
    """One output, which networks and heads learn in standard deviations from the mean of the training labels.

    Calibration turns it into the labels' own unit, so the members of an ensemble can be averaged though each had
    other training labels. `classes` holds only the number's name.
    """

    kind = NumberLabels.name
    lightning_module = "Regressor"
    monitor = Monitor("val/mae", "min")

    @property
    def label_kind(self) -> NumberLabels:
        return NumberLabels(self.classes[0])

    def loss(self, train: ImageSet, balance: bool = False, penalty: float = 0) -> Loss:
        centre, spread = self._scale(train)
        return lambda outputs, label: F.huber_loss(outputs[:, 0].float(), (label.float() - centre) / spread)

    def module_options(self, train: ImageSet, balance: bool, penalty: float) -> dict[str, Any]:
        return self._scale(train)._asdict()

    def check_trained(self, module: nn.Module, train: ImageSet) -> None:
        own = [getattr(module, name, np.nan) for name in LabelScale._fields]
        if not np.allclose(own, self._scale(train)):
            raise ChestlabError(
                "To store a model of a number, pass the Regressor itself, and build it with this DataModule's scale: "
                "Regressor(network, centre=data.label_scale.centre, spread=data.label_scale.spread)."
            )

    def check_head(self, settings: HeadSettings) -> None:
        check_storable_regressor(settings)

    def fit_head(self, data: HeadData) -> FittedHead:
        head, (centre, spread) = build_regression_head(data.settings, data.seed), LabelScale.of(data.labels["train"])
        offered = {"groups": data.groups.to_numpy()}
        if data.strata:
            weights = equalising_weights(*data.strata)
            offered["sample_weight"] = weights / weights.mean()
        options = {
            f"{head.steps[-1][0]}__{key}": one for key, one in offered.items() if has_fit_parameter(head[-1], key)
        }
        head.fit(data.features["train"], (data.labels["train"] - centre) / spread, **options)
        errors = head.predict(data.features["val"]) * spread + centre - data.labels["val"]
        return FittedHead(as_layers(head, are_log_odds=False), float(np.abs(errors).mean()))

    def calibration(
        self, node: Node, outputs: np.ndarray, labels: pd.Series, train: ImageSet, balance: bool
    ) -> LinearCorrection:
        """Only restore the labels' unit.

        Nothing is fitted, so that validation errors can size the prediction interval.
        """
        centre, spread = self._scale(train)
        return LinearCorrection(spread, np.array([centre]))

    def decision(self) -> nn.Module:
        return _Value()

    def averaged(self, outputs: Tensor) -> Tensor:
        return outputs.mean(dim=0)

    def answers(self, probabilities: Tensor, predicted: Tensor, settings: DecisionSettings) -> Answers:
        margin = settings.margin or 0.0
        return Answers(probabilities, predicted, predicted_low=predicted - margin, predicted_high=predicted + margin)

    def check_rule(self, rule: str | None) -> None:
        if rule not in (None, "most_probable"):
            raise ChestlabError(f"A model of a number has no rule, so leave out '{rule}'.")

    @property
    def kinds(self) -> int:
        return 1

    def kind_of(self, answers: Tensor) -> Tensor:
        return torch.zeros_like(answers, dtype=torch.long)

    def output_names(self, has_guard: bool) -> list[str]:
        return [*self.answer_columns, "unfamiliar"] if has_guard else self.answer_columns

    @property
    def answer_columns(self) -> list[str]:
        return ["predicted", "predicted_low", "predicted_high"]

    def answer_cells(self, answer: Answers) -> list[Any]:
        return [answer.predicted, answer.predicted_low, answer.predicted_high]

    def mean_answers(self, predicted: pd.Series) -> dict[str, float]:
        return {self.classes[0]: float(predicted.mean())}

    def mean_in_words(self, name: str, mean: float) -> tuple[str, str]:
        return f"Mean estimate of {name}", rounded(mean)

    def slice_columns(self, alone: Answers) -> dict[str, np.ndarray]:
        return {"predicted": alone.predicted.cpu().numpy()}

    def explained(self, probabilities: Any, predicted: Any) -> str:
        return self.classes[0]

    def support(self, alone: Answers, about: str) -> Tensor:
        """Return ones, as every slice supports a number equally. Only its weight in the pooling sets it apart."""
        return torch.ones_like(alone.predicted)

    def _scale(self, train: ImageSet) -> LabelScale:
        return LabelScale.of(self.encode(train.rows["label"]))


class _Value(nn.Module):
    """The one output is the answer. There are no probabilities, so they have no columns."""

    def forward(self, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return outputs[0][:, :0], outputs[0][:, 0]
