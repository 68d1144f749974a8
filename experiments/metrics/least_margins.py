"""Lower limits on the width of intervals, for test sets that have few samples of a class.

A bootstrap finds no variance in a class of one, or in a few samples that are all right. So each class's rates get
their own bounds, and their effects on a metric are added in squares (the method of variance estimates recovery).
"""

from collections.abc import Callable

import numpy as np
import pandas as pd

from chestlab.experiments.metrics.classification import confidence_bins
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.shares import Share, share_of

Bounds = Callable[[Share], tuple[float, float]]

# Some sizes rest on a model that overstates the variance. Beyond about this many samples they yield to the bootstrap.
_AMPLE = 50


class LeastMargins:
    """The smallest margins that the intervals of `predictions` may have, given the size of each class."""

    def __init__(self, predictions: Predictions) -> None:
        self._predictions, self._group = predictions, pd.factorize(predictions.group)[0]
        self._present = np.unique(predictions.label)
        self._every_class = [_ClassAgainstRest(predictions, c, self._group) for c in range(len(predictions.classes))]
        self._sites = [LeastMargins(one) for one in predictions.by_left_out_site().values() if len(set(one.label)) > 1]

    def of(self, name: str, bounds: Bounds = Share.bounds) -> np.ndarray:
        """Return the margins below and above the metric `name`, if each rate may lie anywhere within its `bounds`."""
        predictions = self._predictions
        if name == "average_precision":  # `_interval` allows for its few positive samples
            return np.zeros(2)
        if name == "ece":  # it is biased upwards, so only patients unlike those seen can put the truth far above it
            return np.array([_calibration_noise(predictions, self._group), self.of("brier", bounds)[1]])
        if name == "auc" and self._sites:  # a mean over them
            parts = [site.of(name, bounds) / len(self._sites) for site in self._sites]
        elif name in ("accuracy", "brier"):
            parts = [one.prevalence * one.margins(name, bounds) for one in self._classes(self._present)]
        elif name == "balanced_accuracy":
            parts = [one.margins("recall", bounds) / len(self._present) for one in self._classes(self._present)]
        else:
            averaged = np.array([predictions.positive_index]) if predictions.is_binary else self._present
            if name == "auc" and len(predictions.classes) == 2:  # the two classes' AUCs are one and the same
                averaged = averaged[:1]
            parts = [one.margins(name, bounds) / len(averaged) for one in self._classes(averaged)]
        return np.linalg.norm(parts, axis=0)

    def _classes(self, numbers: np.ndarray) -> list["_ClassAgainstRest"]:
        return [self._every_class[number] for number in numbers]


class _ClassAgainstRest:
    def __init__(self, predictions: Predictions, number: int, group: np.ndarray) -> None:
        self._predictions, self._number, self._group = predictions, number, group
        self._actual, self._called = predictions.label == number, predictions.predicted == number
        self._shares: dict[str, Share] = {}
        self.prevalence = float(self._actual.mean())

    def margins(self, name: str, bounds: Bounds) -> np.ndarray:
        share = self._share("recall" if name == "accuracy" else name)
        values = np.array([share.value, *bounds(share)])
        if name == "f1":
            values = 2 * values / (1 + values)
        own = np.abs(values[1:] - values[0])
        return np.maximum(own, self._through_rates(name, bounds)) if name in ("precision", "npv", "f1") else own

    def _through_rates(self, name: str, bounds: Bounds) -> np.ndarray:
        """What the bounds of recall and specificity do to a figure that mixes the class with the rest."""
        recall, specificity = self._share("recall"), self._share("specificity")
        hits = self.prevalence * np.array([recall.value, *bounds(recall), recall.value, recall.value])
        rejections = (1 - self.prevalence) * np.array([*[specificity.value] * 3, *bounds(specificity)])
        misses, alarms = self.prevalence - hits, 1 - self.prevalence - rejections
        terms = {"precision": (hits, alarms), "npv": (rejections, misses), "f1": (2 * hits, misses + alarms)}
        right, wrong = terms[name]
        with np.errstate(invalid="ignore"):
            values = right / (right + wrong)
        changes = np.nan_to_num(values[1:] - values[0])  # at a bound there may be no calls left
        return np.hypot(changes[:2], changes[2:])

    def _share(self, name: str) -> Share:
        if name not in self._shares:
            self._shares[name] = self._measure(name)
        return self._shares[name]

    def _measure(self, name: str) -> Share:
        actual, called, group = self._actual, self._called, self._group
        if name == "auc":
            return self._ranked_pairs()
        if name == "brier":
            truth = np.arange(len(self._predictions.classes)) == self._number
            return share_of(((self._predictions.probability - truth) ** 2).sum(axis=1) / 2, actual, group)
        if name in ("recall", "specificity"):
            return share_of(actual == called, actual if name == "recall" else ~actual, group)
        # F1 is 2J / (1 + J), where J is the share of hits among the samples that are in the class or called so.
        rows = {"precision": called, "npv": ~called, "f1": actual | called}[name]
        size = int(rows.sum())  # samples, as groups are allowed for through the rates
        return Share((actual == called)[rows].sum() / max(size, 1), size * (1 + size / _AMPLE))

    def _ranked_pairs(self) -> Share:
        """The AUC, with Hanley and McNeil's variance for the two classes' sizes, in Newcombe's symmetric form."""
        score, actual = self._predictions.probability[:, self._number], self._actual
        outranked = np.zeros(len(score))  # the fraction of the other class that scores below each sample
        for repeat in self._predictions.part_rows:
            for members in (actual, ~actual):
                others, own = np.sort(score[repeat & ~members]), score[repeat & members]
                below = others.searchsorted(own, "left") + others.searchsorted(own, "right")
                outranked[repeat & members] = below / (2 * len(others)) if len(others) else 0.5
        (auc, m), (_, n) = (share_of(outranked, members, self._group) for members in (actual, ~actual))
        size = m * n / (1 + ((m + n) / 2 - 1) * ((1 - auc) / (2 - auc) + auc / (1 + auc)))
        # Their model of the scores would make one sample worth three.
        return Share(auc, min(size * (1 + min(m, n) / _AMPLE), min(m, n) ** 2))


def _calibration_noise(predictions: Predictions, group: np.ndarray) -> float:
    """How much calibration error chance alone may add. Every bin's noise counts as error, whatever its sign."""
    confidence, bins = predictions.confidence, confidence_bins(predictions.confidence)
    gap = confidence - (predictions.label == predictions.predicted)
    deviations = []
    for rows in np.unique(bins)[:, None] == bins:
        size = share_of(gap / 2 + 0.5, rows, group, binomial=False).size
        mean = confidence[rows].mean()
        variance = max(gap[rows].var(), mean * (1 - mean), gap[rows].mean() ** 2 / size)
        deviations.append(rows.mean() * np.sqrt(variance / size))
    # The mean of a sum of half-normal variables, and two of its standard deviations.
    return float(np.sqrt(2 / np.pi) * sum(deviations) + 2 * np.sqrt(1 - 2 / np.pi) * np.linalg.norm(deviations))
