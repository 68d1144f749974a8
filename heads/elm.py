"""The extreme learning machine and the Schmidt neural network."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from chestlab.heads.calibration import fit_logit_scale
from chestlab.heads.ridge import ScoredRows, solve_ridge

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "sigmoid": expit,
    "relu": lambda values: values.clip(min=0),
}
_MOST_SCORED = 2000  # rows, shared among the classes; enough to choose one penalty and one temperature
_BLOCK = 2048  # rows


class RandomLayer:
    """The hidden layer that the classifiers and the regressors share."""

    n_hidden: int
    activation: str
    random_state: Any

    def _check_layer(self) -> None:
        check_scalar(self.n_hidden, "n_hidden", Integral, min_val=1)
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}.")

    def _fit_hidden_layer(self, features: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """Draw the layer, and return its output for `features` in their own precision."""
        random, dtype, n_features = check_random_state(self.random_state), features.dtype, features.shape[1]
        mean, scale = _mean_and_scale(features, copies)
        # Unit variance before the activation, whatever the number of features, keeps it out of saturation.
        self.hidden_weights_ = random.standard_normal((n_features, self.n_hidden)) / (n_features**0.5 * scale[:, None])
        bias = random.uniform(-1, 1, self.n_hidden)
        self.hidden_bias_ = bias - mean @ self.hidden_weights_
        weights, bias = self.hidden_weights_.astype(dtype), bias.astype(dtype)
        hidden = np.empty((len(features), self.n_hidden), dtype)
        for start in range(0, len(features), _BLOCK):
            rows = slice(start, start + _BLOCK)
            hidden[rows] = ACTIVATIONS[self.activation]((features[rows] - mean) @ weights + bias)
        return hidden


class ELMClassifier(RandomLayer, ClassifierMixin, BaseEstimator):
    """An extreme learning machine: a random hidden layer, then an output layer without bias, solved in closed form.

    Inputs are standardised internally. Probabilities are a softmax whose temperature is fitted on leave-one-out
    predictions, so they do not inherit the optimism of the training fit. float32 features are fitted in float32, which
    is twice as fast.

    Args:
        n_hidden: The number of random hidden units.
        activation: "tanh", "sigmoid" or "relu".
        alpha: The ridge penalty, or "auto" for the one with the least leave-one-out error.
        class_weight: None, "balanced", or a mapping from class to weight.
        random_state: The seed of the hidden layer.

    Attributes:
        hidden_weights_: The hidden layer's weights. They and `hidden_bias_` include the standardisation.
        output_weights_: The output layer's weights. They and `output_bias_` include the temperature.
        alpha_: The penalty that was used.
    """

    _has_output_bias: ClassVar[bool] = False

    def __init__(
        self,
        n_hidden: int = 1000,
        *,
        activation: str = "tanh",
        alpha: float | str = "auto",
        class_weight: dict[Any, float] | str | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_hidden = n_hidden
        self.activation = activation
        self.alpha = alpha
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the output layer, and return this estimator.

        Args:
            X: Features (n, F).
            y: Class labels (n,).
            sample_weight: (n,). A weight of k counts as k repeats of the sample.

        Raises:
            ValueError: If a parameter or a weight is invalid, or if there are fewer than two classes.
        """
        self._check_parameters()
        features, labels = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(labels)
        copies = checked_weights(sample_weight, labels)
        if not copies.all():
            features, labels, copies = features[copies > 0], labels[copies > 0], copies[copies > 0]
        self.classes_, target = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("Fitting needs at least two classes, but the weighted samples hold only one class.")
        importance = compute_class_weight(self.class_weight, classes=self.classes_, y=labels, sample_weight=copies)
        weight = copies * importance[target]

        scored = _rows_to_score(target, weight, own_weight=copies.clip(max=1) * importance[target])
        solution = solve_ridge(
            self._fit_hidden_layer(features, copies),
            2 * np.eye(len(self.classes_))[target] - 1,
            weight,
            scored,
            alpha=None if self.alpha == "auto" else float(self.alpha),
            fit_intercept=self._has_output_bias,
        )
        scale = fit_logit_scale(solution.left_out, target[scored.positions], scored.weight)
        self.output_weights_, self.output_bias_ = scale * solution.coef, scale * solution.intercept
        self.alpha_ = solution.alpha
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return the logits (n, classes) of features (n, F); with two classes, the log odds (n,) of the second."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probabilities (n, classes) of features (n, F), in the order of `classes_`."""
        return softmax(self._logits(X), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the most probable class label (n,) of features (n, F)."""
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def _check_parameters(self) -> None:
        self._check_layer()
        if self.alpha != "auto":
            check_scalar(self.alpha, "alpha", Real, min_val=0, include_boundaries="neither")

    def _logits(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        features = validate_data(self, X, dtype=np.float64, reset=False)
        hidden = ACTIVATIONS[self.activation](features @ self.hidden_weights_ + self.hidden_bias_)
        return hidden @ self.output_weights_ + self.output_bias_


class SNNClassifier(ELMClassifier):
    """An `ELMClassifier` whose output layer has a bias, which is not penalised. It takes the same parameters."""

    _has_output_bias = True


def checked_weights(sample_weight: ArrayLike | None, labels: np.ndarray) -> np.ndarray:
    """Return a weight for each label, or raise a ValueError if `sample_weight` does not give one."""
    if sample_weight is None:
        return np.ones(len(labels))
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    check_consistent_length(weights, labels)
    if weights.ndim != 1 or (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must hold one weight per sample, none negative and not all zero.")
    return weights


def _mean_and_scale(features: np.ndarray, copies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """StandardScaler's figures, in one pass that stays in the processor's cache. Its own takes as long as the fit."""
    origin, share = features[0], (copies / copies.sum()).astype(features.dtype)
    first, second = np.zeros((2, features.shape[1]))
    for start in range(0, len(features), 64):
        shifted = features[start : start + 64] - origin  # exactly 0 for a constant feature
        first += share[start : start + 64] @ shifted
        second += share[start : start + 64] @ np.square(shifted, out=shifted)
    scale = np.sqrt((second - first**2).clip(min=0))
    is_constant = scale <= 4 * np.finfo(features.dtype).eps * np.abs(origin)
    return (origin + first).astype(features.dtype), np.where(is_constant, 1, scale)


def _rows_to_score(target: np.ndarray, weight: np.ndarray, own_weight: np.ndarray) -> ScoredRows:
    """All rows of a small class, and a draw of a large one that is weighted to stand for all of it."""
    counts = np.bincount(target)
    most = len(target) if len(target) <= _MOST_SCORED else max(_MOST_SCORED // len(counts), 20)
    order = np.random.default_rng(0).permutation(len(target))
    rows = np.sort(np.concatenate([order[target[order] == number][:most] for number in range(len(counts))]))
    return ScoredRows(rows, own_weight[rows], weight[rows] * (counts / counts.clip(max=most))[target[rows]])
