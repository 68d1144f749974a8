"""Correcting a decision's logits for a new site, from its features there and nothing of the old images."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import logsumexp
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.extmath import randomized_svd

from chestlab.heads.calibration import fit_logit_scale

FEWEST_FOR_PROFILE = 5  # of each choice, so that no mean gives one image's features away
_FADING = 3  # how fast a class's scores fade towards the boundary, with the squared distance of a site
_CONFIDENT_SHARE = 0.03
_MOST_COMPONENTS = 512
_PENALTY, _LOGIT_WEIGHT = 2.0, 0.4  # for features of unit length, and logits of unit spread


class LinearCorrection(NamedTuple):
    """`scale * logits + shift + features @ weights`."""

    scale: float | np.ndarray
    shift: np.ndarray
    weights: np.ndarray | None = None

    def apply(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        return self.scale * logits + self.shift + (0 if self.weights is None else features @ self.weights)


class SiteProfile(NamedTuple):
    """How a decision saw each of its choices on held-out images of its own site."""

    features: np.ndarray  # (choices, features): means
    spread: np.ndarray  # (features,): within the choices
    logits: np.ndarray  # (choices, choices): means
    counts: np.ndarray  # (choices,)

    @classmethod
    def of(cls, features: np.ndarray, logits: np.ndarray, target: np.ndarray) -> Self | None:
        one_hot = np.eye(logits.shape[1])[target]
        if (counts := one_hot.sum(axis=0)).min() < FEWEST_FOR_PROFILE:
            return None
        means, mean_logits = (one_hot.T @ values / counts[:, None] for values in (features, logits))
        return cls(means, (features - means[target]).std(axis=0), mean_logits, counts)

    @classmethod
    def empty(cls, choices: int, width: int) -> Self:
        return cls(np.zeros((choices, width)), np.zeros(width), np.zeros((choices, choices)), np.zeros(choices))


def correct_without_labels(
    profile: SiteProfile, features: np.ndarray, logits: np.ndarray, is_healthy: Sequence[bool]
) -> LinearCorrection:
    """Lower a choice's logit only by what no share of the classes could explain.

    Centring the scores would make a screening site look as ill as the training set. So a choice may average as high as
    if every image were of it. Scores fade at a site whose features lie far from any mix of the old classes, and the
    allowance fades with them. It stays whole for a healthy choice, and where confident calls of the others persist.
    """
    scores, old = _against_the_rest(logits), _against_the_rest(profile.logits)
    own = old.diagonal()
    others = np.array([np.delete(old[:, choice], choice).max() for choice in range(len(own))])
    stays_whole = np.asarray(is_healthy) | (np.quantile(scores, _CONFIDENT_SHARE, axis=0) <= others)
    allowance = own.clip(min=0) * np.where(stays_whole, 1, 1 / (1 + _FADING * _site_distance(profile, features)))
    error = np.sqrt(scores.var(axis=0) * (1 / len(scores) + stays_whole / profile.counts))
    return LinearCorrection(1.0, -(scores.mean(axis=0) - error - allowance).clip(min=0))


class HeadRefit:
    """Ridge regression on a site's features and the old logits, in closed form, with each choice weighed equally."""

    def __init__(self, features: np.ndarray, logits: np.ndarray) -> None:
        """These may include images without labels, as only their scale and directions are taken here."""
        self._features, self._logits = features, logits
        centred = features.astype(np.float64) - features.mean(axis=0)
        scale = 1 / _softened(centred.std(axis=0))
        scale /= max(np.sqrt(np.square(centred * scale).sum(axis=1).mean()), 1e-12)
        axes = randomized_svd(centred * scale, min(_MOST_COMPONENTS, *centred.shape), n_iter=2, random_state=0)[2]
        self._projection = scale[:, None] * axes.T
        self._reduced, self._mean = centred @ self._projection, features.mean(axis=0)
        self._relative = logits - logits.mean(axis=1, keepdims=True)
        self._logit_scale = _LOGIT_WEIGHT / max(np.sqrt(self._relative.var(axis=0).mean()), 1e-12)

    def fit(self, rows: np.ndarray, target: np.ndarray, folds: np.ndarray) -> tuple[LinearCorrection, np.ndarray]:
        """The correction from the labelled `rows`, and their logits by cross-validation, which also calibrate it."""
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


def _against_the_rest(logits: np.ndarray) -> np.ndarray:
    others = np.where(np.eye(logits.shape[1], dtype=bool), -np.inf, logits[:, None, :])
    return logits - logsumexp(others, axis=2)


def _site_distance(profile: SiteProfile, features: np.ndarray) -> float:
    """From the nearest mix of the old classes, squared, in units of the site's own spread, and beyond chance."""
    spread = _softened(profile.spread)
    first, *rest = profile.features / spread
    gap, directions = features.mean(axis=0) / spread - first, (np.array(rest) - first).T
    gap -= directions @ np.linalg.lstsq(directions, gap)[0]
    distance = np.square(gap).mean() / max((features / spread).var(axis=0).mean(), 1e-12)
    return max(0, distance - 1 / len(features) - 1 / profile.counts.min())


def _softened(spread: np.ndarray) -> np.ndarray:
    """So that a nearly dead feature is not blown up."""
    return spread + 0.3 * spread.mean() + 1e-12
