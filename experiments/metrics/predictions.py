"""Predictions of one class for each sample, which can be pooled, and taken one class at a time."""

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
    """Predictions of one class for each sample."""

    kind = "classes"

    classes: list[str]
    positive: str | None
    label: np.ndarray  # (n,) class numbers
    predicted: np.ndarray  # (n,)
    probability: np.ndarray  # (n, classes)
    group: np.ndarray  # (n,) names
    repeat: np.ndarray | None = None  # (n,) which model predicted, where several are pooled
    attributes: pd.DataFrame | None = None  # of each sample: id, path, patient, scan, site and any others
    tree: Node | None = None  # along which `predicted` was routed
    threshold: np.ndarray | None = None  # (n,) on the positive class, of the model that predicted each
    by_threshold: bool = False  # that decided `predicted`
    unfamiliar: np.ndarray | None = None  # (n,)
    fold: np.ndarray | None = None  # (n,) which member of a run with folds predicted
    finding: np.ndarray | None = None  # (n,) which of several findings each row is about
    left_out: np.ndarray | None = None  # (n,) each sample's site, where each site was predicted by a model of its own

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
        """With one label and one answer in each row."""
        return self

    @property
    def is_binary(self) -> bool:
        """Two classes, of which one is known to be the positive one."""
        return len(self.classes) == 2 and self.positive is not None

    @property
    def positive_index(self) -> int:
        return self.classes.index(self.positive or "")

    @property
    def confidence(self) -> np.ndarray:
        return self.probability[np.arange(len(self.label)), self.predicted]

    @property
    def confusion(self) -> np.ndarray:
        """Counts, with a row per true class."""
        size = len(self.classes)
        return np.bincount(self.label * size + self.predicted, minlength=size**2).reshape(size, size)

    @property
    def part_rows(self) -> np.ndarray:
        """(parts, n): the rows that are scored apart, which are those of each repeat and finding."""
        if self.finding is None:
            return self.repeat_rows
        finding = pd.factorize(self.finding)[0]
        return np.concatenate(
            [repeat & (np.unique(finding[repeat])[:, None] == finding) for repeat in self.repeat_rows]
        )

    def each_against_the_rest(self) -> dict[str, Self]:
        return {name: replace(self, positive=name).positive_vs_rest() for name in self.classes}

    def at_threshold(self) -> Self:
        """The positive class against the rest, as the threshold calls it."""
        called = self.probability[:, self.positive_index] >= self.threshold
        return replace(self.positive_vs_rest(), predicted=called.astype(int))

    def positive_vs_rest(self) -> Self:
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
        """One prediction for each value of a column, such as `patient`. A sample without a value stands alone.

        The model's rule decides on the mean probabilities, without a look at the labels. The true label is the
        positive class if any sample has it, else the commonest that is not healthy, else the commonest.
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
