"""95% intervals that respect groups. They cover the choice of test patients, and with repeats that of training.

A test set may hold as few as eight groups, and a bootstrap's percentiles are then too narrow. So the bootstrap gives
only the variance; that gives an effective number of samples, and that a Wilson interval with Student's quantile
(after Korn and Graubard 1998).
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import expit, logit

from chestlab.experiments.evaluation.metrics import figures
from chestlab.experiments.evaluation.predictions import Predictions

_RESAMPLES, _PORTION = 1000, 100

Measure = Callable[[Predictions, np.ndarray], dict[str, np.ndarray]]


class Difference(NamedTuple):
    value: float
    low: float
    high: float


def summarise(predictions: Predictions, measure: Measure = figures) -> dict[str, Any]:
    """`n`, `groups`, each figure, and their `intervals`. What is undefined is None."""
    values = measure(predictions, np.ones((1, len(predictions.label))))
    variances = _variances(predictions, lambda weights: measure(predictions, weights))
    result: dict[str, Any] = {"n": len(predictions.label), "groups": len(set(predictions.group))}
    intervals = {}
    for name, (value,) in values.items():
        defined = not np.isnan(value)
        result[name] = float(np.clip(value, 0, 1)) if defined else None
        intervals[name] = _interval(predictions, name, result[name], variances[name]) if defined else None
    return result | {"intervals": intervals}


def paired_difference(first: Predictions, second: Predictions) -> dict[str, Difference | None]:
    """For each figure, `second - first` on the same samples.

    If `first` pools several repeats, the interval covers the variance of training too.
    """

    def differences(weights: np.ndarray) -> dict[str, np.ndarray]:
        before, after = figures(first, weights), figures(second, weights)
        return {name: after[name] - before[name] for name in before}

    by_repeat = differences(first.repeat_rows.astype(float))
    share_groups = sum(len(set(first.group[rows])) for rows in first.repeat_rows) > len(set(first.group))
    # Repeats on different patients vary with the patients too, so adding both margins would count those twice.
    combine = np.hypot if share_groups else np.maximum
    variances, result = _variances(first, differences), dict[str, Difference | None]()
    for name, (value,) in differences(np.ones((1, len(first.label)))).items():
        groups, _, quantile = _evidence(first, name)
        between_patients = quantile * np.sqrt(variances[name]) if groups > 1 else 2
        margin = combine(between_patients, margin_of_mean(by_repeat[name]))
        ends = max(value - margin, -1), min(value + margin, 1)
        result[name] = None if np.isnan(value) else Difference(float(value), *map(float, ends))
    return result


def margin_of_mean(values: np.ndarray, least_variance: float = 0) -> float:
    """Half the width of Student's interval, over the values that are defined; 0 for fewer than two."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return 0
    return float(stats.t.ppf(0.975, len(values) - 1) * np.sqrt(max(values.var(ddof=1), least_variance) / len(values)))


def wilson(value: float, n: float, quantile: float) -> list[float]:
    spread = quantile**2 / n
    centre, margin = value + spread / 2, np.sqrt(spread * value * (1 - value) + spread**2 / 4)
    low, high = (centre - margin) / (1 + spread), (centre + margin) / (1 + spread)
    return [float(np.clip(low, 0, value)), float(np.clip(high, value, 1))]


def _interval(predictions: Predictions, name: str, value: float, variance: float) -> list[float]:
    groups, samples, quantile = _evidence(predictions, name)
    binomial = value * (1 - value)
    if binomial < 1e-12 or groups == 1:  # no resample differs, so all that is known is how many groups agreed
        return wilson(value, groups, stats.norm.ppf(0.975))
    if name == "auc" and variance > 1e-12:  # no proportion of samples; in simulation it is covered better as a logit
        margin = quantile * np.sqrt(variance) / binomial
        return [float(expit(logit(value) + sign * margin)) for sign in (-1, 1)]
    return wilson(value, min(samples, binomial / max(variance, 1e-12)), quantile)


def _evidence(predictions: Predictions, name: str) -> tuple[int, int, float]:
    """How many groups and samples bear on a figure, and Student's quantile for them."""
    rows = np.ones(len(predictions.label), bool)
    if predictions.is_binary:
        actual, called = (x == predictions.positive_index for x in (predictions.label, predictions.predicted))
        rows = {"recall": actual, "specificity": ~actual, "precision": called, "npv": ~called}.get(name, rows)
    groups = len(set(predictions.group[rows]))
    freedom = groups - len(set(predictions.label[rows]))
    return groups, int(rows.sum()), float(stats.t.ppf(0.975, max(freedom, 1)))


def _variances(predictions: Predictions, compute: Callable[[np.ndarray], dict[str, np.ndarray]]) -> dict[str, float]:
    draws = pd.concat([pd.DataFrame(compute(weights)) for weights in _resamples(predictions)])
    return draws.var().fillna(0).to_dict()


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
                weights[:, members] = (
                    random.multinomial(size - 1, np.full(size, 1 / size), _PORTION) * size / (size - 1)
                )
        yield weights[:, group]
