"""Temperature scaling, alone or with a shift for each class."""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax

_ORDINARY_REACH = 50.0  # between a sample's highest and lowest logit
_SHIFT_SPREAD = 2.0  # of a logit, before any sample is seen


def fit_logit_scale(scores: np.ndarray, target: np.ndarray, weight: np.ndarray | None = None) -> float:
    """Fit temperature scaling.

    The labels are smoothed by one sample's worth, so that scores without a single error do not become certainty.

    Args:
        scores: Logits (n, classes).
        target: Class numbers (n,).
        weight: Of each sample; by default equal.

    Returns:
        The positive factor on `scores` that gives the least cross-entropy.
    """
    scores, weight = _tamed(scores), np.ones(len(target)) if weight is None else weight
    doubt = 1 / (max(weight.sum(), np.count_nonzero(weight)) + 1)
    n_classes = scores.shape[1]
    soft_target = (1 - doubt) * np.eye(n_classes)[target] + doubt / n_classes

    def cross_entropy(log_scale: float) -> float:
        log_probability = log_softmax(np.exp(log_scale) * scores.astype(np.float64), axis=1)
        return -np.average((soft_target * log_probability).sum(axis=1), weights=weight)

    # Rounding keeps the search's last digits from telling equivalent inputs apart.
    return float(np.exp(np.round(minimize_scalar(cross_entropy, bounds=(-5, 5), method="bounded").x, 3)))


def fit_balanced_calibration(scores: np.ndarray, target: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    """Fit temperature scaling with a bias for each class, which removes a preference for the common classes.

    A rare class's few samples would set its bias by chance, so the biases are shrunk towards those that centre the
    classes' median scores. They are not shrunk towards 0, because an overfitted network can be very strongly biased.

    Args:
        scores: Logits (n, classes).
        target: Class numbers (n,).
        weight: Of each sample, such that all classes weigh the same.

    Returns:
        `factor` and `bias` (classes,). The calibrated logits are `factor * scores + bias`.
    """
    n_classes, doubt = scores.shape[1], 1 / (weight.sum() + 1)
    medians = np.array([np.median(scores[target == one], axis=0) for one in np.unique(target)], np.float64)
    centre = np.average(medians, axis=0, weights=np.bincount(target, weight)[np.unique(target)])
    scores = _tamed(scores - centre)
    soft_target = weight[:, None] * ((1 - doubt) * np.eye(n_classes)[target] + doubt / n_classes)

    def loss(values: np.ndarray) -> float:
        log_probability = log_softmax(np.exp(values[0]) * scores + values[1:], axis=1)
        return -(soft_target * log_probability).sum() + (values[1:] ** 2).sum() / (2 * _SHIFT_SPREAD**2)

    start = np.r_[np.log(fit_logit_scale(scores, target, weight)), np.zeros(n_classes)]
    values = minimize(loss, start, bounds=[(-5, 5)] + [(None, None)] * n_classes).x.round(3)
    return float(np.exp(values[0])), values[1:] - np.exp(values[0]) * centre


def _tamed(scores: np.ndarray) -> np.ndarray:
    """One absurd score must not set the temperature of all the others."""
    reach = np.ptp(scores, axis=1, keepdims=True)
    limit = max(_ORDINARY_REACH, 10 * np.median(reach))
    return scores * (limit / reach.clip(min=limit))
