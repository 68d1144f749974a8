"""One answer for a whole scan, and which of its slices decided."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from chestlab.datamodules.series import rejoined_series
from chestlab.experiments.model.batching import BATCH_SIZE, as_input
from chestlab.experiments.model.model import Answers, Model
from chestlab.experiments.model.precision import full_float32
from chestlab.experiments.predict.inputs import Item


class ScanAnswer(NamedTuple):
    answers: Answers  # of one row
    probabilities: np.ndarray  # (slices, classes): of each slice alone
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
            model.conclude(features, None, precise=True).probabilities,
        )
        chosen = model.card.classes.index(
            about or model.target.explained(answers.probabilities[0], answers.predicted[0])
        )
        scores = model.slice_weights(features) * alone[:, chosen] + 1e-30
    return ScanAnswer(answers, alone.cpu().numpy(), (scores / scores.sum()).cpu().numpy())


def whole_scans(items: Iterable[Item]) -> Iterator[tuple[str, list[Item]]]:
    """Each scan's name and its slices in order. The files of several series may be mixed in one folder."""
    open_scans: dict[tuple[Path, str], list[Item]] = {}

    def close(keys: list[tuple[Path, str]]) -> Iterator[tuple[str, list[Item]]]:
        scans = _by_scan([item for key in keys for item in open_scans.pop(key)])
        for (place, name), members in scans.items():
            is_alone = sum(other == place for other, _ in scans) == 1
            slices = sorted(members, key=lambda item: item.position)
            yield slices[0].path if len(slices) == 1 else str(place) if is_alone else f"{place}#{name[:24]}", slices

    for item in items:
        if item.scan not in open_scans:
            yield from close([key for key in open_scans if not item.scan[0].is_relative_to(key[0])])
        open_scans.setdefault(item.scan, []).append(item)
    yield from close(list(open_scans))


def _by_scan(items: list[Item]) -> dict[tuple[Path, str], list[Item]]:
    """As in training, slices that have a series UID each are one scan if they stack."""
    series = [item.series[1] if item.series else "" for item in items]
    joined = rejoined_series(series, [item.stack for item in items], [item.position for item in items])
    scans: dict[tuple[Path, str], list[Item]] = {}
    for item, before, after in zip(items, series, joined, strict=True):
        scans.setdefault(item.scan if after == before else (item.scan[0], after), []).append(item)
    return scans
