"""Baselines that guess a label without looking at the lungs.

Each is fitted on the images `train`, and returns a label for each image of `test`.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import balanced_accuracy_score, pairwise_distances_argmin

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.splits.assigning import assign_shuffled

Baseline = Callable[[ImageSet, ImageSet], np.ndarray]

_BORDER_PIXELS = 3
_TRACE_OF_LUNG = 13  # a mask value from this, of 255, counts as lung
_FOLDS = 5
_MOST_FITTED = 1500  # images per class
_MOST_SCORED = 500  # images per class and fold


def thumbnail_lookup(train: ImageSet, test: ImageSet) -> np.ndarray:
    """Return for each image of `test` the label of the nearest thumbnail in `train`.

    This cannot learn a disease. It can only recognise a patient or a site.
    """
    known, asked = (_centred(images.thumbnails.reshape(len(images), -1)) for images in (train, test))
    nearest = pairwise_distances_argmin(asked, known)
    return train.rows["label"].to_numpy(str)[nearest]


def border(train: ImageSet, test: ImageSet) -> np.ndarray:
    """Predict `test` with a random forest fitted on the outer three pixels of `train`'s 32x32 thumbnails."""
    train = _at_most(train, _MOST_FITTED)
    frame = np.ones(train.cached_thumbnails.shape[1:], bool)
    frame[_BORDER_PIXELS:-_BORDER_PIXELS, _BORDER_PIXELS:-_BORDER_PIXELS] = False
    return _ask_forest(train, train.thumbnails[:, frame], test.thumbnails[:, frame])


def file_properties(train: ImageSet, test: ImageSet) -> np.ndarray:
    """Predict `test` with a random forest fitted on `train`'s width, height, file size, format and colour mode."""
    train = _at_most(train, _MOST_FITTED)
    rows = pd.concat([train.rows, test.rows], ignore_index=True)
    sizes = np.array([train.table.file_size(file) for file in rows["file"]])
    numbers = [
        rows["width"],
        rows["height"],
        rows["width"] / rows["height"],
        sizes,
        sizes / rows["width"] / rows["height"],
    ]
    features = np.column_stack([*numbers, pd.get_dummies(rows[["format", "mode"]])]).astype(float)
    return _ask_forest(train, features[: len(train)], features[len(train) :])


def with_lung_masks(masks_of: Callable[[ImageSet], np.ndarray]) -> dict[str, Baseline]:
    """Return two baselines by name: random forests on the thumbnail with its lungs blanked, and on the lung mask.

    Args:
        masks_of: Returns the lung masks of a set, as uint8 (n, 32, 32).
    """

    def outside(images: ImageSet) -> np.ndarray:
        return images.thumbnails * (masks_of(images) < _TRACE_OF_LUNG)

    def forest_on(images_of: Callable[[ImageSet], np.ndarray]) -> Baseline:
        def guess(train: ImageSet, test: ImageSet) -> np.ndarray:
            train = _at_most(train, _MOST_FITTED)
            return _ask_forest(train, *(images_of(one).reshape(len(one), -1) for one in (train, test)))

        return guess

    return {"outside_lungs": forest_on(outside), "lung_shape": forest_on(masks_of)}


BASELINES: dict[str, Baseline] = {
    "thumbnail_lookup": thumbnail_lookup,
    "border": border,
    "file_properties": file_properties,
}


def make_folds(images: ImageSet, units: pd.Series) -> np.ndarray | None:
    """Return a fold number for each of `images`, keeping those with the same value of `units` together.

    The result is None if there is only one class, or if a class has too few units to be in every fold.
    """
    if len(images.classes) < 2 or units.groupby(images.rows["label"]).nunique().min() < _FOLDS:
        return None
    return assign_shuffled(units, images.rows["label"], [1.0] * _FOLDS, np.random.default_rng(0))


def cross_validate(baseline: Baseline, images: ImageSet, folds: np.ndarray) -> float:
    """Return the balanced accuracy of `baseline` on `images`, holding out each of their `folds` in turn."""
    labels, guesses = [], []
    for fold in np.unique(folds):
        test = _at_most(images.where(folds == fold), _MOST_SCORED)
        labels.append(test.rows["label"].to_numpy(str))
        guesses.append(baseline(images.where(folds != fold), test))
    return float(balanced_accuracy_score(np.concatenate(labels), np.concatenate(guesses)))


def _ask_forest(train: ImageSet, known: np.ndarray, asked: np.ndarray) -> np.ndarray:
    if train.table.label_kind.are_numbers:
        regressor = RandomForestRegressor(50, min_samples_leaf=3, max_features="sqrt", random_state=0)
        return regressor.fit(known, train.rows["label"].to_numpy(float)).predict(asked)
    # Numbers, not names: scikit-learn's class weights fail on a name such as "0".
    names, numbers = np.unique(train.rows["label"].to_numpy(str), return_inverse=True)
    forest = RandomForestClassifier(50, min_samples_leaf=3, class_weight="balanced", random_state=0)
    return names[forest.fit(known, numbers).predict(asked)]


def _centred(pixels: np.ndarray) -> np.ndarray:
    return np.subtract(pixels, 128, dtype=np.float32)  # small numbers keep float32 distances exact


def _at_most(images: ImageSet, per_class: int) -> ImageSet:
    shuffled = (images.with_one_label() if images.table.label_kind.are_numbers else images).rows.sample(
        frac=1, random_state=0
    )
    return images.where(shuffled.groupby("label").cumcount().sort_index() < per_class)
