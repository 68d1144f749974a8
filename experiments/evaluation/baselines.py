"""What the audit's shortcuts predict for the pictures that a model was scored on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from chestlab.datamodules.audit.shortcuts import BASELINES, Baseline, make_folds, site
from chestlab.datamodules.findings import truth_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.predictions import Predictions


def shortcut_predictions(
    folds: Sequence[tuple[ImageSet, ImageSet]], model: Predictions, others: dict[str, Baseline] | None = None
) -> dict[str, Predictions]:
    """Each fold is a training and a test set. Together, the test sets are the pictures of `model`."""
    knows_sites = all(
        train.rows["source"].nunique() > 1 and test.rows["source"].isin(train.rows["source"]).any()
        for train, test in folds
    )
    order = pd.Index(pd.concat(test.rows["id"] for _, test in folds)).get_indexer(model.column("id"))
    baselines = BASELINES | ({"site": site} if knows_sites else {}) | (others or {})
    if isinstance(model, FindingPredictions):
        guesses = {name: _guess_findings(baseline, folds, model)[order] for name, baseline in baselines.items()}
        return {
            name: replace(model, predicted=guess, probability=guess.astype(float)) for name, guess in guesses.items()
        }
    guesses = {
        name: np.searchsorted(model.classes, np.concatenate([baseline(*fold) for fold in folds]))[order]
        for name, baseline in baselines.items()
    }
    one_hot = np.eye(len(model.classes))
    return {name: replace(model, predicted=guess, probability=one_hot[guess]) for name, guess in guesses.items()}


def _guess_findings(
    baseline: Baseline, folds: Sequence[tuple[ImageSet, ImageSet]], model: FindingPredictions
) -> np.ndarray:
    def guess(train: ImageSet, test: ImageSet, name: str) -> np.ndarray:
        truth = truth_of(train.rows["label"], [name])[:, 0]
        if name not in scored or not (truth >= 0).any():
            return np.zeros(len(test), int)
        return baseline(train.assign(label=truth.astype(str)).where(truth >= 0), test).astype(int)

    scored = model.scored_findings
    return np.concatenate([np.column_stack([guess(*fold, name) for name in model.classes]) for fold in folds])


def shortcuts_within(
    images: ImageSet, model: Predictions, others: dict[str, Baseline] | None = None
) -> dict[str, Predictions]:
    """For a set that the model did not train on, by grouped folds of that set. Empty if it is too small."""
    if not isinstance(model, FindingPredictions):
        images = images.assign(label=np.array(model.classes, object)[model.label])
    if (fold := make_folds(images.with_one_label(), images.rows["group"])) is None:
        return {}
    return shortcut_predictions(
        [(images.where(fold != n), images.where(fold == n)) for n in np.unique(fold)], model, others
    )
