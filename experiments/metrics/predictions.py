"""A table of predictions on labelled samples, which can be cut up and pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import attributes_of
from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.datamodules.findings import truth_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.patients.ids import patient_key
from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.results import Scores
from chestlab.lightning_modules.class_tree import Node, build_tree

_OWN_COLUMNS = {"id", "label", "predicted", "unfamiliar", "above_threshold", "fold", "path", "group", "patient", "scan"}


@dataclass(frozen=True)
class Predictions:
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

    @staticmethod
    def from_table(table: pd.DataFrame, positive: str | None) -> "Predictions":
        """From predictions.csv with a `group` column, and perhaps `repeat`, `fold` and `left_out`."""
        from chestlab.experiments.metrics.finding_predictions import FindingPredictions

        classes = [column[2:] for column in table.columns if column.startswith("p_")]
        are_findings = f"y_{classes[0]}" in table
        label, predicted = (
            truth_of(table[column], classes) if are_findings else pd.Index(classes).get_indexer(table[column])
            for column in ("label", "predicted")
        )
        probability = table[[f"p_{name}" for name in classes]].to_numpy(float)
        repeat, fold = (table[name].to_numpy(int) if name in table else None for name in ("repeat", "fold"))
        kind = FindingPredictions if are_findings else Predictions
        group = table["group"].to_numpy()
        left_out = table["left_out"].to_numpy() if "left_out" in table and table["left_out"].ne("").all() else None
        return kind(classes, positive, label, predicted, probability, group, repeat, fold=fold, left_out=left_out)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        names = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
        arrays: dict[str, Any] = {name: np.concatenate([getattr(one, name) for one in parts]) for name in names}
        attributes = pd.concat([one.attributes for one in parts], ignore_index=True).fillna("")
        return replace(parts[0], **arrays, attributes=attributes)

    def of_images(self, images: ImageSet) -> Self:
        """With their attributes. A manifest's column whose name is taken gets the prefix `data_`."""
        rows = images.rows
        patient = rows["patient"].mask(rows["patient"] == "", rows["header_patient"]).fillna("")
        patient = patient.groupby(patient.map(patient_key)).transform("first")
        own = rows[["id", "path"]].assign(patient=patient, scan=rows["series"], site=rows["source"])
        others = attributes_of(images).rename(
            columns=lambda name: f"data_{name}" if name in _OWN_COLUMNS or name.startswith(("p_", "y_")) else name
        )
        return replace(self, attributes=pd.DataFrame(dict(own) | dict(others.items())).reset_index(drop=True))

    def to_table(self) -> pd.DataFrame:
        """predictions.csv. An attribute that no sample has is left out."""
        columns = {"id": self.column("id"), **self._answers(), "fold": self.fold}
        columns |= {"path": self.column("path"), "group": self.group}
        known = {name: cells.to_numpy() for name, cells in pd.DataFrame(self.attributes).items() if (cells != "").any()}
        return pd.DataFrame({name: values for name, values in columns.items() if values is not None} | known)

    def _answers(self) -> dict[str, Any]:
        names = np.array(self.classes, object)
        columns = {"label": names[self.label], "predicted": names[self.predicted]}
        columns |= {f"p_{name}": self.probability[:, i] for i, name in enumerate(self.classes)}
        above = None if self.threshold is None else self.at_threshold().predicted == 1
        return columns | {"unfamiliar": self.unfamiliar, "above_threshold": above}

    def for_scoring(self) -> "Predictions":
        """With one label and one answer in each row."""
        return self

    def column(self, name: str) -> np.ndarray:
        table = pd.DataFrame(self.attributes).assign(group=self.group)
        table = table if self.fold is None else table.assign(fold=self.fold)
        if name not in table:
            raise ChestlabError(f"These predictions have no column '{name}', only {', '.join(table)}.")
        return table[name].to_numpy()

    def scores(self) -> Scores:
        from chestlab.experiments.metrics.intervals import summarise

        return Scores(**summarise(self))

    def by(self, column: str) -> dict[str, Self]:
        """The predictions for each value of a column, such as `site`."""
        values = self.column(column)
        return {value: self.at(np.flatnonzero(values == value)) for value in pd.unique(values)}

    def by_left_out_site(self) -> dict[str, Self]:
        """The predictions at each site that was left out, which are one model's. Empty if none was."""
        if self.left_out is None:
            return {}
        plain = replace(self, left_out=None)
        return {site: plain.at(np.flatnonzero(self.left_out == site)) for site in pd.unique(self.left_out)}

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

    def _units(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """The number of each sample's value in a column, and the first sample with each."""
        values = self.column(column)
        alone = pd.Series(np.arange(len(values))).where(values == "", -1)
        unit = alone.groupby([values, alone]).ngroup().to_numpy()
        return unit, np.unique(unit, return_index=True)[1]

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

    def at(self, rows: np.ndarray) -> Self:
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        attributes = None if self.attributes is None else self.attributes.iloc[rows].reset_index(drop=True)
        return replace(self, **arrays, attributes=attributes)
