"""The predictions of the audit's shortcut baselines, for the images that a model was scored on."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chestlab.datamodules.audit.columns import TableColumns
from chestlab.datamodules.audit.shortcuts import BASELINES, Baseline, make_folds
from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.evaluation.evaluator import Folds, P
from chestlab.experiments.evaluation.evaluators import EVALUATORS
from chestlab.terminal import progress


def shortcut_predictions(folds: Folds, model: P, others: dict[str, Baseline] | None = None) -> dict[str, P]:
    """Return each shortcut's predictions, by its name.

    Args:
        folds: Pairs of a training and a test set. Together, the test sets are the images of `model`.
        model: The predictions that the shortcuts are to be compared with.
        others: Further shortcuts, such as those that need lung masks.
    """
    rows = pd.concat(part.rows for fold in folds for part in fold).drop_duplicates("id").reset_index(drop=True)
    of_columns = TableColumns(replace(folds[0][0], rows=rows)).baselines(list(folds))
    order = pd.Index(pd.concat(test.rows["id"] for _, test in folds)).get_indexer(model.column("id"))
    baselines, evaluator = BASELINES | of_columns | (others or {}), EVALUATORS[model.kind]
    each = progress(baselines.items(), "  Fitting the shortcut baselines")
    return {name: evaluator.guessed_by(one, folds, model, order) for name, one in each}


def shortcuts_within(images: ImageSet, model: P, others: dict[str, Baseline] | None = None) -> dict[str, P]:
    """Like `shortcut_predictions`, but cross-validated by group within `images`, which the model did not train on.

    Returns:
        Each shortcut's predictions by its name, or nothing if the set is too small for folds.
    """
    images = EVALUATORS[model.kind].labelled_as_scored(images, model)
    if (fold := make_folds(images.with_one_label(), images.rows["group"])) is None:
        return {}
    return shortcut_predictions(
        [(images.where(fold != n), images.where(fold == n)) for n in np.unique(fold)], model, others
    )
