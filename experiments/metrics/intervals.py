"""95% intervals that resample whole groups. They cover the choice of test patients and, with repeats, of training.

A test set may hold as few as eight groups, and a bootstrap's percentiles are then too narrow. So the bootstrap is
used only for the variance. This is converted to an effective sample size, which gives a Wilson interval with Student's
quantile (after Korn and Graubard 1998). Where a class is too small to show its variance, `LeastMargins` widens it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.classification import METRICS, figures
from chestlab.experiments.metrics.least_margins import LeastMargins
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Difference
from chestlab.experiments.metrics.shares import NORMAL_QUANTILE, Share, student_quantile, wilson

_RESAMPLES, _PORTION = 1000, 100

Measure = Callable[[Predictions, np.ndarray], dict[str, np.ndarray]]


def summarise(predictions: Predictions, measure: Measure = figures) -> dict[str, Any]:
    """Compute metrics with their 95% intervals.

    Args:
        predictions: The predictions to score.
        measure: Computes the metrics under sample weights, as `figures` does.

    Returns:
        `n`, `groups`, each metric by its name, and their `intervals`. What is undefined is None.
    """
    result: dict[str, Any] = {"n": len(predictions.label), "groups": len(set(predictions.group))}
    predictions = predictions.for_scoring()
    if not len(predictions.label):
        undefined = dict.fromkeys(METRICS if measure is figures else ("ece", "brier"))
        return result | undefined | {"intervals": undefined}
    values = measure(predictions, np.ones((1, len(predictions.label))))
    (draws,), least = _draws(measure, predictions), LeastMargins(predictions)
    intervals: dict[str, list[float] | None] = {}
    for name, (value,) in values.items():
        if np.isnan(value):
            result[name] = intervals[name] = None
            continue
        result[name] = value = float(np.clip(value, 0, 1))
        (low, high), (down, up) = _interval(predictions, name, value, _variance(draws[name])), least.of(name)
        intervals[name] = [float(max(min(low, value - down), 0)), float(min(max(high, value + up), 1))]
    return result | {"intervals": intervals}


def paired_difference(first: Predictions, second: Predictions) -> dict[str, Difference | None]:
    """Return each metric of `second` minus that of `first`, on the same samples, with a 95% interval.

    If `first` pools several repeats, or three or more folds, the interval covers the variance of training too. An
    undefined difference is None.
    """
    first, second = first.for_scoring(), second.for_scoring()
    if not len(first.label):
        return dict.fromkeys(METRICS)

    def differences(weights: np.ndarray) -> dict[str, np.ndarray]:
        before, after = figures(first, weights), figures(second, weights)
        return {name: after[name] - before[name] for name in before}

    trainings = trainings_of(first)
    by_repeat = differences(trainings.astype(float))
    share_groups = sum(len(set(first.group[rows])) for rows in trainings) > len(set(first.group))
    # Repeats on different patients vary with the patients too, so adding both margins would count those twice.
    combine = np.hypot if share_groups else np.maximum
    before, after = _draws(figures, first, second)
    least, disagreements = (LeastMargins(first), LeastMargins(second)), _disagreements(first, second)
    result = dict[str, Difference | None]()
    for name, (value,) in differences(np.ones((1, len(first.label)))).items():
        if np.isnan(value):
            result[name] = None
            continue
        groups, _, quantile = _evidence(first, name)
        variance, unpaired = _variance(after[name] - before[name]), _variance(before[name]) + _variance(after[name])
        # Newcombe's margins for unpaired figures, less the share of the variance that pairing is seen to remove.
        unseen = _unseen_variance(least, name, disagreements)
        newcombe = np.hypot(least[0].of(name)[::-1], least[1].of(name))
        least_margins = newcombe * np.sqrt((variance + unseen) / (unpaired + unseen))
        between_patients = np.maximum(quantile * np.sqrt(variance) if groups > 1 else 2, least_margins)
        down, up = combine(between_patients, margin_of_mean(by_repeat[name]))
        result[name] = Difference(float(value), float(max(value - down, -1)), float(min(value + up, 1)))
    return result


def margin_of_mean(values: np.ndarray, least_variance: float = 0) -> float:
    """Return the half-width of Student's 95% interval for the mean of `values`, or 0 if fewer than two are defined.

    Their variance is taken to be at least `least_variance`.
    """
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return 0
    return float(student_quantile(len(values) - 1) * np.sqrt(max(values.var(ddof=1), least_variance) / len(values)))


def trainings_of(predictions: BasePredictions) -> np.ndarray:
    """Return booleans of shape (models, samples) that say which of `predictions` each trained model made.

    Folds count as separate models only if there are three or more, because two say too little about their variance.
    """
    if predictions.fold is None or len(folds := np.unique(predictions.fold)) < 3:
        return predictions.repeat_rows
    rows = np.concatenate([repeat & (folds[:, None] == predictions.fold) for repeat in predictions.repeat_rows])
    return rows[rows.any(axis=1)]


def _disagreements(first: Predictions, second: Predictions) -> int:
    """Return the smallest number of disagreements in any class, times the number of classes."""
    differ, present = first.predicted != second.predicted, np.unique(first.label)
    return len(present) * min(int(differ[first.label == c].sum()) for c in present)


def _unseen_variance(least: tuple[LeastMargins, LeastMargins], name: str, disagreements: int) -> float:
    """What three more disagreements in each class would add to a difference's variance (after Agresti and Min 2005).

    Two models that agree on a few samples may yet differ on the next. The three fade as real ones are seen.
    """

    def one_sample_more_or_less(share: Share) -> tuple[float, float]:
        step = np.exp(-min(disagreements, share.size, 40) / 8) / max(share.size, 1)
        return max(share.value - step, 0), min(share.value + step, 1)

    return 3 * max(one.of(name, one_sample_more_or_less).max() for one in least) ** 2


def _interval(predictions: Predictions, name: str, value: float, variance: float) -> list[float]:
    groups, samples, quantile = _evidence(predictions, name)
    binomial = value * (1 - value)
    if binomial < 1e-12 or groups == 1:  # no resample differs, so all that is known is how many groups agreed
        return wilson(value, groups, NORMAL_QUANTILE)
    if name == "auc" and variance > 1e-12:  # not a proportion; in simulation a logit interval covers it better
        margin = quantile * np.sqrt(variance) / binomial
        return [float(expit(logit(value) + sign * margin)) for sign in (-1, 1)]
    return wilson(value, min(samples, binomial / max(variance, 1e-12)), quantile)


def _evidence(predictions: Predictions, name: str) -> tuple[int, int, float]:
    """Return how many groups and samples a metric rests on, and Student's quantile for them."""
    rows = np.ones(len(predictions.label), bool)
    if predictions.is_binary:
        actual, called = (x == predictions.positive_index for x in (predictions.label, predictions.predicted))
        rows = {
            "recall": actual,
            "average_precision": actual,
            "specificity": ~actual,
            "precision": called,
            "npv": ~called,
        }.get(name, rows)
    groups = len(set(predictions.group[rows]))
    freedom = groups - len(set(predictions.label[rows]))
    return groups, int(rows.sum()), student_quantile(freedom)


def _draws(measure: Measure, *models: Predictions) -> list[dict[str, np.ndarray]]:
    """For each model, every figure in every resample. The models share their samples, and so their resamples."""
    portions = [[measure(model, weights) for model in models] for weights in _resamples(models[0])]
    return [{name: np.concatenate([p[name] for p in own]) for name in own[0]} for own in zip(*portions, strict=True)]


def _variance(draws: np.ndarray) -> float:
    draws = draws[~np.isnan(draws)]
    return float(draws.var(ddof=1)) if len(draws) > 1 else 0


def _resamples(predictions: Predictions) -> Iterator[np.ndarray]:
    """Sample weights (r, n) from drawing whole groups, within each group's commonest class."""
    random, group = np.random.default_rng(0), pd.factorize(predictions.group)[0]
    counts = np.zeros((group.max() + 1, len(predictions.classes)))
    np.add.at(counts, (group, predictions.label), 1)
    stratum = counts.argmax(axis=1)
    for _ in range(_RESAMPLES // _PORTION):
        weights = np.ones((_PORTION, len(stratum)))
        for members in (np.flatnonzero(stratum == one) for one in pd.unique(stratum)):
            if (size := len(members)) > 1:
                # Drawing one fewer than there are makes the variance unbiased (Rao and Wu 1988).
                drawn = random.integers(size, size=(_PORTION, size - 1)) + size * np.arange(_PORTION)[:, None]
                times = np.bincount(drawn.ravel(), minlength=_PORTION * size).reshape(_PORTION, size)
                weights[:, members] = times * size / (size - 1)
        yield weights[:, group]
