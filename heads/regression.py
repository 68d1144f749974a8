"""Heads that predict a number: ridge regression on the features, or on an ELM's or SNN's random layer."""

from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_consistent_length, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from chestlab.heads.elm import ACTIVATIONS, RandomLayer, checked_weights
from chestlab.heads.ridge import ScoredRows, solve_ridge

_MOST_SCORED = 2000  # rows; enough to choose one penalty
_FOLDS = 4  # one of which is held out


class RidgeRegressor(RegressorMixin, BaseEstimator):
    """Linear regression with a ridge penalty, which by default it chooses itself.

    Args:
        alpha: The penalty, or "auto" for the one with the least error on rows that are left out.

    Attributes:
        output_weights_: (inputs, 1).
        output_bias_: (1,).
        alpha_: The penalty that was used.
    """

    _fits_intercept: ClassVar[bool] = True

    def __init__(self, *, alpha: float | str = "auto") -> None:
        self.alpha = alpha

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Fit the output layer in closed form.

        Args:
            X: Features (n, features).
            y: Numbers (n,).
            sample_weight: A weight of k counts as k copies of the sample.
            groups: Each row's patient. The penalty is then chosen on a quarter of the groups. Without them each row is
                left out in turn, which favours too small a penalty if rows resemble each other.

        Raises:
            ValueError: If a parameter or an argument is not valid.
        """
        if self.alpha != "auto":
            check_scalar(self.alpha, "alpha", Real, min_val=0, include_boundaries="neither")
        features, values = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        check_consistent_length(values, groups)
        weight = checked_weights(sample_weight, values)
        features, values, used = features[weight > 0], values[weight > 0], np.flatnonzero(weight)
        weight, inputs = weight[used], self._fit_inputs(features, weight[used])
        mean = np.average(values, weights=weight)
        targets = (values - mean)[:, None]

        alpha = None if self.alpha == "auto" else float(self.alpha)
        if alpha is None and groups is not None and (held_out := _some_groups(np.asarray(groups)[used])).any():
            rows = _at_most(np.flatnonzero(held_out))
            unseen = ScoredRows(rows, np.zeros(len(rows)), weight[rows])
            alpha = solve_ridge(inputs, targets, weight * ~held_out, unseen, None, self._fits_intercept).alpha
        rows = _at_most(np.arange(len(values)))
        in_turn = ScoredRows(rows, weight[rows].clip(max=1), weight[rows])
        solution = solve_ridge(inputs, targets, weight, in_turn, alpha, self._fits_intercept)
        self.output_weights_, self.output_bias_, self.alpha_ = solution.coef, solution.intercept + mean, solution.alpha
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return a number for each row of features."""
        check_is_fitted(self)
        values = validate_data(self, X, dtype=np.float64, reset=False)
        *hidden, (weights, bias, _) = self.layers()
        for hidden_weights, hidden_bias, activation in hidden:
            values = ACTIVATIONS[activation](values @ hidden_weights + hidden_bias)
        return (values @ weights + bias)[:, 0]

    def layers(self) -> list[tuple[np.ndarray, np.ndarray, str]]:
        """Return the weights, the bias and the activation of each fitted layer."""
        return [(self.output_weights_, self.output_bias_, "identity")]

    def _fit_inputs(self, features: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return what the output layer is fitted on."""
        return features


class ELMRegressor(RandomLayer, RidgeRegressor):
    """A random hidden layer, then an output layer without bias that predicts the distance from the mean.

    Args:
        n_hidden: The number of random hidden units.
        activation: "tanh", "sigmoid" or "relu".
        alpha: The ridge penalty, or "auto".
        random_state: The seed of the hidden layer.
    """

    _fits_intercept = False

    def __init__(
        self, n_hidden: int = 1000, *, activation: str = "tanh", alpha: float | str = "auto", random_state: Any = None
    ) -> None:
        self.n_hidden = n_hidden
        self.activation = activation
        self.alpha = alpha
        self.random_state = random_state

    def layers(self) -> list[tuple[np.ndarray, np.ndarray, str]]:
        return [(self.hidden_weights_, self.hidden_bias_, self.activation), *super().layers()]

    def _fit_inputs(self, features: np.ndarray, weight: np.ndarray) -> np.ndarray:
        self._check_layer()
        return self._fit_hidden_layer(features, weight)


class SNNRegressor(ELMRegressor):
    """An `ELMRegressor` whose output layer has a bias, which is not penalised. It takes the same parameters."""

    _fits_intercept = True


def _some_groups(groups: np.ndarray) -> np.ndarray:
    """Return which rows belong to a fixed draw of the groups. None do if there is only one."""
    names, number = np.unique(groups, return_inverse=True)
    return (np.random.default_rng(0).permutation(len(names)) % _FOLDS == 1)[number]


def _at_most(rows: np.ndarray) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:_MOST_SCORED])
