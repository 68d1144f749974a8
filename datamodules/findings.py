"""Labels that list several findings, such as `Effusion|Mass`. A finding whose status is unknown is `Mass?`."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

NO_FINDING = "No Finding"
UNKNOWN = -1
_FEWEST_IN_STRATUM = 10


def as_label(present: Iterable[str], unknown: Iterable[str] = ()) -> str:
    """Return the label that lists the `present` and the `unknown` findings, or `No Finding` if there are none."""
    return "|".join([*sorted(present), *(f"{name}?" for name in sorted(unknown))]) or NO_FINDING


def parts_of(label: str) -> tuple[list[str], list[str]]:
    """Return the findings that `label` lists as present, and those that it lists as unknown."""
    names = [] if label == NO_FINDING else label.split("|")
    return [name for name in names if not name.endswith("?")], [name[:-1] for name in names if name.endswith("?")]


def truth_of(labels: pd.Series, findings: Sequence[str]) -> np.ndarray:
    """Encode `labels` as an array (images, findings) of 1 for present, 0 for absent, and `UNKNOWN`."""
    numbers, different = pd.factorize(labels)
    listed = [set(label.split("|")) for label in different]
    rows = [[1 if name in names else UNKNOWN if f"{name}?" in names else 0 for name in findings] for names in listed]
    return np.array(rows, np.int64).reshape(len(rows), len(findings))[numbers]


def rarest_findings(labels: pd.Series, findings: Sequence[str]) -> pd.Series:
    """Return for each of `labels` the rarest of its `findings`, by which a split can be stratified.

    A finding that would make a stratum of fewer than ten images is passed over.
    """
    present, strata = truth_of(labels, findings) == 1, np.full(len(labels), NO_FINDING, object)
    for finding in np.argsort(present.sum(axis=0), kind="stable"):
        if (members := present[:, finding] & (strata == NO_FINDING)).sum() >= _FEWEST_IN_STRATUM:
            strata[members] = findings[finding]
    strata_of = pd.Series(strata, labels.index)
    is_tiny = strata_of.map(strata_of.value_counts()) < _FEWEST_IN_STRATUM
    return strata_of.mask(is_tiny, strata_of.mode()[0])
