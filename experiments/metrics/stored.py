"""Telling which kind of predictions a stored table holds."""

import pandas as pd

from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.number_predictions import NumberPredictions
from chestlab.experiments.metrics.predictions import Predictions


def type_of_table(table: pd.DataFrame) -> type[BasePredictions]:
    """Return the class of predictions that `table`, from a predictions.csv, holds. Its columns show which."""
    if "predicted_low" in table:
        return NumberPredictions
    return FindingPredictions if table.columns.str.startswith("y_").any() else Predictions


def predictions_in(table: pd.DataFrame, positive: str | None) -> BasePredictions:
    """Build predictions of the right kind from `table` and `positive`, as `BasePredictions.from_table` does."""
    return type_of_table(table).from_table(table, positive)
