"""Predictions of several findings for each sample."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.findings import UNKNOWN, as_label, truth_of
from chestlab.experiments.metrics.predictions import Predictions

FEWEST_TO_SCORE = 3  # patients or groups with the finding, and as many without


class FindingPredictions(Predictions):
    """Predictions of findings, which `classes` names.

    `label`, `predicted`, `probability` and `threshold` have the shape (samples, findings).
    """

    kind = "findings"

    @staticmethod
    def _encoded(cells: pd.Series, classes: list[str]) -> np.ndarray:
        return truth_of(cells, classes)

    @staticmethod
    def stored_answers(table: pd.DataFrame) -> pd.DataFrame | None:
        return table.filter(regex="^[py]_") if table.filter(regex="^p_").notna().all(axis=None) else None

    @property
    def errors(self) -> np.ndarray:
        return (np.abs(self.label - self.probability) * (self.label != UNKNOWN)).max(axis=1)

    @property
    def scored_findings(self) -> list[str]:
        """The findings that enough groups have, and enough do not have, to be scored."""
        enough = (
            min(len(set(self.group[truth == value])) for value in (0, 1)) >= FEWEST_TO_SCORE for truth in self.label.T
        )
        return [name for name, is_enough in zip(self.classes, enough, strict=True) if is_enough]

    def for_scoring(self) -> Predictions:
        """Return binary predictions with a row for each sample and scored finding whose truth is known."""
        return self._stacked(self.scored_findings)

    def each_against_the_rest(self) -> dict[str, Any]:
        return {name: self._stacked([name]) for name in self.scored_findings}

    def pooled(self, column: str) -> Self:
        """Return one prediction for each value of a column, such as `patient`. A sample without a value stands alone.

        A finding is truly present if any sample has it, and absent if none may have it. The model's rule decides on
        the mean probabilities.
        """
        unit, first = self._units(column)
        own, truths = self.at(first), pd.DataFrame(self.label).groupby(unit)
        probability = pd.DataFrame(self.probability).groupby(unit).mean().to_numpy()
        label = np.where(truths.max() == 1, 1, truths.min())
        if own.by_threshold and own.threshold is not None:
            predicted = probability >= own.threshold
        else:
            predicted = probability > 0.5
        return replace(own, label=label, predicted=predicted.astype(int), probability=probability)

    def _stacked(self, findings: list[str]) -> Predictions:
        rows, columns = np.nonzero((self.label != UNKNOWN) & np.isin(self.classes, findings))
        own, score = self.at(rows), self.probability[rows, columns]
        return Predictions(
            ["absent", "present"],
            "present",
            self.label[rows, columns],
            self.predicted[rows, columns].astype(int),
            np.column_stack([1 - score, score]),
            own.group,
            own.repeat,
            own.attributes,
            threshold=None if self.threshold is None else self.threshold[rows, columns],
            fold=own.fold,
            left_out=own.left_out,
            finding=np.array(self.classes, object)[columns],
        )

    def _answers(self) -> dict[str, Any]:
        names = np.array(self.classes, object)
        columns: dict[str, Any] = {
            "label": [as_label(names[row == 1], names[row == UNKNOWN]) for row in self.label],
            "predicted": [as_label(names[row == 1]) for row in self.predicted],
        }
        columns |= {f"p_{name}": values for name, values in zip(names, self.probability.T, strict=True)}
        columns["unfamiliar"] = self.unfamiliar
        if self.threshold is not None:
            above = (self.probability >= self.threshold).T
            columns |= {f"above_threshold_{name}": values for name, values in zip(names, above, strict=True)}
        truths = pd.DataFrame(self.label.astype(str)).replace(str(UNKNOWN), "").to_numpy().T
        return columns | {f"y_{name}": values for name, values in zip(names, truths, strict=True)}
