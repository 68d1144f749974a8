"""The base class of all predictions on labelled samples, with the ways to select, group and store them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import attributes_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.patients.ids import patient_key
from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.results import Difference
from chestlab.lightning_modules.class_tree import Node

_OWN_COLUMNS = {"id", "label", "predicted", "unfamiliar", "above_threshold", "fold", "path", "group", "patient", "scan"}
_OWN_COLUMNS |= {"predicted_low", "predicted_high"}


class BasePredictions(ABC):
    """A model's predictions for labelled samples. Each kind of `Target` has a frozen dataclass of this type.

    Every array has a row for each sample.

    Attributes:
        classes: The name of each of the model's outputs.
        label: The true labels.
        predicted: The predictions, in the same form.
        probability: The probability of each class.
        group: The name of each sample's group, such as its patient.
        repeat: Which repeat made each prediction, if those of several runs are pooled.
        attributes: The id, path, patient, scan and site of each sample, and any further columns of the manifest.
        unfamiliar: Whether the guard flagged each sample.
        fold: Which fold made each prediction, in a run with folds.
        left_out: Each sample's site, if each site was predicted by a model that was trained without it.
    """

    kind: ClassVar[str]

    classes: list[str]
    label: np.ndarray
    predicted: np.ndarray
    probability: np.ndarray
    group: np.ndarray
    repeat: np.ndarray | None
    attributes: pd.DataFrame | None
    unfamiliar: np.ndarray | None
    fold: np.ndarray | None
    left_out: np.ndarray | None

    @classmethod
    @abstractmethod
    def from_table(cls, table: pd.DataFrame, positive: str | None) -> Self:
        """Build predictions from the rows of predictions.csv.

        Args:
            table: The rows, with a `group` column, and optionally `repeat`, `fold` and `left_out`.
            positive: The positive class, if any.
        """

    @staticmethod
    @abstractmethod
    def stored_answers(table: pd.DataFrame) -> pd.DataFrame | None:
        """Return the columns of `table`, from predictions.csv, that this kind adds, or None if they are damaged."""

    @abstractmethod
    def scores(self) -> Any:
        """Return the metrics with their 95% intervals, in the same type as `results.test`."""

    @abstractmethod
    def difference_to(self, other: Self) -> dict[str, Difference | None]:
        """Return each metric of `other` minus that of these predictions. Both must have the same samples in order."""

    @property
    @abstractmethod
    def errors(self) -> np.ndarray:
        """How far each sample's answer is from the truth."""

    @abstractmethod
    def pooled(self, column: str) -> Self:
        """Return one prediction for each value of `column`, such as `patient`."""

    @abstractmethod
    def _answers(self) -> dict[str, Any]:
        """Return the columns of predictions.csv that hold the label and the answer."""

    def as_decided(self, results: Any, tree: Node, fold: np.ndarray) -> Self:
        """Return a copy with what predictions.csv does not store, such as the thresholds.

        Args:
            results: The run's results.
            tree: The model's class tree.
            fold: The fold of each sample, which is -1 without folds.
        """
        return self

    def but(self, **changes: Any) -> Self:
        """Return a copy with `changes` applied to its fields."""
        return replace(self, **changes)  # type: ignore[type-var]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Return the predictions of all `parts`, concatenated."""
        names = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
        arrays: dict[str, Any] = {name: np.concatenate([getattr(one, name) for one in parts]) for name in names}
        attributes = pd.concat([one.attributes for one in parts], ignore_index=True).fillna("")
        return parts[0].but(**arrays, attributes=attributes)

    def of_images(self, images: ImageSet) -> Self:
        """Return a copy with the attributes of `images`. A manifest column with a reserved name gets `data_` first."""
        rows = images.rows
        patient = rows["patient"].mask(rows["patient"] == "", rows["header_patient"]).fillna("")
        patient = patient.groupby(patient.map(patient_key)).transform("first")
        own = rows[["id", "path"]].assign(patient=patient, scan=rows["series"], site=rows["source"])
        others = attributes_of(images).rename(
            columns=lambda name: f"data_{name}" if name in _OWN_COLUMNS or name.startswith(("p_", "y_")) else name
        )
        return self.but(attributes=pd.DataFrame(dict(own) | dict(others.items())).reset_index(drop=True))

    def to_table(self) -> pd.DataFrame:
        """Return the rows of predictions.csv. An attribute that no sample has is left out."""
        columns = {"id": self.column("id"), **self._answers(), "fold": self.fold}
        columns |= {"path": self.column("path"), "group": self.group}
        known = {name: cells.to_numpy() for name, cells in pd.DataFrame(self.attributes).items() if (cells != "").any()}
        return pd.DataFrame({name: values for name, values in columns.items() if values is not None} | known)

    def column(self, name: str) -> np.ndarray:
        """Return each sample's value of the attribute `name`, which may also be `group` or `fold`.

        Raises:
            ChestlabError: If there is no such column.
        """
        table = pd.DataFrame(self.attributes).assign(group=self.group)
        table = table if self.fold is None else table.assign(fold=self.fold)
        if name not in table:
            raise ChestlabError(f"These predictions have no column '{name}', only {', '.join(table)}.")
        return table[name].to_numpy()

    def by(self, column: str) -> dict[str, Self]:
        """Return the predictions for each value of `column`, such as `site`.

        Raises:
            ChestlabError: If there is no such column.
        """
        values = self.column(column)
        return {value: self.at(np.flatnonzero(values == value)) for value in pd.unique(values)}

    def by_left_out_site(self) -> dict[str, Self]:
        """Return the predictions for each site that was left out, or nothing if none was."""
        if self.left_out is None:
            return {}
        plain = self.but(left_out=None)
        return {site: plain.at(np.flatnonzero(self.left_out == site)) for site in pd.unique(self.left_out)}

    @property
    def repeat_rows(self) -> np.ndarray:
        """Booleans of shape (repeats, samples) that say which samples each repeat predicted."""
        repeat = np.zeros(len(self.label)) if self.repeat is None else self.repeat
        return np.unique(repeat)[:, None] == repeat

    def at(self, rows: np.ndarray) -> Self:
        """Return the predictions at the indices `rows`."""
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        attributes = None if self.attributes is None else self.attributes.iloc[rows].reset_index(drop=True)
        return self.but(**arrays, attributes=attributes)

    def _units(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Number the values of a column. Return each sample's number, and the first sample with each number."""
        values = self.column(column)
        alone = pd.Series(np.arange(len(values))).where(values == "", -1)
        unit = alone.groupby([values, alone]).ngroup().to_numpy()
        return unit, np.unique(unit, return_index=True)[1]

    @staticmethod
    def _origins_in(table: pd.DataFrame) -> dict[str, Any]:
        """Return the fields of a stored table that give each row's group, and the model that predicted it."""
        numbers = {name: table[name].to_numpy(int) for name in ("repeat", "fold") if name in table}
        left_out = table["left_out"].to_numpy() if "left_out" in table and table["left_out"].ne("").all() else None
        return numbers | {"group": table["group"].to_numpy(), "left_out": left_out}
