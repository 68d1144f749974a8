"""How a model's answers are judged. `experiments.evaluation.evaluators` has a subclass for each kind of `Target`."""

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
    """Another set, as a model can be scored on it."""

    listed: SampleTable  # before any image was left out for its label
    table: SampleTable
    # From the model's predictions and the labels of their images, to predictions in the set's own terms.
    translate: Callable[[Any, pd.Series], Any] = lambda predictions, labels: predictions


class Evaluator(ABC, Generic[P]):
    """The predictions, baselines, figures and verdict for one kind of `Target`. It holds no state."""

    kind: ClassVar[str]

    @abstractmethod
    def predictions(self, card: ModelCard, answers: Answers, images: ImageSet) -> P:
        """Return a model's `answers` for `images` beside their labels and attributes."""

    @abstractmethod
    def decision_settings(self, held_out: P, sensitivity: float) -> dict[str, Any]:
        """Return the fields of the model's card, such as its threshold, as chosen on images that it did not learn."""

    @abstractmethod
    def read_labels(
        self, card: ModelCard, data: Data, selection: Selection, mapping: Mapping[str, list[str]]
    ) -> OtherLabels:
        """List another set, with labels that the model of this card can be scored against.

        Raises:
            ChestlabError: If the set's labels do not fit the model, even with `mapping`.
        """

    def of_parts(
        self, target: Target, predictions: P, outputs: list[np.ndarray], without_head: list[np.ndarray] | None
    ) -> dict[str, Any]:
        """Return the fields of the results that score parts of the model.

        Args:
            target: The model's.
            predictions: Those of the whole model.
            outputs: Each decision's outputs for the same samples.
            without_head: Likewise of the network's own output layer, if a head replaces it.
        """
        return {}

    @abstractmethod
    def guessed_by(self, baseline: Baseline, folds: Folds, model: P, order: np.ndarray) -> P:
        """Return `model` with a shortcut's guesses as its answers. `order` puts the folds' test images in its order."""

    def labelled_as_scored(self, images: ImageSet, model: P) -> ImageSet:
        """Return the images of `model` with the labels that its figures are about."""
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
        """Return the figures and the verdict. The arguments are those of `assess`, with more `facts`."""


def scores_by_subgroup(predictions: BasePredictions, images: ImageSet, columns: list[str]) -> dict[str, Any] | None:
    """Return the scores for each value of each column, or None if there are no subgroups.

    Bands are laid over all of `images`, so that they do not change with the split.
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
