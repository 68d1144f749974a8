"""The target for several findings, any number of which can be present in an image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.datamodules.findings import as_label
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.label_kinds import FindingLabels
from chestlab.datamodules.loading.balance import Strata, equalising_weights
from chestlab.experiments.model.head_fitting import FittedHead, HeadData, fit_classifier
from chestlab.experiments.model.target import Answers, DecisionSettings, Loss, Target
from chestlab.heads.adaptation import LinearCorrection
from chestlab.heads.calibration import fit_balanced_calibration
from chestlab.heads.pipeline import side_by_side
from chestlab.lightning_modules.class_tree import Node
from chestlab.lightning_modules.losses import findings_cross_entropy

_MOST_WEIGHT = 20  # the largest weight in the loss for the images of a rare finding


class Findings(Target):
    """The `Target` for findings. One decision gives each finding's log odds, and an answer says which are present."""

    kind = FindingLabels.name

    @property
    def label_kind(self) -> FindingLabels:
        return FindingLabels(self.classes)

    def loss(self, train: ImageSet, balance: bool = False, penalty: float = 0) -> Loss:
        truth = self.encode(train.rows["label"])
        odds = (truth == 0).sum(axis=0) / (truth == 1).sum(axis=0).clip(min=1)
        weights = odds.clip(1 / _MOST_WEIGHT, _MOST_WEIGHT).tolist() if balance else None
        return partial(findings_cross_entropy, weights=weights)

    def balancing_key(self, train: ImageSet) -> Any:
        return True

    def fit_head(self, data: HeadData) -> FittedHead:
        each = [_fit_one_finding(data, number) for number in range(len(self.classes))]
        scores = [one.score for one in each if one and not np.isnan(one.score)]
        return FittedHead(side_by_side([one.layers if one else None for one in each]), float(np.mean(scores or 0.5)))

    def calibration(
        self, node: Node, outputs: np.ndarray, labels: pd.Series, train: ImageSet, balance: bool
    ) -> LinearCorrection:
        scale, shift = np.ones(len(self.classes)), np.zeros(len(self.classes))
        for finding, truth in enumerate(self.encode(labels).T):
            scores, known = outputs[truth >= 0, finding, None] * [-0.5, 0.5], truth[truth >= 0]
            if len(set(known)) > 1:
                weight = equalising_weights(pd.Series(known)) if balance else np.ones(len(known))
                scale[finding], shifts = fit_balanced_calibration(scores, known, weight)
                shift[finding] = shifts[1] - shifts[0]
        return LinearCorrection(scale, shift)

    def decision(self) -> nn.Module:
        return _EachFinding()

    def averaged(self, outputs: Tensor) -> Tensor:
        return F.logsigmoid(outputs).logsumexp(dim=0) - F.logsigmoid(-outputs).logsumexp(dim=0)

    def answers(self, probabilities: Tensor, predicted: Tensor, settings: DecisionSettings) -> Answers:
        threshold = torch.tensor(settings.threshold, dtype=probabilities.dtype, device=probabilities.device)
        above = probabilities >= threshold
        return Answers(probabilities, above.long() if settings.rule == "threshold" else predicted, above)

    @property
    def kinds(self) -> int:
        return 2

    def kind_of(self, answers: Tensor) -> Tensor:
        """Return 0 for an image without findings, and 1 for any other."""
        return answers.abs().amax(dim=1)

    def answer_cells(self, answer: Answers) -> list[Any]:
        present = (name for name, is_present in zip(self.classes, answer.predicted, strict=True) if is_present)
        return [as_label(present), *answer.probabilities]

    @property
    def threshold_columns(self) -> list[str]:
        return [f"above_threshold_{name}" for name in self.classes]

    def explained(self, probabilities: Any, predicted: Any) -> str:
        return self.classes[int(torch.as_tensor(probabilities).argmax())]


class _EachFinding(nn.Module):
    def forward(self, logits: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return logits[0].sigmoid(), (logits[0] > 0).long()


def _fit_one_finding(data: HeadData, number: int) -> FittedHead | None:
    """Fit on the images whose truth is known. Return None if training has too few with the finding, or without."""
    known = {part: labels[:, number] >= 0 for part, labels in data.labels.items()}
    features = {part: data.features[part][rows] for part, rows in known.items()}
    labels = {part: data.labels[part][rows, number] for part, rows in known.items()}
    if np.bincount(labels["train"], minlength=2).min() < 2 or len(labels["train"]) < data.settings.components:
        return None
    sites = data.strata.sites[known["train"]] if data.strata and data.strata.sites is not None else None
    classes = pd.Series(labels["train"] if data.balance else np.zeros(len(labels["train"])))
    strata = Strata(classes, sites) if data.balance or sites is not None else None
    groups = data.groups[known["train"]]
    return fit_classifier(replace(data, features=features, labels=labels, groups=groups, strata=strata))
