"""Refitting the nodes of a model for a new site, on that site's labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.splits.assigning import assign_shuffled
from chestlab.errors import some_of
from chestlab.experiments.evaluation.scoring import features_of, node_logits, predictions_from, settle_decision
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.targets import Classes, Findings, Number
from chestlab.experiments.model.targets.classes import choices_at
from chestlab.heads.adaptation import HeadRefit, LinearCorrection, NumberRefit

_FOLDS = 5
_SENSITIVITY = 0.95  # for a model that does not say what its threshold was chosen for

# From a mask of the rows to fit on, to a node's correction and its outputs for all rows. Those of the rows that were
# fitted on are out of fold.
Fit = Callable[[np.ndarray], tuple[LinearCorrection, np.ndarray]]


class Refit(ABC):
    """The refit of a `model` on a site's labelled `images`. `REFITS` has a subclass for each kind of `Target`.

    Attributes:
        needs: What a refit needs, in words.
        enough: For each part that is refitted on its own, such as a finding, whether the labels suffice.
    """

    needs: ClassVar[str]

    def __init__(self, model: Model, images: ImageSet) -> None:
        self.model, self.images, self.groups = model, images, images.rows["group"]
        self.enough = self._enough()

    def apply(self, store: FeatureStore, notices: list[str]) -> BasePredictions:
        """Refit the model's heads, calibration and threshold or interval, in place.

        Args:
            store: Computes the features.
            notices: Gets a message if some parts have too few labels to be refitted.

        Returns:
            Cross-validated predictions, each from a refit that did not see that image's label.
        """
        model, images, features = self.model, self.images, features_of(self.model, self.images, store)
        outputs, before = node_logits(model, features), model.card
        if lacking := [name for name, is_enough in self.enough.items() if not is_enough]:
            notices.append(f"A refit needs {self.needs}, so these stay as they are: {some_of(lacking, 20)}.")
        fits = {n: fit for n, pair in enumerate(zip(features, outputs, strict=True)) if (fit := self._fit(n, *pair))}

        def fit_all(among: np.ndarray) -> tuple[dict[int, LinearCorrection], list[np.ndarray]]:
            corrections, unseen = {}, list(outputs)
            for place, fit in fits.items():
                corrections[place], unseen[place] = fit(among)
            model.card = before  # or what another fold chose, with these rows' labels, could stay
            self._settle(predictions_from(model, unseen, images).at(np.flatnonzero(among)), among)
            return corrections, unseen

        outer, parts = _folds(self.groups, images.with_one_label().rows["label"]), []
        for fold in np.unique(outer):
            unseen = fit_all(outer != fold)[1]
            parts.append(predictions_from(model, unseen, images).at(np.flatnonzero(outer == fold)))
        for place, correction in fit_all(np.ones(len(images), bool))[0].items():
            model.nodes[place].correct(correction)
        return BasePredictions.joined(parts).at(np.argsort(np.argsort(outer, kind="stable")))

    @abstractmethod
    def _enough(self) -> dict[str, bool]: ...

    @abstractmethod
    def _fit(self, place: int, features: np.ndarray, outputs: np.ndarray) -> Fit | None:
        """Return how the node at `place` is refitted from its features and outputs, or None if it stays."""

    def _settle(self, held_out: BasePredictions, among: np.ndarray) -> None:
        """Choose the threshold or the interval from the `held_out` predictions of the rows `among`."""
        settle_decision(self.model, held_out, self.model.card.sensitivity or _SENSITIVITY)

    def _fewest_groups(self, choice: np.ndarray, choices: int) -> int:
        return int(self.groups.groupby(choice).nunique().reindex(range(choices), fill_value=0).min())

    def _fit_choices(self, features: np.ndarray, logits: np.ndarray, choice: np.ndarray) -> Fit:
        """Refit a choice between classes. A row whose `choice` is -1 has no label for it."""
        refit = HeadRefit(features, logits)

        def fit(among: np.ndarray) -> tuple[LinearCorrection, np.ndarray]:
            own = np.flatnonzero(among & (choice >= 0))
            correction, held_out = refit.fit(own, choice[own], _folds(self.groups.iloc[own], pd.Series(choice[own])))
            unseen = correction.apply(logits, features)
            unseen[own] = held_out
            return correction, unseen

        return fit


class _ClassRefit(Refit):
    fewest = 3  # groups of each choice: one to score, one to calibrate on and one to fit
    needs = f"at least {fewest} patients or images of each class"

    def _enough(self) -> dict[str, bool]:
        labels = self.images.rows["label"]
        return {
            f"the node {node.name}": self._fewest_groups(choices_at(node, labels), len(node.choices)) >= self.fewest
            for node in self.model.target.tree.decisions
        }

    def _fit(self, place: int, features: np.ndarray, outputs: np.ndarray) -> Fit | None:
        decisions = self.model.target.tree.decisions
        node = decisions[place % len(decisions)]
        if not self.enough[f"the node {node.name}"]:
            return None
        return self._fit_choices(features, outputs, choices_at(node, self.images.rows["label"]))

    def _settle(self, held_out: BasePredictions, among: np.ndarray) -> None:
        if self.model.card.positive in set(self.images.rows["label"][among]):
            super()._settle(held_out, among)


class _FindingRefit(Refit):
    """Each finding is refitted as a choice between two classes."""

    fewest = 10  # more than for classes, because the folds cannot be even for every finding at once
    needs = f"at least {fewest} patients or images with a finding, and as many without"

    def _enough(self) -> dict[str, bool]:
        target = self.model.target
        truths = zip(target.classes, target.encode(self.images.rows["label"]).T, strict=True)
        return {name: self._fewest_groups(truth, 2) >= self.fewest for name, truth in truths}

    def _fit(self, place: int, features: np.ndarray, outputs: np.ndarray) -> Fit:
        truth, count = self.model.target.encode(self.images.rows["label"]), outputs.shape[1]
        each = {
            number: self._fit_choices(features, outputs[:, [number]] * [-0.5, 0.5], truth[:, number])
            for number in np.flatnonzero(list(self.enough.values()))
        }

        def fit(among: np.ndarray) -> tuple[LinearCorrection, np.ndarray]:
            scale, shift, weights = np.ones(count), np.zeros(count), np.zeros((features.shape[1], count))
            unseen = outputs.astype(float)
            for number, fit_one in each.items():
                own, logits = fit_one(among)
                scale[number] = own.scale
                # A finding's log odds are the logit of "present" minus that of "absent".
                shift[number], weights[:, number], unseen[:, number] = (
                    np.asarray(pair) @ [-1, 1] for pair in (own.shift, own.weights, logits)
                )
            return LinearCorrection(scale, shift, weights), unseen

        return fit

    def _settle(self, held_out: BasePredictions, among: np.ndarray) -> None:
        before = self.model.card.threshold
        super()._settle(held_out, among)
        self.model.amend(threshold=np.where(list(self.enough.values()), self.model.card.threshold, before).tolist())


class _NumberRefit(Refit):
    fewest = 12  # so that each fold keeps the 9 that a 90% interval needs
    needs = f"at least {fewest} patients or images with a value"

    def _enough(self) -> dict[str, bool]:
        return {self.model.target.classes[0]: self.groups.nunique() >= self.fewest}

    def _fit(self, place: int, features: np.ndarray, outputs: np.ndarray) -> Fit:
        refit, values = NumberRefit(features, outputs), self.model.target.encode(self.images.rows["label"])

        def fit(among: np.ndarray) -> tuple[LinearCorrection, np.ndarray]:
            own = np.flatnonzero(among)
            correction = refit.fit(own, values[own])
            unseen, folds = correction.apply(outputs, features), _folds(self.groups.iloc[own], pd.Series(own * 0))
            for fold in np.unique(folds):
                inside, outside = own[folds != fold], own[folds == fold]
                unseen[outside] = refit.fit(inside, values[inside]).apply(outputs[outside], features[outside])
            return correction, unseen

        return fit


REFITS: dict[str, type[Refit]] = {Classes.kind: _ClassRefit, Findings.kind: _FindingRefit, Number.kind: _NumberRefit}


def _folds(groups: pd.Series, labels: pd.Series) -> np.ndarray:
    return assign_shuffled(groups, labels, [1.0] * _FOLDS, np.random.default_rng(0))
