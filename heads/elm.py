"""The extreme learning machine and the Schmidt neural network."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from chestlab.heads.calibration import fit_logit_scale
from chestlab.heads.ridge import solve_ridge

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "sigmoid": expit,
    "relu": lambda values: values.clip(min=0),
}


class ELMClassifier(ClassifierMixin, BaseEstimator):
    """A random hidden layer, then an output layer without bias that is solved in closed form.

    Inputs are standardised internally. Probabilities are a softmax whose temperature is fitted on leave-one-out
    predictions, so they do not inherit the optimism of the training fit.

    Parameters
    ----------
    n_hidden : number of random hidden units.
    activation : "tanh", "sigmoid" or "relu".
    alpha : ridge penalty, or "auto" for the one with the least leave-one-out error.
    class_weight : None, "balanced", or a mapping from class to weight.
    random_state : seed of the hidden layer.

    Attributes
    ----------
    hidden_weights_, hidden_bias_ : the hidden layer, with the standardisation folded in.
    output_weights_, output_bias_ : the output layer, with the temperature folded in.
    alpha_ : the penalty used.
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
        """Fit the output layer. A sample weight of k counts as k copies of the sample."""
        self._check_parameters()
        features, labels = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        copies = _checked_weights(sample_weight, labels)
        features, labels, copies = features[copies > 0], labels[copies > 0], copies[copies > 0]
        self.classes_, target = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("Fitting needs at least two classes, but the weighted samples hold only one class.")
        importance = compute_class_weight(self.class_weight, classes=self.classes_, y=labels, sample_weight=copies)
        weight = copies * importance[target]

        self._draw_hidden_layer(features, copies)
        solution = solve_ridge(
            self._hidden(features),
            2 * np.eye(len(self.classes_))[target] - 1,
            weight,
            own_weight=copies.clip(max=1) * importance[target],
            alpha=None if self.alpha == "auto" else float(self.alpha),
            fit_intercept=self._has_output_bias,
        )
        scale = fit_logit_scale(solution.left_out, target, weight)
        self.output_weights_, self.output_bias_ = scale * solution.coef, scale * solution.intercept
        self.alpha_ = solution.alpha
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Logits (n, classes); with two classes, the log odds (n,) of the second."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        return softmax(self._logits(X), axis=1)

    def predict(self, X: ArrayLike) -> np.ndarray:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    def _check_parameters(self) -> None:
        check_scalar(self.n_hidden, "n_hidden", Integral, min_val=1)
        if self.alpha != "auto":
            check_scalar(self.alpha, "alpha", Real, min_val=0, include_boundaries="neither")
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {self.activation!r}.")

    def _draw_hidden_layer(self, features: np.ndarray, copies: np.ndarray) -> None:
        random = check_random_state(self.random_state)
        scaler = StandardScaler().fit(features, sample_weight=copies)
        n_features = features.shape[1]
        # Unit variance before the activation, whatever the number of features, keeps it out of saturation.
        weights = random.standard_normal((n_features, self.n_hidden)) / np.sqrt(n_features)
        self.hidden_weights_ = weights / scaler.scale_[:, None]
        self.hidden_bias_ = random.uniform(-1, 1, self.n_hidden) - scaler.mean_ @ self.hidden_weights_

    def _hidden(self, features: np.ndarray) -> np.ndarray:
        return ACTIVATIONS[self.activation](features @ self.hidden_weights_ + self.hidden_bias_)

    def _logits(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self)
        features = validate_data(self, X, dtype=np.float64, reset=False)
        return self._hidden(features) @ self.output_weights_ + self.output_bias_


class SNNClassifier(ELMClassifier):
    """An `ELMClassifier` whose output layer has a bias, which is not penalised. It takes the same parameters."""

    _has_output_bias = True


def _checked_weights(sample_weight: ArrayLike | None, labels: np.ndarray) -> np.ndarray:
    if sample_weight is None:
        return np.ones(len(labels))
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    check_consistent_length(weights, labels)
    if weights.ndim != 1 or (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must hold one weight per sample, none negative and not all zero.")
    return weights
