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

    skrebate's own estimator retains every training row; this one retains only `scores_`. ReliefF builds an n x n
    matrix, so it sees a draw of at most `max_samples` rows.
    """

    def __init__(
        self,
        n_features_to_select: int = 4,
        *,
        n_neighbors: int = 10,
        max_samples: int = 2000,
        random_state: int | None = None,
    ) -> None:
        self.n_features_to_select = n_features_to_select
        self.n_neighbors = n_neighbors
        self.max_samples = max_samples
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        from skrebate import ReliefF

        features, labels = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        rows = check_random_state(self.random_state).permutation(len(labels))[: self.max_samples]
        classes, target = np.unique(labels[rows], return_inverse=True)
        varies = np.ptp(features[rows], axis=0) > 0
        self.scores_ = np.full(features.shape[1], -np.inf)
        if varies.any():
            relief = ReliefF(
                n_neighbors=self.n_neighbors,
                categorical_threshold=1,
                label_type="binary" if len(classes) == 2 else "multiclass",  # it would take 11 classes as continuous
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
