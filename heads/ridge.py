"""Weighted ridge regression with exact leave-one-out predictions."""

from typing import NamedTuple

import numpy as np

# Candidate penalties, as multiples of the mean eigenvalue: that makes them independent of the number of samples.
_RELATIVE_ALPHAS = np.logspace(-5, 2, 15)


class RidgeSolution(NamedTuple):
    coef: np.ndarray  # (features, outputs)
    intercept: np.ndarray  # (outputs,)
    alpha: float
    left_out: np.ndarray  # (n, outputs): each row as predicted by a fit without it


def solve_ridge(
    inputs: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray,
    own_weight: np.ndarray,
    alpha: float | None,
    fit_intercept: bool,
) -> RidgeSolution:
    """Solve by one eigendecomposition, which serves every penalty and survives singular inputs.

    `own_weight` is the part of a row's weight that leaving it out removes. If `alpha` is None, the penalty with the
    least leave-one-out error is taken.
    """
    total = weight.sum()
    input_mean = weight @ inputs / total if fit_intercept else np.zeros(inputs.shape[1])
    target_mean = weight @ targets / total if fit_intercept else np.zeros(targets.shape[1])
    centred, residual = inputs - input_mean, targets - target_mean

    weighted = centred * np.sqrt(weight)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(weighted.T @ weighted)
    eigenvalues = eigenvalues.clip(min=0)
    rotated = centred @ eigenvectors
    correlation = rotated.T @ (residual * weight[:, None])

    alphas = _RELATIVE_ALPHAS * max(eigenvalues.mean(), 1e-12) if alpha is None else np.array([alpha])
    shrinkage = 1 / (eigenvalues[:, None] + alphas)  # (features, alphas)
    leverage = own_weight[:, None] * (rotated**2 @ shrinkage + fit_intercept / total)  # (n, alphas)
    errors = [
        (residual - rotated @ (correlation * shrinkage[:, [i]])) / (1 - leverage[:, [i]]).clip(min=1e-9)
        for i in range(len(alphas))
    ]
    best = int(np.argmin([weight @ (error**2).sum(axis=1) for error in errors]))
    coef = eigenvectors @ (correlation * shrinkage[:, [best]])
    return RidgeSolution(coef, target_mean - input_mean @ coef, float(alphas[best]), targets - errors[best])
