"""What the commands return."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pandas import DataFrame

    from chestlab.experiments.metrics.base_predictions import BasePredictions
    from chestlab.experiments.metrics.pretraining import PretrainingResults
    from chestlab.experiments.metrics.results import AnyResults
    from chestlab.experiments.metrics.segmentation import SegmenterResults


class RunResult(NamedTuple):
    """The result of `run` or `evaluate`.

    Attributes:
        path: The output folder.
        results: The contents of metrics.json, as in `results.test.auc`.
        predictions: One prediction for each scored sample. `to_table()` gives the rows of predictions.csv.
    """

    path: Path
    results: "AnyResults"
    predictions: "BasePredictions"


class SegmenterResult(NamedTuple):
    """The result of `run` or `evaluate` when the model is only a lung segmenter.

    Attributes:
        path: The output folder.
        results: The contents of metrics.json.
        predictions: The rows of predictions.csv.
    """

    path: Path
    results: "SegmenterResults"
    predictions: "DataFrame"


class PretrainingResult(NamedTuple):
    """The result of `run` when the recipe only pretrains a backbone.

    Attributes:
        path: The run folder. Give it to another run as `network.checkpoint`.
        results: The contents of metrics.json.
    """

    path: Path
    results: "PretrainingResults"
