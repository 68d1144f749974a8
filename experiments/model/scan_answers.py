"""One answer for a whole scan, and which of its slices decided."""

from typing import NamedTuple

import numpy as np
import torch

from chestlab.experiments.model.encoding import Encoding
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.precision import full_float32
from chestlab.experiments.model.target import Answers


class ScanAnswer(NamedTuple):
    answers: Answers  # of one row
    slices: dict[str, np.ndarray]  # by column, what each slice would be called alone
    scores: np.ndarray  # (slices,), adding up to 1

    def deciding(self, count: int) -> np.ndarray:
        return np.argsort(-self.scores, kind="stable")[:count]


def answer_scan(model: Model, slices: Encoding, about: str | None = None) -> ScanAnswer:
    """Return the answer for the scan with these `slices`.

    A slice's score is its weight in the pooling, times how much it alone speaks for `about`: by default the answer.
    """
    with torch.no_grad(), full_float32():
        answers, alone = model.conclude_scan(slices), model.conclude(slices, precise=True)
        about = about or model.target.explained(answers.probabilities[0], answers.predicted[0])
        scores = model.slice_weights(slices.features) * model.target.support(alone, about) + 1e-30
    return ScanAnswer(answers, model.target.slice_columns(alone), (scores / scores.sum()).cpu().numpy())
