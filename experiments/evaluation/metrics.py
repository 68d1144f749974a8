"""The figures of a set of predictions, under any weighting of its samples. An undefined figure is NaN."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from chestlab.errors import ChestlabError, did_you_mean

METRICS = ("accuracy", "balanced_accuracy", "precision", "recall", "specificity", "f1", "auc")
CALIBRATION_BINS = 10

_HEALTHY = ("normal", "healthy", "control", "negative", "no finding", "no", "false", "0")


def positive_class(classes: Sequence[str], chosen: str | None = None) -> str:
    """The chosen class; else `covid`; else the last that does not sound healthy."""
    if chosen is not None and chosen not in classes:
        raise ChestlabError(
            f"The positive class '{chosen}' is not among {', '.join(classes)}.{did_you_mean(chosen, classes)}"
        )
    if chosen or "covid" in classes:
        return chosen or "covid"
    ill = [
        name for name in classes if name.casefold() not in _HEALTHY and not name.casefold().startswith(("non", "no_"))
    ]
    return (ill or classes)[-1]


@dataclass(frozen=True)
class Predictions:
    classes: list[str]
    positive: str
    label: np.ndarray  # (n,) class numbers
    predicted: np.ndarray  # (n,)
    probability: np.ndarray  # (n, classes)
    group: np.ndarray  # (n,) names
    repeat: np.ndarray | None = None  # (n,) which model predicted, where several are pooled

    @classmethod
    def from_table(cls, table: pd.DataFrame, positive: str) -> Self:
        """From predictions.csv with a `group` column, and perhaps a `repeat` column."""
        classes = [column[2:] for column in table.columns if column.startswith("p_")]
        label, predicted = (pd.Index(classes).get_indexer(table[column]) for column in ("label", "predicted"))
        probability = table[[f"p_{name}" for name in classes]].to_numpy(float)
        repeat = table["repeat"].to_numpy() if "repeat" in table else None
        return cls(classes, positive, label, predicted, probability, table["group"].to_numpy(), repeat)

    def to_table(self, ids: Sequence[str]) -> pd.DataFrame:
        names = np.array(self.classes, object)
        table = pd.DataFrame({"id": list(ids), "label": names[self.label], "predicted": names[self.predicted]})
        return table.assign(**{f"p_{name}": self.probability[:, i] for i, name in enumerate(self.classes)})

    @property
    def positive_index(self) -> int:
        return self.classes.index(self.positive)

    @property
    def confidence(self) -> np.ndarray:
        return self.probability[np.arange(len(self.label)), self.predicted]

    @property
    def confusion(self) -> np.ndarray:
        """Counts, with a row per true class."""
        size = len(self.classes)
        return np.bincount(self.label * size + self.predicted, minlength=size**2).reshape(size, size)

    @property
    def repeat_rows(self) -> np.ndarray:
        """(repeats, n): which samples each repeat predicted."""
        repeat = np.zeros(len(self.label)) if self.repeat is None else self.repeat
        return np.unique(repeat)[:, None] == repeat

    def positive_vs_rest(self, threshold: float | None = None) -> Self:
        """Decided as before or, given a `threshold`, by the positive class's probability."""
        score = self.probability[:, self.positive_index]
        called = self.predicted == self.positive_index if threshold is None else score >= threshold
        return replace(
            self,
            classes=[f"not {self.positive}", self.positive],
            label=(self.label == self.positive_index).astype(int),
            predicted=called.astype(int),
            probability=np.column_stack([1 - score, score]),
        )

    def per_patient(self) -> Self:
        """The mean of each group's probabilities. A patient with two labels counts once for each."""
        means = pd.DataFrame(self.probability).groupby([self.group, self.label]).mean()
        group, label = (means.index.get_level_values(level).to_numpy() for level in (0, 1))
        probability = means.to_numpy()
        return replace(self, label=label, predicted=probability.argmax(axis=1), probability=probability, group=group)


def figures(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    """`METRICS`, once for each row of `weights` (r, n).

    With two classes they are the positive class's; with more, means over the classes that have samples.
    Repeats are scored apart and averaged by their size: a pooled AUC would rank one model's scores against another's.
    """
    if len(repeats := predictions.repeat_rows) == 1:
        return _figures_of_one_model(predictions, weights)
    parts, sizes = [], repeats @ weights.T
    for rows in repeats:
        own = {name: getattr(predictions, name)[rows] for name in ("label", "predicted", "probability")}
        parts.append(_figures_of_one_model(replace(predictions, **own), weights[:, rows]))
    values = {name: np.ma.masked_invalid([part[name] for part in parts]) for name in METRICS}
    return {name: np.ma.filled(np.ma.average(values[name], axis=0, weights=sizes), np.nan) for name in METRICS}


def _figures_of_one_model(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    label, predicted = predictions.label, predictions.predicted
    total, present = weights.sum(axis=1), np.unique(label)
    by_class = {}
    with np.errstate(invalid="ignore", divide="ignore"):
        accuracy = weights @ (label == predicted) / total
        for c in {*present, predictions.positive_index}:
            actual, called = weights @ (label == c), weights @ (predicted == c)
            hits, rejections = weights @ ((label == c) & (predicted == c)), weights @ ((label != c) & (predicted != c))
            by_class[c] = {
                "precision": hits / called,
                "recall": hits / actual,
                "specificity": rejections / (weights @ (label != c)),
                "f1": 2 * hits / (actual + called),
                "auc": _auc(predictions.probability[:, c], label == c, weights),
            }
    averaged = [predictions.positive_index] if len(predictions.classes) == 2 else present
    return {
        "accuracy": accuracy,
        "balanced_accuracy": np.mean([by_class[c]["recall"] for c in present], axis=0),
        **{name: np.mean([by_class[c][name] for c in averaged], axis=0) for name in METRICS[2:]},
    }


def calibration_figures(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Expected calibration error of the predicted class, and the Brier score scaled to [0, 1]."""
    confidence, total = predictions.confidence, weights.sum(axis=1)
    gap = confidence - (predictions.label == predictions.predicted)
    in_bin = np.eye(CALIBRATION_BINS)[confidence_bins(confidence)]
    squared_error = ((predictions.probability - np.eye(len(predictions.classes))[predictions.label]) ** 2).sum(axis=1)
    return {
        "ece": np.abs(weights @ (in_bin * gap[:, None])).sum(axis=1) / total,
        "brier": weights @ squared_error / (2 * total),
    }


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    return (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)


def threshold_for(predictions: Predictions, sensitivity: float) -> float:
    """A threshold that finds at least this share of the positive samples, with the fewest false alarms.

    It lies halfway down to the next negative sample: that margin costs nothing here, and helps on new data.
    """
    binary = predictions.positive_vs_rest()
    negatives, positives = (np.sort(binary.probability[binary.label == side, 1]) for side in (0, 1))
    highest = positives[-max(1, int(np.ceil(sensitivity * len(positives) - 1e-9)))]
    return float(highest + negatives[negatives < highest].max(initial=0)) / 2


def _auc(score: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(score)
    ties = np.unique(score[order], return_index=True)[1]
    positives = np.add.reduceat((weights * is_positive)[:, order], ties, axis=1)
    negatives = np.add.reduceat((weights * ~is_positive)[:, order], ties, axis=1)
    outranked = negatives.cumsum(axis=1) - negatives / 2
    return (positives * outranked).sum(axis=1) / (positives.sum(axis=1) * negatives.sum(axis=1))
