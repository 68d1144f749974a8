"""ReliefF as a scikit-learn feature selector."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data


class ReliefFSelector(SelectorMixin, BaseEstimator):
    """Keeps the features that skrebate's ReliefF scores highest.

    skrebate's own estimator retains every training row, and this one only the scores.

    Args:
        n_features_to_select: How many features to keep.
        n_neighbors: How many neighbours of each class a sample is compared with.
        max_samples: The most rows that are used, drawn at random, because ReliefF builds an n x n matrix.
        continuous: Whether `y` holds numbers, and not classes.
        random_state: The seed of that draw.

    Attributes:
        scores_: Each feature's score. That of a constant feature is minus infinity.
    """

    def __init__(
        self,
        n_features_to_select: int = 4,
        *,
        n_neighbors: int = 10,
        max_samples: int = 2000,
        continuous: bool = False,
        random_state: int | None = None,
    ) -> None:
        self.n_features_to_select = n_features_to_select
        self.n_neighbors = n_neighbors
        self.max_samples = max_samples
        self.continuous = continuous
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Score the features `X` (n, F) for the classes `y` (n,), and return this selector.

        Raises:
            ValueError: If there are fewer than two samples, or a value is not finite.
        """
        from skrebate import ReliefF

        features, labels = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        rows = check_random_state(self.random_state).permutation(len(labels))[: self.max_samples]
        classes, target = np.unique(labels[rows], return_inverse=True)
        label_type = "binary" if len(classes) == 2 else "multiclass"  # skrebate would take 11 classes as continuous
        if self.continuous:
            label_type, target = "continuous", labels[rows].astype(np.float64)
        varies = np.ptp(features[rows], axis=0) > 0
        self.scores_ = np.full(features.shape[1], -np.inf)
        if varies.any():
            relief = ReliefF(
                n_neighbors=self.n_neighbors,
                categorical_threshold=1,
                label_type=label_type,
            )
            self.scores_[varies] = relief.fit(features[rows][:, varies], target).feature_importances_
        return self

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        best = np.argsort(-self.scores_, kind="stable")[: self.n_features_to_select]
        return np.isin(np.arange(len(self.scores_)), best)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
