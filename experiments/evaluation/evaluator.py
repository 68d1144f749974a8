"""The base class for scoring a model. `evaluators` has a subclass for each kind of `Target`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import subgroups_of
from chestlab.datamodules.audit.shortcuts import Baseline
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.samples import SampleTable
from chestlab.datamodules.sets import Data
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.model.target import Answers, Target

P = TypeVar("P", bound=BasePredictions)
Folds = Sequence[tuple[ImageSet, ImageSet]]  # each a training set and a test set


class OtherLabels(NamedTuple):
    """The samples of another set, prepared for scoring a model on them."""

    listed: SampleTable  # before any image was left out for its label
    table: SampleTable
    # From the model's predictions and the labels of their images, to predictions in the set's own terms.
    translate: Callable[[Any, pd.Series], Any] = lambda predictions, labels: predictions


class Evaluator(ABC, Generic[P]):
    """Computes the predictions, baselines, metrics and verdict for one kind of `Target`. It has no state."""

    kind: ClassVar[str]

    @abstractmethod
    def predictions(self, card: ModelCard, answers: Answers, images: ImageSet) -> P:
        """Return the `answers` of the model with this `card`, together with the labels and attributes of `images`."""

    @abstractmethod
    def decision_settings(self, held_out: P, sensitivity: float) -> dict[str, Any]:
        """Choose how the model turns outputs into answers, such as its threshold.

        Args:
            held_out: Predictions for images that the model did not train on.
            sensitivity: The sensitivity that a threshold must reach.

        Returns:
            The fields to set on the model's card.
        """

    @abstractmethod
    def read_labels(
        self, card: ModelCard, data: Data, selection: Selection, mapping: Mapping[str, list[str]]
    ) -> OtherLabels:
        """List the samples of another set, with labels that the model can be scored against.

        Args:
            card: The model's card.
            data: The set or sets.
            selection: Which rows and columns to read.
            mapping: The model's classes for each label of the set.

        Raises:
            ChestlabError: If the set's labels do not fit the model, even with `mapping`.
        """

    def of_parts(
        self, target: Target, predictions: P, outputs: list[np.ndarray], without_head: list[np.ndarray] | None
    ) -> dict[str, Any]:
        """Return the fields of the results that score parts of the model.

        Args:
            target: The model's target.
            predictions: The predictions of the whole model.
            outputs: Each decision's outputs for the same samples.
            without_head: The same from the network's own output layer, if a head replaces it.
        """
        return {}

    @abstractmethod
    def guessed_by(self, baseline: Baseline, folds: Folds, model: P, order: np.ndarray) -> P:
        """Return a shortcut's guesses, in the same form as the model's predictions.

        Args:
            baseline: The shortcut.
            folds: Pairs of a set to fit it on and a set to guess for.
            model: The model's predictions.
            order: The indices that put the folds' test images in the order of `model`.
        """

    def labelled_as_scored(self, images: ImageSet, model: P) -> ImageSet:
        """Return `images` with the labels against which the predictions `model` are scored."""
        return images

    @abstractmethod
    def results(
        self,
        predictions: P,
        images: ImageSet,
        card: ModelCard,
        shortcuts: Mapping[str, P],
        by: list[str],
        facts: dict[str, Any],
    ) -> AnyResults:
        """Return the metrics and the verdict. The arguments are those of `assess`, with more `facts`."""


def scores_by_subgroup(predictions: BasePredictions, images: ImageSet, columns: list[str]) -> dict[str, Any] | None:
    """Score `predictions` separately for each value of each of `columns`. Return None if there are no subgroups.

    Numeric columns are binned over all of `images`, so that the bins do not depend on the split.
    """
    scored = pd.Index(images.rows["id"]).get_indexer(predictions.column("id"))
    subgroups = {column: values[scored] for column, values in subgroups_of(images, columns).items()}
    return {
        column: {
            name: predictions.at(np.flatnonzero(values == name)).scores()
            for name in values.remove_unused_categories().categories
        }
        for column, values in subgroups.items()
    } or None
