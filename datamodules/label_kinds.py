"""What the text in a table's `label` column stands for: a class, several findings, or a number."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.findings import UNKNOWN, rarest_findings, truth_of

_MOST_BANDS, _FEWEST_IN_BAND = 5, 40


class LabelKind(ABC):
    """How the labels of a set are read. `SampleTable.label_kind` gives a set's own.

    Attributes:
        name: Also the `kind` of the `Target` that learns such labels.
        are_classes: Whether each label is one of a few classes. Only then are images drawn so that labels are equally
            common, must every label occur in every split, and do two labels for one image contradict each other.
        are_numbers: Whether labels are measurements, so that one between two others is a fair guess for both.
        noun: What a message calls the thing that is to be predicted.
        stratum: What a message calls the class that `strata` gives an image.
    """

    name: ClassVar[str]
    are_classes: ClassVar[bool] = False
    are_numbers: ClassVar[bool] = False
    noun: ClassVar[str]
    stratum: ClassVar[str]

    @abstractmethod
    def outputs(self, labels: Iterable[str]) -> list[str]:
        """Return a name for each output of a network that learns these labels."""

    @abstractmethod
    def encode(self, labels: pd.Series, outputs: Sequence[str]) -> np.ndarray:
        """Return `labels` as a loss takes them, with a row for each image. `outputs` names the network's outputs."""

    @abstractmethod
    def strata(self, labels: pd.Series) -> pd.Series:
        """Return one class for each of `labels`, by which a split is stratified."""

    def counted(self, labels: pd.Series) -> pd.Series:
        """Return the names under which each of `labels` is counted. An image's index repeats if it has several."""
        return labels

    def indicators(self, labels: pd.Series) -> pd.DataFrame:
        """Return a column for each yes-or-no question that the labels answer: 1, 0, or NaN where it is unknown."""
        return pd.get_dummies(self.counted(labels), dtype=float)

    def never_seen(self, labels: pd.Series) -> list[str]:
        """Return the outputs that these training labels cannot teach, and that a split does not refuse."""
        return []


@dataclass(frozen=True)
class ClassLabels(LabelKind):
    """Each label names one class. It is encoded as the class's number, or as -1 if it is none of them."""

    name = "classes"
    are_classes = True
    noun = "the class"
    stratum = "label"

    def outputs(self, labels: Iterable[str]) -> list[str]:
        return sorted(set(labels) - {""})

    def encode(self, labels: pd.Series, outputs: Sequence[str]) -> np.ndarray:
        return pd.Index(outputs).get_indexer(labels)

    def strata(self, labels: pd.Series) -> pd.Series:
        return labels


@dataclass(frozen=True)
class FindingLabels(LabelKind):
    """Each label lists some of `findings`. It is encoded as 1, 0 or -1 for each: present, absent or unknown."""

    findings: list[str]

    name = "findings"
    noun = "findings"
    stratum = "rarest finding"

    def outputs(self, labels: Iterable[str]) -> list[str]:
        return self.findings

    def encode(self, labels: pd.Series, outputs: Sequence[str]) -> np.ndarray:
        return truth_of(labels, outputs)

    def strata(self, labels: pd.Series) -> pd.Series:
        return rarest_findings(labels, self.findings)

    def counted(self, labels: pd.Series) -> pd.Series:
        return labels.str.split("|").explode()

    def indicators(self, labels: pd.Series) -> pd.DataFrame:
        truth = pd.DataFrame(truth_of(labels, self.findings), labels.index, self.findings)
        return truth.mask(truth == UNKNOWN)

    def never_seen(self, labels: pd.Series) -> list[str]:
        return [name for name, is_seen in self.indicators(labels).eq(1).any().items() if not is_seen]


@dataclass(frozen=True)
class NumberLabels(LabelKind):
    """Each label is a number in decimal notation, and `heading` says of what. It is encoded as a float."""

    heading: str

    name = "number"
    are_numbers = True
    noun = "the number"
    stratum = "range of values"

    def outputs(self, labels: Iterable[str]) -> list[str]:
        return [self.heading]

    def encode(self, labels: pd.Series, outputs: Sequence[str] = ()) -> np.ndarray:
        return labels.to_numpy(float)

    def strata(self, labels: pd.Series) -> pd.Series:
        """Return ranges such as `18 to 34`, each with about as many images. Equal values share a range."""
        values, count = labels.astype(float), np.clip(len(labels) // _FEWEST_IN_BAND, 2, _MOST_BANDS)
        each = values.groupby((values.rank(pct=True) * count).clip(upper=count - 1) // 1)
        low, high = (each.transform(end).map("{:g}".format) for end in ("min", "max"))
        return low.where(low == high, low + " to " + high)

    def counted(self, labels: pd.Series) -> pd.Series:
        return self.strata(labels)

    def indicators(self, labels: pd.Series) -> pd.DataFrame:
        values = labels.astype(float)
        return pd.DataFrame({f"{self.heading} above {values.median():g}": values > values.median()}, dtype=float)


class LabelScale(NamedTuple):
    """The mean and the standard deviation of the training labels, by which a network's one output is standardised."""

    centre: float
    spread: float

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Return the scale of the training `values`. If they are all equal, the spread is 1."""
        return cls(float(values.mean()), float(values.std()) or 1.0)
