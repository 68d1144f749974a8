"""Refitting the nodes of a model for a new site, on that site's labels."""

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.splits.assigning import assign_shuffled
from chestlab.experiments.evaluation.scoring import features_of, node_logits, predictions_from, settle_decision
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.targets.classes import choices_at
from chestlab.heads.adaptation import HeadRefit, LinearCorrection
from chestlab.lightning_modules.class_tree import Node

FEWEST_GROUPS = 3  # of each choice: one to score, one to calibrate on and one to fit
_FOLDS = 5
_SENSITIVITY = 0.95  # for a model that does not say what its threshold was chosen for


def refittable(model: Model, images: ImageSet) -> list[Node]:
    """Return the nodes of `model` for which `images` has at least `FEWEST_GROUPS` groups of every choice."""

    def is_enough(decision: Node) -> bool:
        choice = images.rows["label"].map(decision.choice_of_class)
        groups = images.rows["group"].groupby(choice).nunique()
        return bool((groups.reindex(decision.choices, fill_value=0) >= FEWEST_GROUPS).all())

    return list(filter(is_enough, model.target.tree.decisions))


def refit_on_labels(model: Model, images: ImageSet, store: FeatureStore, notices: list[str]) -> BasePredictions:
    """Refit a model's heads, calibration and threshold, in place.

    Args:
        model: The model to change.
        images: The site's labelled images.
        store: Computes their features.
        notices: Gets a message for each node that has too few labels to be refitted.

    Returns:
        Cross-validated predictions, each from a refit that did not see that image's label.
    """
    features = features_of(model, images, store)
    decisions, enough = model.target.tree.decisions, refittable(model, images)
    logits, rows = node_logits(model, features), images.rows
    notices += [
        f"The node {one.name} lacks labels of a choice, and stays as it is." for one in decisions if one not in enough
    ]
    places = [place for place in range(len(model.nodes)) if decisions[place % len(decisions)] in enough]
    refits = {place: HeadRefit(features[place], logits[place]) for place in places}
    choices = {place: choices_at(decisions[place % len(decisions)], rows["label"]) for place in places}

    def fit(among: np.ndarray) -> tuple[dict[int, LinearCorrection], list[np.ndarray]]:
        """Fit corrections and the threshold on the rows `among`. Also return held-out logits for all images."""
        corrections, unseen = {}, list(logits)
        for place, refit in refits.items():
            own = np.flatnonzero(among & (choices[place] >= 0))
            target = choices[place][own]
            corrections[place], held_out = refit.fit(own, target, _folds(rows["group"].iloc[own], pd.Series(target)))
            unseen[place] = corrections[place].apply(logits[place], features[place])
            unseen[place][own] = held_out
        inside = predictions_from(model, unseen, images).at(np.flatnonzero(among))
        if model.card.positive in set(rows["label"][among]):
            settle_decision(model, inside, model.card.sensitivity or _SENSITIVITY)
        return corrections, unseen

    outer, parts = _folds(rows["group"], rows["label"]), []
    for fold in np.unique(outer):
        unseen = fit(outer != fold)[1]
        parts.append(predictions_from(model, unseen, images).at(np.flatnonzero(outer == fold)))
    corrections, _ = fit(np.ones(len(images), bool))
    for place, correction in corrections.items():
        model.nodes[place].correct(correction)
    return BasePredictions.joined(parts).at(np.argsort(np.argsort(outer, kind="stable")))


def _folds(groups: pd.Series, labels: pd.Series) -> np.ndarray:
    return assign_shuffled(groups, labels, [1.0] * _FOLDS, np.random.default_rng(0))
