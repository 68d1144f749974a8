"""Correcting a decision's logits for a new site, from labelled features there and nothing of the old images."""

from typing import NamedTuple

import numpy as np
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.extmath import randomized_svd

from chestlab.heads.calibration import fit_logit_scale

_MOST_COMPONENTS = 512
_PENALTY, _LOGIT_WEIGHT = 2.0, 0.4  # for features of unit length, and logits of unit spread


class LinearCorrection(NamedTuple):
    """`scale * logits + shift + features @ weights`."""

    scale: float | np.ndarray
    shift: np.ndarray
    weights: np.ndarray | None = None

    def apply(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return the corrected logits (n, choices), from the old ones and the features (n, F) of the same samples."""
        return self.scale * logits + self.shift + (0 if self.weights is None else features @ self.weights)


class HeadRefit:
    """Refits a decision at a new site, by ridge regression on the features and the old logits with balanced classes.

    Args:
        features: (n, F) of the site's images. They may include unlabelled ones, which help to set the scale and axes.
        logits: The model's logits (n, choices) for them.
    """

    def __init__(self, features: np.ndarray, logits: np.ndarray) -> None:
        """Standardise the features and reduce them to their principal components."""
        self._features, self._logits = features, logits
        self._mean, self._projection, self._reduced = _components(features)
        self._relative = logits - logits.mean(axis=1, keepdims=True)
        self._logit_scale = _LOGIT_WEIGHT / max(np.sqrt(self._relative.var(axis=0).mean()), 1e-12)

    def fit(self, rows: np.ndarray, target: np.ndarray, folds: np.ndarray) -> tuple[LinearCorrection, np.ndarray]:
        """Fit and calibrate a correction.

        Args:
            rows: The positions (m,) of the labelled images.
            target: Their class numbers (m,).
            folds: Their fold numbers (m,), for the cross-validation that calibrates the correction.

        Returns:
            The correction, and the out-of-fold logits (m, choices).
        """
        held_out = np.zeros((len(rows), self._logits.shape[1]))
        for fold in np.unique(folds):
            inside, outside = folds != fold, rows[folds == fold]
            correction = self._solve(rows[inside], target[inside])
            held_out[~inside] = correction.apply(self._logits[outside], self._features[outside])
        weight = compute_sample_weight("balanced", target)
        factor = max(fit_logit_scale(held_out, target, weight), 0.5)  # few labels must not flatten every answer
        scale, shift, weights = self._solve(rows, target)
        return LinearCorrection(factor * scale, factor * shift, factor * np.asarray(weights)), factor * held_out

    def _solve(self, rows: np.ndarray, target: np.ndarray) -> LinearCorrection:
        """One problem for all choices, since they share the factor on their old logits."""
        choices, weight = self._logits.shape[1], compute_sample_weight("balanced", target)
        wanted, old = 2 * np.eye(choices)[target] - 1, self._logit_scale * self._relative[rows]
        ridge = Ridge(_PENALTY).fit(self._reduced[rows], np.hstack([wanted, old]), weight)
        # What the features leave of the labels is regressed on what they leave of the old logits.
        left = np.hstack([wanted, old]) - ridge.predict(self._reduced[rows])
        gain = (weight @ (left[:, :choices] * old)).sum() / (
            (weight @ (left[:, choices:] * old)).sum() + choices * _PENALTY
        )
        gain = max(gain, 0)
        weights = self._projection @ (ridge.coef_[:choices] - gain * ridge.coef_[choices:]).T
        shift = ridge.intercept_[:choices] - gain * ridge.intercept_[choices:] - self._mean @ weights
        return LinearCorrection(float(gain * self._logit_scale), shift, weights)


class NumberRefit:
    """Refits a number at a new site, by ridge regression of its errors on the features and the old estimate.

    The penalty pulls towards the old model, so with few labels little but a constant offset is corrected.

    Args:
        features: (n, F) of the site's images.
        estimates: The model's estimates (n, 1) for them.
    """

    def __init__(self, features: np.ndarray, estimates: np.ndarray) -> None:
        """Standardise the features and reduce them to their principal components."""
        self._mean, self._projection, reduced = _components(features)
        self._estimates, self._scale = estimates[:, 0], _LOGIT_WEIGHT / max(float(estimates.std()), 1e-6)
        self._inputs = np.column_stack([reduced, self._scale * self._estimates])

    def fit(self, rows: np.ndarray, values: np.ndarray) -> LinearCorrection:
        """Return the correction that the true `values` (m,) of the images at the positions `rows` (m,) call for."""
        ridge = Ridge(_PENALTY).fit(self._inputs[rows], values - self._estimates[rows])
        weights = self._projection @ ridge.coef_[:-1, None]
        return LinearCorrection(
            float(1 + self._scale * ridge.coef_[-1]), ridge.intercept_ - self._mean @ weights, weights
        )


def _components(features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features' mean, the projection onto their principal components, and the projected features."""
    centred = features.astype(np.float64) - features.mean(axis=0)
    scale = 1 / _softened(centred.std(axis=0))
    scale /= max(np.sqrt(np.square(centred * scale).sum(axis=1).mean()), 1e-12)
    axes = randomized_svd(centred * scale, min(_MOST_COMPONENTS, *centred.shape), n_iter=2, random_state=0)[2]
    projection = scale[:, None] * axes.T
    return features.mean(axis=0), projection, centred @ projection


def _softened(spread: np.ndarray) -> np.ndarray:
    """So that a nearly dead feature is not blown up."""
    return spread + 0.3 * spread.mean() + 1e-12
