"""The data that a classical head is fitted on, and the fitting of a head for classes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.validation import has_fit_parameter

from chestlab.datamodules.loading.balance import Strata, equalising_weights
from chestlab.heads.pipeline import HeadSettings, Layer, as_layers, build_head


@dataclass(frozen=True)
class HeadData:
    """Features and encoded labels, each by `train` and `val`. Training rows include those of augmented copies.

    Attributes:
        groups: The patient or group of each training row.
        balance: Whether rare labels are to weigh as much as common ones.
        strata: The classes and sites of the training rows that are to weigh the same, if any.
    """

    settings: HeadSettings
    seed: int
    features: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]
    groups: pd.Series
    balance: bool
    strata: Strata | None


class FittedHead(NamedTuple):
    """A fitted head as plain layers, with its validation score."""

    layers: list[Layer]
    score: float  # on the validation rows; NaN if they cannot give one


def fit_classifier(data: HeadData) -> FittedHead:
    """Fit a head on the class numbers in `data`, and return it with its balanced accuracy on the validation rows."""
    settings, equal = data.settings, data.strata
    head, options = build_head(settings, data.seed), {}
    if (
        equal
        and (equal.sites is not None or not settings.class_weight)
        and has_fit_parameter(head[-1], "sample_weight")
    ):
        weights = equalising_weights(*equal)
        if settings.class_weight:  # the head weighs the classes itself
            weights = weights / equalising_weights(equal.classes)
        options[f"{head.steps[-1][0]}__sample_weight"] = weights
    head.fit(data.features["train"], data.labels["train"], **options)
    can_score = len(set(data.labels["val"])) > 1
    score = balanced_accuracy_score(data.labels["val"], head.predict(data.features["val"])) if can_score else np.nan
    return FittedHead(as_layers(head), float(score))
