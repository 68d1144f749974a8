"""Proportions, such as a sensitivity, and their intervals when the samples come in groups."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

NORMAL_QUANTILE = float(ndtri(0.975))

# Groups that are nearly all right cannot show whether errors come singly or a patient at a time. This much variance of
# the second kind is assumed, in groups. It tells only where the errors add up to a small part of one group.
_WHOLE_GROUP_VARIANCE = 0.03


class Share(NamedTuple):
    """A proportion and its effective sample size."""

    value: float
    size: float  # the number of independent samples that would be as informative

    def bounds(self) -> tuple[float, float]:
        """Return Wilson's 95% interval, widened to include the exact 90% interval.

        Near 0 and 1, Wilson's interval alone can cover as little as 80%.
        """
        if self.size == 0:
            return 0, 1
        low, high = wilson(self.value, self.size, NORMAL_QUANTILE)
        hits, misses = self.value * self.size, (1 - self.value) * self.size
        return (
            min(low, betaincinv(hits, misses + 1, 0.05)) if hits > 1e-9 else 0,
            max(high, betaincinv(hits + 1, misses, 0.95)) if misses > 1e-9 else 1,
        )


def share_of(values: np.ndarray, rows: np.ndarray, group: np.ndarray, binomial: bool = True) -> Share:
    """Return a mean with its effective sample size, which lies between the number of groups and of samples.

    Args:
        values: A value in [0, 1] for each sample.
        rows: Booleans that select the samples.
        group: Each sample's group, numbered from 0.
        binomial: Assume that a sample has the binomial variance. Otherwise the observed variance is used.
    """
    if not rows.any():
        return Share(0, 0)
    values = values[rows].astype(float)
    mean, weight = float(values.mean().clip(0, 1)), np.bincount(group[rows]) / len(values)
    groups, fewest = np.count_nonzero(weight), 1 / (weight @ weight)
    if groups in (1, len(values)):
        return Share(mean, int(groups))
    residual = np.bincount(group[rows], values - mean) / len(values)
    assumed = _WHOLE_GROUP_VARIANCE / groups
    of_mean = residual @ residual * groups / (groups - 1) + assumed / fewest
    of_sample = (mean * (1 - mean) if binomial else values.var()) + assumed
    # A figure draws on the other groups too, which lend freedom unless they are so many that these few decide it.
    freedom = (groups - 1) * (1 + groups / max(groups, group.max() + 1 - groups))
    size = min(of_sample / of_mean, len(values)) * (NORMAL_QUANTILE / student_quantile(freedom)) ** 2
    return Share(mean, float(max(size, fewest)))


def mean_interval(values: np.ndarray, group: np.ndarray) -> tuple[float, float]:
    """Return Student's 95% interval for the mean of `values` in [0, 1], treating only each `group` as independent."""
    number, mean = np.unique(group, return_inverse=True)[1], values.mean()
    if (groups := number.max() + 1) < 2:
        return 0, 1
    residual = np.bincount(number, values - mean) / len(values)
    margin = student_quantile(groups - 1) * (residual @ residual * groups / (groups - 1)) ** 0.5
    return float(max(mean - margin, 0)), float(min(mean + margin, 1))


def student_quantile(freedom: float) -> float:
    """Return the 97.5% quantile of Student's t distribution with `freedom` degrees of freedom, but at least 1."""
    return float(stdtrit(max(freedom, 1), 0.975))


def wilson(value: float, n: float, quantile: float) -> list[float]:
    """Return Wilson's interval for the proportion `value` of `n` samples, at the normal or Student `quantile`."""
    spread = quantile**2 / n
    centre, margin = value + spread / 2, (spread * value * (1 - value) + spread**2 / 4) ** 0.5
    low, high = (centre - margin) / (1 + spread), (centre + margin) / (1 + spread)
    return [float(min(max(low, 0), value)), float(max(min(high, 1), value))]
