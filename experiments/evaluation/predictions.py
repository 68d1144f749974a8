"""A table of predictions on labelled samples, which can be cut up and pooled."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from chestlab.datamodules.patient_ids import patient_key
from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.class_meanings import sounds_healthy
from chestlab.experiments.evaluation.results import Scores
from chestlab.lightning_modules.class_tree import Node, build_tree

_ATTRIBUTES = {"id": "id", "path": "path", "patient": "patient", "series": "scan", "source": "site"}


@dataclass(frozen=True)
class Predictions:
    classes: list[str]
    positive: str | None
    label: np.ndarray  # (n,) class numbers
    predicted: np.ndarray  # (n,)
    probability: np.ndarray  # (n, classes)
    group: np.ndarray  # (n,) names
    repeat: np.ndarray | None = None  # (n,) which model predicted, where several are pooled
    attributes: pd.DataFrame | None = None  # of each sample: id, path, patient, scan and site
    tree: Node | None = None  # along which `predicted` was routed
    cutoff: float | None = None  # if a threshold on the positive class decided `predicted`

    @classmethod
    def from_table(cls, table: pd.DataFrame, positive: str | None) -> Self:
        """From predictions.csv with a `group` column, and perhaps a `repeat` column."""
        classes = [column[2:] for column in table.columns if column.startswith("p_")]
        label, predicted = (pd.Index(classes).get_indexer(table[column]) for column in ("label", "predicted"))
        probability = table[[f"p_{name}" for name in classes]].to_numpy(float)
        repeat = table["repeat"].to_numpy() if "repeat" in table else None
        return cls(classes, positive, label, predicted, probability, table["group"].to_numpy(), repeat)

    def of_rows(self, rows: pd.DataFrame) -> Self:
        """With the attributes of an `ImageSet`'s rows."""
        patient = rows["patient"].mask(rows["patient"] == "", rows["header_patient"])
        patient = patient.fillna("").groupby(patient.fillna("").map(patient_key)).transform("first")
        attributes = rows.assign(patient=patient)[list(_ATTRIBUTES)].rename(columns=_ATTRIBUTES)
        return replace(self, attributes=attributes.reset_index(drop=True))

    def to_table(self) -> pd.DataFrame:
        """predictions.csv."""
        names = np.array(self.classes, object)
        table = pd.DataFrame({"id": self.column("id"), "label": names[self.label], "predicted": names[self.predicted]})
        return table.assign(**{f"p_{name}": self.probability[:, i] for i, name in enumerate(self.classes)})

    def column(self, name: str) -> np.ndarray:
        table = pd.DataFrame(self.attributes).assign(group=self.group)
        if name not in table:
            raise ChestlabError(f"These predictions have no column '{name}', only {', '.join(table)}.")
        return table[name].to_numpy()

    def scores(self) -> Scores:
        from chestlab.experiments.evaluation.intervals import summarise

        return Scores(**summarise(self))

    def by(self, column: str) -> dict[str, Self]:
        """The predictions for each value of a column, such as `site`."""
        values = self.column(column)
        return {value: self._at(np.flatnonzero(values == value)) for value in pd.unique(values)}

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
    def repeat_rows(self) -> np.ndarray:
        """(repeats, n): which samples each repeat predicted."""
        repeat = np.zeros(len(self.label)) if self.repeat is None else self.repeat
        return np.unique(repeat)[:, None] == repeat

    def each_against_the_rest(self) -> dict[str, Self]:
        return {name: replace(self, positive=name).positive_vs_rest() for name in self.classes}

    def positive_vs_rest(self, threshold: float | None = None) -> Self:
        """Decided as before or, given a `threshold`, by the positive class's probability."""
        score = self.probability[:, self.positive_index]
        called = self.predicted == self.positive_index if threshold is None else score >= threshold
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
        values = self.column(column)
        alone = pd.Series(np.arange(len(values))).where(values == "", -1)
        unit = alone.groupby([values, alone]).ngroup().to_numpy()
        first, one_hot = np.unique(unit, return_index=True)[1], np.eye(len(self.classes))
        probability, labels, calls = (
            pd.DataFrame(table).groupby(unit).mean().to_numpy()
            for table in (self.probability, one_hot[self.label], one_hot[self.predicted])
        )
        weight = [2 * (name == self.positive) + (not sounds_healthy(name, self.classes)) for name in self.classes]
        label = (labels + (labels > 0) * weight).argmax(axis=1)
        predicted = np.where(calls.max(axis=1) == 1, calls.argmax(axis=1), self._decide(probability))
        return replace(self._at(first), label=label, predicted=predicted, probability=probability)

    def _decide(self, probability: np.ndarray) -> np.ndarray:
        def route(node: Node, row: dict[str, float]) -> str:
            while node.children:
                node = max(node.children, key=lambda child: sum(row[leaf] for leaf in child.leaves))
            return node.name

        tree = self.tree or build_tree(None, self.classes)
        routed = pd.Index(self.classes).get_indexer(
            [route(tree, dict(zip(self.classes, row, strict=True))) for row in probability]
        )
        if self.cutoff is None:
            return routed
        positive = self.positive_index
        runner_up = np.where(np.arange(len(self.classes)) == positive, -1, probability).argmax(axis=1)
        return np.where(
            probability[:, positive] >= self.cutoff, positive, np.where(routed == positive, runner_up, routed)
        )

    def _at(self, rows: np.ndarray) -> Self:
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        attributes = None if self.attributes is None else self.attributes.iloc[rows].reset_index(drop=True)
        return replace(self, **arrays, attributes=attributes)
