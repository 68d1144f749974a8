"""Temperature scaling."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax


def fit_logit_scale(scores: np.ndarray, target: np.ndarray, weight: np.ndarray | None = None) -> float:
    """The positive factor on `scores` (n, classes) whose softmax best predicts `target` (n,).

    One imagined sample of unknown class is mixed in, so that scores without a single error do not become certainty.
    """
    weight = np.ones(len(target)) if weight is None else weight
    doubt = 1 / (max(weight.sum(), np.count_nonzero(weight)) + 1)
    n_classes = scores.shape[1]
    soft_target = (1 - doubt) * np.eye(n_classes)[target] + doubt / n_classes

    def cross_entropy(log_scale: float) -> float:
        log_probability = log_softmax(np.exp(log_scale) * scores.astype(np.float64), axis=1)
        return -np.average((soft_target * log_probability).sum(axis=1), weights=weight)

    # Rounding keeps the search's last digits from telling equivalent inputs apart.
    return float(np.exp(np.round(minimize_scalar(cross_entropy, bounds=(-5, 5), method="bounded").x, 3)))
