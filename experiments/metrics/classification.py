"""Classification metrics under any weighting of the samples, as the bootstrap needs. An undefined metric is NaN."""

from dataclasses import replace

import numpy as np

from chestlab.experiments.metrics.predictions import Predictions

METRICS = ("accuracy", "balanced_accuracy", "precision", "recall", "specificity", "f1", "auc", "npv")
CALIBRATION_BINS = 10
_RANKING = ("auc", "average_precision")  # these compare one sample's probability with another's


def figures(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the `METRICS` once for each weighting of the samples.

    With two classes and a positive one, they are those of the positive class. Otherwise they are means over the classes
    that have samples. Repeats are scored separately and averaged by their size, because a pooled AUC would rank one
    model's scores against another's. Findings are scored separately too, with equal weight, and also get an average
    precision. With sites left out, the AUC and the average precision are means over the sites that have more than one
    class.

    Args:
        predictions: The predictions for n samples.
        weights: Sample weights of shape (r, n).

    Returns:
        An array of shape (r,) for each metric.
    """
    if len(repeats := predictions.part_rows) == 1:
        return _figures_of_one_repeat(predictions, weights)
    sizes = repeats @ weights.T if predictions.finding is None else None
    parts = [_figures_of_one_repeat(_only(predictions, rows), weights[:, rows]) for rows in repeats]
    return {name: _mean_of_defined([part[name] for part in parts], sizes) for name in parts[0]}


def _figures_of_one_repeat(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    pooled = _figures_of_one_model(predictions, weights)
    if predictions.left_out is None:
        return pooled
    sites = [predictions.left_out == site for site in dict.fromkeys(predictions.left_out)]
    each = [
        _figures_of_one_model(_only(predictions, rows), weights[:, rows])
        for rows in sites
        if len(set(predictions.label[rows])) > 1
    ]
    undefined = [np.full(len(weights), np.nan)]
    return pooled | {
        name: _mean_of_defined([site[name] for site in each] or undefined) for name in _RANKING if name in pooled
    }


def _only(predictions: Predictions, rows: np.ndarray) -> Predictions:
    """Select rows. This is faster than `Predictions.at`, because it selects only the fields that the metrics need."""
    own = {name: getattr(predictions, name) for name in ("label", "predicted", "probability", "left_out")}
    return replace(predictions, **{name: values[rows] for name, values in own.items() if values is not None})


def _mean_of_defined(values: list[np.ndarray], weights: np.ndarray | None = None) -> np.ndarray:
    return np.ma.filled(np.ma.average(np.ma.masked_invalid(values), axis=0, weights=weights), np.nan)


def _figures_of_one_model(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    label, predicted = predictions.label, predictions.predicted
    total, present = weights.sum(axis=1), np.unique(label)
    averaged, by_class = [predictions.positive_index] if predictions.is_binary else present, {}
    with np.errstate(invalid="ignore", divide="ignore"):
        accuracy = weights @ (label == predicted) / total
        for c in {*present, *averaged}:
            actual, called = weights @ (label == c), weights @ (predicted == c)
            hits, rejections = weights @ ((label == c) & (predicted == c)), weights @ ((label != c) & (predicted != c))
            by_class[c] = {
                "precision": hits / called,
                "recall": hits / actual,
                "specificity": rejections / (weights @ (label != c)),
                "f1": 2 * hits / (actual + called),
                "auc": _auc(predictions.probability[:, c], label == c, weights),
                "npv": rejections / (weights @ (predicted != c)),
            }
        ranked = (
            {}
            if predictions.finding is None
            else {"average_precision": _average_precision(predictions.probability[:, 1], label == 1, weights)}
        )
    return {
        **ranked,
        "accuracy": accuracy,
        "balanced_accuracy": np.mean([by_class[c]["recall"] for c in present], axis=0),
        **{name: np.mean([by_class[c][name] for c in averaged], axis=0) for name in METRICS[2:]},
    }


def calibration_figures(predictions: Predictions, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the expected calibration error and the Brier score, scaled to [0, 1].

    The arguments are as in `figures`.
    """
    confidence, total = predictions.confidence, weights.sum(axis=1)
    gap = confidence - (predictions.label == predictions.predicted)
    in_bin = np.eye(CALIBRATION_BINS)[confidence_bins(confidence)]
    squared_error = ((predictions.probability - np.eye(len(predictions.classes))[predictions.label]) ** 2).sum(axis=1)
    return {
        "ece": np.abs(weights @ (in_bin * gap[:, None])).sum(axis=1) / total,
        "brier": weights @ squared_error / (2 * total),
    }


def confidence_bins(confidence: np.ndarray) -> np.ndarray:
    """Return the index of the calibration bin for each value of `confidence`."""
    return (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)


def threshold_for(predictions: Predictions, sensitivity: float) -> float:
    """Return the threshold at which `predictions` reach `sensitivity` with the fewest false positives.

    It lies halfway down to the next negative sample. That margin costs nothing here, and helps on new data.
    """
    binary = predictions.positive_vs_rest()
    negatives, positives = (np.sort(binary.probability[binary.label == label, 1]) for label in (0, 1))
    highest = positives[-max(1, int(np.ceil(sensitivity * len(positives) - 1e-9)))]
    return float(highest + negatives[negatives < highest].max(initial=0)) / 2


def _auc(score: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(score)
    ties = np.unique(score[order], return_index=True)[1]
    positives = np.add.reduceat((weights * is_positive)[:, order], ties, axis=1)
    negatives = np.add.reduceat((weights * ~is_positive)[:, order], ties, axis=1)
    outranked = negatives.cumsum(axis=1) - negatives / 2
    return (positives * outranked).sum(axis=1) / (positives.sum(axis=1) * negatives.sum(axis=1))


def _average_precision(score: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    order = np.argsort(-score)
    ties = np.unique(-score[order], return_index=True)[1]
    positives, called = (np.add.reduceat(one[:, order], ties, axis=1) for one in (weights * is_positive, weights))
    precision = positives.cumsum(axis=1) / called.cumsum(axis=1).clip(min=1e-12)
    return (positives * precision).sum(axis=1) / positives.sum(axis=1)
