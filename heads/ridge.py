"""Weighted ridge regression with exact leave-one-out predictions."""

from typing import NamedTuple

import numpy as np

# Candidate penalties, as multiples of the mean eigenvalue: that makes them independent of the number of samples.
_RELATIVE_ALPHAS = np.logspace(-5, 2, 15)
_BLOCK = 4096  # rows


class RidgeSolution(NamedTuple):
    """A fitted ridge regression, with the penalty that it used and its leave-one-out predictions."""

    coef: np.ndarray  # (features, outputs)
    intercept: np.ndarray  # (outputs,)
    alpha: float
    left_out: np.ndarray  # (scored rows, outputs): each as predicted by a fit without it


class ScoredRows(NamedTuple):
    """The rows that are left out in turn."""

    positions: np.ndarray
    own_weight: np.ndarray  # the part of a row's weight that leaving it out removes
    weight: np.ndarray  # of its error


def solve_ridge(
    inputs: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray,
    scored: ScoredRows,
    alpha: float | None,
    fit_intercept: bool,
) -> RidgeSolution:
    """Fit a ridge regression by one eigendecomposition, which serves every penalty and survives singular inputs.

    Args:
        inputs: (n, features). Products over rows keep their precision.
        targets: (n, outputs).
        weight: Of each row (n,).
        scored: The rows for which leave-one-out predictions are made.
        alpha: The penalty, or None for the one with the least leave-one-out error.
        fit_intercept: Whether to fit an intercept, which is not penalised.

    Returns:
        The coefficients, the penalty and the leave-one-out predictions.
    """
    total, dtype = weight.sum(), inputs.dtype
    input_mean = (weight / total).astype(dtype) @ inputs if fit_intercept else np.zeros(inputs.shape[1], dtype)
    target_mean = weight @ targets / total if fit_intercept else np.zeros(targets.shape[1])
    centred, residual = inputs - input_mean if fit_intercept else inputs, targets - target_mean

    eigenvalues, eigenvectors = np.linalg.eigh(_gram(centred, weight))
    # Directions below the rounding error hold only that error, which a small penalty would blow up.
    eigenvalues = eigenvalues.clip(min=100 * np.finfo(dtype).eps * max(eigenvalues.mean(), 0))
    correlation = eigenvectors.T @ (centred.T @ (residual * weight[:, None]).astype(dtype))
    rotated = (centred[scored.positions] @ eigenvectors.astype(dtype)).astype(np.float64)

    alphas = _RELATIVE_ALPHAS * max(eigenvalues.mean(), 1e-12) if alpha is None else np.array([alpha])
    shrinkage = 1 / (eigenvalues[:, None] + alphas)  # (features, alphas)
    leverage = scored.own_weight[:, None] * (rotated**2 @ shrinkage + fit_intercept / total)  # (rows, alphas)
    fitted = np.tensordot(rotated, shrinkage[:, :, None] * correlation[:, None], axes=1)  # (rows, alphas, outputs)
    errors = (residual[scored.positions, None] - fitted) / (1 - leverage[:, :, None]).clip(min=1e-9)
    best = int(np.argmin(scored.weight @ (errors**2).sum(axis=2)))
    coef = eigenvectors @ (correlation * shrinkage[:, [best]])
    left_out = targets[scored.positions] - errors[:, best]
    return RidgeSolution(coef, target_mean - input_mean @ coef, float(alphas[best]), left_out)


def _gram(inputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Summed over blocks in float64, so that rounding does not grow with the number of rows."""
    gram, root = np.zeros((inputs.shape[1],) * 2), np.sqrt(weight).astype(inputs.dtype)[:, None]
    for start in range(0, len(inputs), _BLOCK):
        block = inputs[start : start + _BLOCK]
        block = block if (weight == 1).all() else block * root[start : start + _BLOCK]
        gram += block.T @ block
    return gram
