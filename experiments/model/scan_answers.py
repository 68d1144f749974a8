"""The prediction for a whole scan, and how much each slice contributed to it."""

from typing import NamedTuple

import numpy as np
import torch

from chestlab.experiments.model.encoding import Encoding
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.precision import full_float32
from chestlab.experiments.model.target import Answers


class ScanAnswer(NamedTuple):
    """The prediction for one scan.

    Attributes:
        answers: The scan's answer, as one row.
        slices: What each slice would be predicted as on its own, by output column.
        scores: Each slice's contribution. They add up to 1.
    """

    answers: Answers
    slices: dict[str, np.ndarray]
    scores: np.ndarray

    def deciding(self, count: int) -> np.ndarray:
        """Return the indices of the `count` slices with the highest scores, highest first."""
        return np.argsort(-self.scores, kind="stable")[:count]


def answer_scan(model: Model, slices: Encoding, about: str | None = None) -> ScanAnswer:
    """Predict for one scan, and score its slices.

    A slice's score is its weight in the pooling, times how strongly it supports the class on its own.

    Args:
        model: The model.
        slices: The encoding of the scan's slices.
        about: The class to score the slices for. By default it is the predicted one.
    """
    with torch.no_grad(), full_float32():
        answers, alone = model.conclude_scan(slices), model.conclude(slices, precise=True)
        about = about or model.target.explained(answers.probabilities[0], answers.predicted[0])
        scores = model.slice_weights(slices.features) * model.target.support(alone, about) + 1e-30
    return ScanAnswer(answers, model.target.slice_columns(alone), (scores / scores.sum()).cpu().numpy())
