"""Predictions of a number for each sample, and their metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.intervals import margin_of_mean, trainings_of
from chestlab.experiments.metrics.results import Difference, NumberScores
from chestlab.experiments.metrics.shares import share_of, student_quantile

COVERAGE = 0.9  # the share of true values that the intervals around predictions are meant to hold

_ENDS = ["predicted_low", "predicted_high"]
_RESAMPLES, _PORTION = 1000, 100


@dataclass(frozen=True)
class NumberPredictions(BasePredictions):
    """Predictions of a number, whose name is in `classes`. Labels, predictions and interval ends have shape (n,)."""

    kind = "number"

    classes: list[str]
    label: np.ndarray
    predicted: np.ndarray
    predicted_low: np.ndarray
    predicted_high: np.ndarray
    group: np.ndarray
    repeat: np.ndarray | None = None
    attributes: pd.DataFrame | None = None
    unfamiliar: np.ndarray | None = None
    fold: np.ndarray | None = None
    left_out: np.ndarray | None = None

    @classmethod
    def from_table(cls, table: pd.DataFrame, positive: str | None) -> Self:
        numbers = (table[name].to_numpy(float) for name in ("label", "predicted", *_ENDS))
        return cls(["number"], *numbers, **cls._origins_in(table))

    @staticmethod
    def stored_answers(table: pd.DataFrame) -> pd.DataFrame | None:
        numbers = table.reindex(columns=["label", "predicted", *_ENDS]).apply(pd.to_numeric, errors="coerce")
        return numbers.astype(float) if np.isfinite(numbers).all(axis=None) else None

    def as_decided(self, results: Any, tree: Any, fold: np.ndarray) -> Self:
        return self.but(classes=results.classes)

    @property
    def probability(self) -> np.ndarray:  # type: ignore[override]
        """An empty array of shape (n, 0), because a number has no probabilities."""
        return np.empty((len(self.label), 0))

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.predicted - self.label)

    @property
    def is_covered(self) -> np.ndarray:
        """Whether each true value lies in the interval around its prediction."""
        return (self.predicted_low <= self.label) & (self.label <= self.predicted_high)

    def as_median(self) -> Self:
        """Return the predictions of the best model that ignores the image: the median of these labels."""
        return self.but(predicted=np.full(len(self.label), np.median(self.label)))

    def conformal_margin(self) -> float:
        """Return the half-width of an interval that holds `COVERAGE` of new values, if these samples were held out.

        This is split conformal prediction. Its allowance for a small sample goes by the number of groups, since one
        patient's errors are alike. With fewer than 9 groups it is the largest error, which holds less.
        """
        groups = len(set(self.group))
        return float(np.quantile(self.errors, min(1, COVERAGE * (groups + 1) / groups), method="inverted_cdf"))

    def pooled(self, column: str) -> Self:
        """Return the means for each value of a column, such as `patient`. A sample without a value stands alone."""
        unit, first = self._units(column)
        names = ("label", "predicted", *_ENDS)
        return self.at(first).but(
            **{name: np.bincount(unit, getattr(self, name)) / np.bincount(unit) for name in names}
        )

    def scores(self) -> NumberScores:
        groups, values = len(set(self.group)), self._figures(np.ones((1, len(self.label))))
        draws = [self._figures(weights) for weights in self._resamples()]
        figures, intervals = dict[str, Any](), dict[str, Any]()
        for name, (value,) in values.items():
            figures[name] = float(value) if np.isfinite(value) else None
            margin = _margin(np.concatenate([one[name] for one in draws]), groups) if draws else None
            intervals[name] = None if margin is None or figures[name] is None else _interval(name, value, margin)
        number = pd.factorize(self.group)[0]
        intervals |= {"coverage": share_of(self.is_covered, number >= 0, number).bounds(), "interval_width": None}
        return NumberScores(n=len(self.label), groups=groups, intervals=intervals, **figures)

    def difference_to(self, other: Self) -> dict[str, Difference | None]:
        """Return each metric of `other` minus that of these predictions, on the same samples.

        With several repeats, or three or more folds, each interval covers the variance of training too.
        """

        def differences(weights: np.ndarray) -> dict[str, np.ndarray]:
            before, after = self._figures(weights), other._figures(weights)
            return {name: after[name] - before[name] for name in ("mae", "rmse", "bias", "r2", "coverage")}

        groups, trainings = len(set(self.group)), trainings_of(self)
        draws, by_training = list(map(differences, self._resamples())), differences(trainings.astype(float))
        # Trainings on different patients vary with the patients too, so adding both margins would count those twice.
        combine = np.hypot if sum(len(set(self.group[rows])) for rows in trainings) > groups else np.maximum
        result = dict[str, Difference | None]()
        for name, (value,) in differences(np.ones((1, len(self.label)))).items():
            margin = _margin(np.concatenate([one[name] for one in draws]), groups) if draws else None
            if margin is None or np.isnan(value):
                result[name] = None
                continue
            margin = float(combine(margin, margin_of_mean(by_training[name])))
            result[name] = Difference(float(value), float(value) - margin, float(value) + margin)
        return result

    def _figures(self, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return each figure once for each row of sample `weights` (r, n). An undefined one is NaN."""
        share, centred = weights / weights.sum(axis=1, keepdims=True), self.label - np.median(self.label)
        squared_error, variance = share @ self.errors**2, share @ centred**2 - (share @ centred) ** 2
        return {
            "mae": share @ self.errors,
            "median_mae": share @ np.abs(centred),
            "rmse": np.sqrt(squared_error),
            "bias": share @ (self.predicted - self.label),
            "r2": 1 - squared_error / np.where(variance > 1e-9 * (share @ centred**2), variance, np.nan),
            "coverage": (share @ self.is_covered).clip(0, 1),
            "interval_width": share @ (self.predicted_high - self.predicted_low),
        }

    def _resamples(self) -> Iterator[np.ndarray]:
        """Yield sample weights (r, n) from drawing whole groups, or nothing if there is only one."""
        random, group = np.random.default_rng(0), pd.factorize(self.group)[0]
        if (count := group.max() + 1) > 1:
            for _ in range(_RESAMPLES // _PORTION):
                # Drawing one fewer than there are makes the variance unbiased (Rao and Wu 1988).
                yield random.multinomial(count - 1, np.full(count, 1 / count), _PORTION)[:, group].astype(float)

    def _answers(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("label", "predicted", *_ENDS, "unfamiliar")}


def _margin(draws: np.ndarray, groups: int) -> float | None:
    """Return half the width of Student's 95% interval, from the bootstrap's variance."""
    draws = draws[np.isfinite(draws)]
    return student_quantile(groups - 1) * float(draws.std(ddof=1)) if len(draws) > 1 else None


def _interval(name: str, value: float, margin: float) -> tuple[float, float]:
    """An error's size is positive and skewed, so its interval is taken on a log scale. So is that of 1 - R²."""
    if name == "r2":
        low, high = _interval("rmse", 1 - value, margin)
        return 1 - high, 1 - low
    if name == "bias" or value <= 0:
        return float(value - margin), float(value + margin)
    factor = np.exp(min(margin / value, 5))
    return float(value / factor), float(value * factor)
