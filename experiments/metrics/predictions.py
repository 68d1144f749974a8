"""Predictions of one class for each sample, with the ways to pool them and to reduce them to two classes."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import Difference, Results, Scores
from chestlab.lightning_modules.class_tree import Node, build_tree


@dataclass(frozen=True)
class Predictions(BasePredictions):
    """Predictions of one class for each sample. `BasePredictions` describes the shared fields.

    Attributes:
        positive: The positive class, if any.
        label: The index of each sample's true class.
        tree: The class tree along which `predicted` was chosen.
        threshold: For each sample, the threshold on the positive class of the model that predicted it.
        by_threshold: Whether the threshold chose `predicted`.
        finding: Which finding each row is about, if the rows come from `FindingPredictions`.
    """

    kind = "classes"

    classes: list[str]
    positive: str | None
    label: np.ndarray
    predicted: np.ndarray
    probability: np.ndarray  # (samples, classes)
    group: np.ndarray
    repeat: np.ndarray | None = None
    attributes: pd.DataFrame | None = None
    tree: Node | None = None
    threshold: np.ndarray | None = None
    by_threshold: bool = False
    unfamiliar: np.ndarray | None = None
    fold: np.ndarray | None = None
    finding: np.ndarray | None = None
    left_out: np.ndarray | None = None

    @classmethod
    def from_table(cls, table: pd.DataFrame, positive: str | None) -> Self:
        classes = [column[2:] for column in table.columns if column.startswith("p_")]
        label, predicted = (cls._encoded(table[column], classes) for column in ("label", "predicted"))
        probability = table[[f"p_{name}" for name in classes]].to_numpy(float)
        return cls(classes, positive, label, predicted, probability, **cls._origins_in(table))

    @staticmethod
    def _encoded(cells: pd.Series, classes: list[str]) -> np.ndarray:
        return pd.Index(classes).get_indexer(cells)

    @staticmethod
    def stored_answers(table: pd.DataFrame) -> pd.DataFrame | None:
        probabilities = table.filter(regex="^p_")
        return probabilities if np.allclose(probabilities.sum(axis=1), 1, atol=1e-3) else None

    def as_decided(self, results: Results, tree: Node, fold: np.ndarray) -> Self:
        threshold = None
        if point := results.operating_point:
            threshold = np.array([*(one.threshold for one in results.folds or []), point.threshold])[fold]
        return replace(self, tree=tree, threshold=threshold, by_threshold=results.rule == "threshold")

    def scores(self) -> Scores:
        from chestlab.experiments.metrics.intervals import summarise

        return Scores(**summarise(self))

    def difference_to(self, other: Self) -> dict[str, Difference | None]:
        from chestlab.experiments.metrics.intervals import paired_difference

        return paired_difference(self, other)

    @property
    def errors(self) -> np.ndarray:
        return np.abs(np.eye(len(self.classes))[self.label] - self.probability).max(axis=1)

    def _answers(self) -> dict[str, Any]:
        names = np.array(self.classes, object)
        columns = {"label": names[self.label], "predicted": names[self.predicted]}
        columns |= {f"p_{name}": self.probability[:, i] for i, name in enumerate(self.classes)}
        above = None if self.threshold is None else self.at_threshold().predicted == 1
        return columns | {"unfamiliar": self.unfamiliar, "above_threshold": above}

    def for_scoring(self) -> "Predictions":
        """Return predictions with one label and one answer in each row, which these have already."""
        return self

    @property
    def is_binary(self) -> bool:
        """Whether there are two classes, and one of them is the positive one."""
        return len(self.classes) == 2 and self.positive is not None

    @property
    def positive_index(self) -> int:
        """The index of the positive class in `classes`."""
        return self.classes.index(self.positive or "")

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each sample's predicted class."""
        return self.probability[np.arange(len(self.label)), self.predicted]

    @property
    def confusion(self) -> np.ndarray:
        """The confusion matrix, with a row for each true class and a column for each predicted class."""
        size = len(self.classes)
        return np.bincount(self.label * size + self.predicted, minlength=size**2).reshape(size, size)

    @property
    def part_rows(self) -> np.ndarray:
        """Booleans of shape (parts, samples) for the parts that are scored separately: each repeat and finding."""
        if self.finding is None:
            return self.repeat_rows
        finding = pd.factorize(self.finding)[0]
        return np.concatenate(
            [repeat & (np.unique(finding[repeat])[:, None] == finding) for repeat in self.repeat_rows]
        )

    def each_against_the_rest(self) -> dict[str, Self]:
        """Return binary predictions of each class against all others, by the name of the class."""
        return {name: replace(self, positive=name).positive_vs_rest() for name in self.classes}

    def at_threshold(self) -> Self:
        """Return binary predictions of the positive class against all others, as decided by the threshold."""
        called = self.probability[:, self.positive_index] >= self.threshold
        return replace(self.positive_vs_rest(), predicted=called.astype(int))

    def positive_vs_rest(self) -> Self:
        """Return binary predictions of the positive class against all others, as decided by `predicted`."""
        score, called = self.probability[:, self.positive_index], self.predicted == self.positive_index
        return replace(
            self,
            classes=[f"not {self.positive}", self.classes[self.positive_index]],
            label=(self.label == self.positive_index).astype(int),
            predicted=called.astype(int),
            probability=np.column_stack([1 - score, score]),
            tree=None,
        )

    def pooled(self, column: str) -> Self:
        """Return one prediction for each value of `column`, such as `patient`. A sample without a value stays alone.

        The model's rule is applied to the mean probabilities, without using the labels. The true label is the positive
        class if any sample has it, or else the commonest class that is not healthy, or else the commonest.
        """
        (unit, first), one_hot = self._units(column), np.eye(len(self.classes))
        probability, labels, calls = (
            pd.DataFrame(table).groupby(unit).mean().to_numpy()
            for table in (self.probability, one_hot[self.label], one_hot[self.predicted])
        )
        weight = [2 * (name == self.positive) + (not sounds_healthy(name, self.classes)) for name in self.classes]
        label = (labels + (labels > 0) * weight).argmax(axis=1)
        predicted = np.where(calls.max(axis=1) == 1, calls.argmax(axis=1), self.at(first)._decide(probability))
        return replace(self.at(first), label=label, predicted=predicted, probability=probability)

    def _decide(self, probability: np.ndarray) -> np.ndarray:
        def route(node: Node, row: dict[str, float]) -> str:
            while node.children:
                node = max(node.children, key=lambda child: sum(row[leaf] for leaf in child.leaves))
            return node.name

        tree = self.tree or build_tree(None, self.classes)
        routed = pd.Index(self.classes).get_indexer(
            [route(tree, dict(zip(self.classes, row, strict=True))) for row in probability]
        )
        if not self.by_threshold:
            return routed
        positive = self.positive_index
        runner_up = np.where(np.arange(len(self.classes)) == positive, -1, probability).argmax(axis=1)
        return np.where(
            probability[:, positive] >= self.threshold, positive, np.where(routed == positive, runner_up, routed)
        )
