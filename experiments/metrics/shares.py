"""A share of samples, such as the ill ones that were found, and how closely it is known."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtrit

NORMAL_QUANTILE = float(ndtri(0.975))

# Groups that are nearly all right cannot show whether errors come singly or a patient at a time. This much variance of
# the second kind is assumed, in groups. It tells only where the errors add up to a small part of one group.
_WHOLE_GROUP_VARIANCE = 0.03


class Share(NamedTuple):
    value: float
    size: float  # the number of independent samples that would say as much

    def bounds(self) -> tuple[float, float]:
        """Wilson's, stretched to the exact 90% interval: beside 0 and 1, Wilson's alone can hold as little as 80%."""
        if self.size == 0:
            return 0, 1
        low, high = wilson(self.value, self.size, NORMAL_QUANTILE)
        hits, misses = self.value * self.size, (1 - self.value) * self.size
        return (
            min(low, betaincinv(hits, misses + 1, 0.05)) if hits > 1e-9 else 0,
            max(high, betaincinv(hits + 1, misses, 0.95)) if misses > 1e-9 else 1,
        )


def share_of(values: np.ndarray, rows: np.ndarray, group: np.ndarray, binomial: bool = True) -> Share:
    """The mean in `rows` of values in [0, 1]. Its size lies between their number of groups and of samples.

    `group` numbers the groups from 0. Unless `binomial`, one sample is taken to vary only as much as the values do.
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
    """Student's, for the mean of measurements in [0, 1] of which only the groups are independent."""
    number, mean = np.unique(group, return_inverse=True)[1], values.mean()
    if (groups := number.max() + 1) < 2:
        return 0, 1
    residual = np.bincount(number, values - mean) / len(values)
    margin = student_quantile(groups - 1) * (residual @ residual * groups / (groups - 1)) ** 0.5
    return float(max(mean - margin, 0)), float(min(mean + margin, 1))


def student_quantile(freedom: float) -> float:
    return float(stdtrit(max(freedom, 1), 0.975))


def wilson(value: float, n: float, quantile: float) -> list[float]:
    spread = quantile**2 / n
    centre, margin = value + spread / 2, (spread * value * (1 - value) + spread**2 / 4) ** 0.5
    low, high = (centre - margin) / (1 + spread), (centre + margin) / (1 + spread)
    return [float(min(max(low, 0), value)), float(max(min(high, 1), value))]
