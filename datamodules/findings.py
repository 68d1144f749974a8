"""Several findings for one picture. Its label lists them as `Effusion|Mass`, and one that is not known as `Mass?`."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

NO_FINDING = "No Finding"
UNKNOWN = -1
_FEWEST_IN_STRATUM = 10


def as_label(present: Iterable[str], unknown: Iterable[str] = ()) -> str:
    return "|".join([*sorted(present), *(f"{name}?" for name in sorted(unknown))]) or NO_FINDING


def parts_of(label: str) -> tuple[list[str], list[str]]:
    """The findings that a label lists as present, and those that it lists as unknown."""
    names = [] if label == NO_FINDING else label.split("|")
    return [name for name in names if not name.endswith("?")], [name[:-1] for name in names if name.endswith("?")]


def truth_of(labels: pd.Series, findings: Sequence[str]) -> np.ndarray:
    """(pictures, findings): 1, 0 or UNKNOWN."""
    numbers, different = pd.factorize(labels)
    listed = [set(label.split("|")) for label in different]
    rows = [[1 if name in names else UNKNOWN if f"{name}?" in names else 0 for name in findings] for names in listed]
    return np.array(rows, np.int64).reshape(len(rows), len(findings))[numbers]


def rarest_findings(labels: pd.Series, findings: Sequence[str]) -> pd.Series:
    """One label for each picture to balance a split by: its rarest finding of those that enough pictures have."""
    present, strata = truth_of(labels, findings) == 1, np.full(len(labels), NO_FINDING, object)
    for finding in np.argsort(present.sum(axis=0), kind="stable"):
        if (members := present[:, finding] & (strata == NO_FINDING)).sum() >= _FEWEST_IN_STRATUM:
            strata[members] = findings[finding]
    strata_of = pd.Series(strata, labels.index)
    is_tiny = strata_of.map(strata_of.value_counts()) < _FEWEST_IN_STRATUM
    return strata_of.mask(is_tiny, strata_of.mode()[0])
