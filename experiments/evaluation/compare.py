"""Finished runs side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from chestlab.experiments.evaluation.intervals import Difference
from chestlab.experiments.evaluation.pooling import count_shared, pool_predictions, shared_difference
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.results import Results, Scores
from chestlab.experiments.run.folder import RunFolder


class Compared(NamedTuple):
    """A run, or a variant's repeats in a study."""

    path: Path
    results: Results  # the first repeat's
    repeats: int
    test: Scores  # over all repeats
    predictions: pd.DataFrame


class Paired(NamedTuple):
    """A run minus the first, on the predictions that they share."""

    path: Path
    shared: int
    figures: dict[str, Difference | None]  # empty if they share none


class Comparison(NamedTuple):
    runs: list[Compared]
    differences: list[Paired]  # for each run but the first


def compare_runs(paths: Sequence[Path]) -> Comparison:
    first, *others = runs = [_read(path) for path in paths]
    return Comparison(runs, [_pair(first, other) for other in others])


def _read(path: Path) -> Compared:
    repeats = [RunFolder(record.parent) for record in sorted(path.glob("seed-*/run.json"))] or [RunFolder(path)]
    results, *others = (folder.results() for folder in repeats)
    predictions = pool_predictions(repeats)
    test = Predictions.from_table(predictions, results.positive).scores() if others else results.test
    return Compared(path, results, len(repeats), test, predictions)


def _pair(first: Compared, other: Compared) -> Paired:
    shared = count_shared(first.predictions, other.predictions)
    figures = shared_difference(first.predictions, other.predictions, first.results.positive) if shared else {}
    return Paired(other.path, shared, figures)
