"""One answer for a whole scan, and which of its slices decided."""

from typing import NamedTuple

import numpy as np
import torch

from chestlab.experiments.model.batching import BATCH_SIZE, as_input
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.precision import full_float32
from chestlab.experiments.model.target import Answers


class ScanAnswer(NamedTuple):
    answers: Answers  # of one row
    slices: dict[str, np.ndarray]  # by column, what each slice would be called alone
    scores: np.ndarray  # (slices,), adding up to 1

    def deciding(self, count: int) -> np.ndarray:
        return np.argsort(-self.scores, kind="stable")[:count]


def answer_scan(
    model: Model, pixels: np.ndarray, about: str | None = None, encoded: list[torch.Tensor] | None = None
) -> ScanAnswer:
    """`pixels` is uint8 (slices, size, size). Unless they come `encoded`, the network sees one batch at a time.

    A slice's score is its weight in the pooling, times how much it alone speaks for `about`: by default the answer.
    """
    device = next(model.parameters()).device
    portions = [slice(start, start + BATCH_SIZE) for start in range(0, len(pixels), BATCH_SIZE)]
    with torch.no_grad(), full_float32():
        each = (model.encode(as_input(pixels[some], device)) for some in portions)
        features, lungs = model.parts_of(encoded or [torch.cat(parts) for parts in zip(*each, strict=True)])
        marks = (model.unfamiliar(as_input(pixels[some], device), [one[some] for one in lungs]) for some in portions)
        marked = torch.cat(list(map(torch.as_tensor, marks))) if model.guards else None
        answers, alone = (
            model.conclude_scan(features, marked),
            model.conclude(features, None, precise=True),
        )
        about = about or model.target.explained(answers.probabilities[0], answers.predicted[0])
        scores = model.slice_weights(features) * model.target.support(alone, about) + 1e-30
    return ScanAnswer(answers, model.target.slice_columns(alone), (scores / scores.sum()).cpu().numpy())
