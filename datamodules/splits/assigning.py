"""Two ways to give each unit, such as a patient, to one of several parts. Both return a part number for each row."""

import hashlib
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from chestlab.datamodules.patients.ids import patient_key

_CIRCLE = 2**64

Assign = Callable[[pd.Series, pd.Series, list[float]], np.ndarray]  # either of them, with its randomness bound


def deal(units: pd.Series, labels: pd.Series, shares: list[float], random: np.random.Generator) -> np.ndarray:
    """Shuffle and deal, so that each part gets about its share of each class's rows."""
    unit, label = pd.factorize(units)[0], pd.factorize(labels)[0]
    counts = np.zeros((unit.max() + 1, label.max() + 1))
    np.add.at(counts, (unit, label), 1)
    wanted = np.outer(np.array(shares) / sum(shares), counts.sum(axis=0))

    def attempt() -> tuple[float, np.ndarray]:
        filled, part_of = np.zeros_like(wanted), np.empty(len(counts), int)
        for one in random.permutation(len(counts)):
            part_of[one] = part = (filled @ counts[one]).argmin()
            filled[part] += counts[one] / wanted[part]
        return np.abs(filled - 1).mean() + 100 * (filled == 0).sum(), part_of

    # Few large units fall unevenly, so the most even of several deals is taken. Only the class counts decide.
    attempts = np.clip(1000 // len(counts), 1, 20)
    return min((attempt() for _ in range(attempts)), key=lambda result: result[0])[1][unit]


def place(
    units: pd.Series,
    labels: pd.Series,
    shares: list[float],
    random: np.random.Generator,
    sites: pd.Series | None = None,
    closely: bool = False,
) -> np.ndarray:
    """Put each unit where its name and the seed say, so that it stays there when other units come or go.

    Only a class with few units is held to its shares, by moving those that lie next to a boundary. Given several
    `sites`, so is each site's part of a class. `sites` is indexed like `units`, and may have more rows.
    Then, or if `closely`, larger classes are held near their shares too.
    """
    unit, names = pd.factorize(units)
    spots = _spots(list(names), random)
    # A unit with several labels counts for the rarest.
    label = pd.Index(labels.value_counts().sort_index().sort_values(kind="stable").index).get_indexer(labels)
    counts_for = pd.Series(label).groupby(unit).min().to_numpy()
    site = np.zeros(len(names), int) if sites is None else pd.factorize(sites[units.index].groupby(unit).first())[0]
    is_large = pd.Series(site).groupby([counts_for, site]).transform("size") >= len(shares) + 2
    part_of = np.empty(len(names), int)
    for members in pd.Series(site).groupby([counts_for, np.where(is_large, site, -1)]).indices.values():
        members = members[np.argsort(spots[members], kind="stable")]
        slack = len(members) ** 2 // 200  # none below 15 units; from about 50 on, more than chance needs
        slack = min(slack, len(members) // 25) if closely or site.any() else slack
        cuts = _cuts(spots[members], np.array(shares) / sum(shares), slack)
        part_of[members] = np.searchsorted(cuts, np.arange(len(members)), side="right")
    if len(set(zip(part_of[unit], label, strict=True))) < len(shares) * (label.max() + 1):
        return deal(units, labels, shares, random)  # it tries harder to bring each class to every part
    return part_of[unit]


def _spots(names: list[str], random: np.random.Generator) -> np.ndarray:
    """A number in [0, 1) for each name. Names that count up step round a circle, which spreads them evenly."""
    salt, stride = random.bytes(8), 0.0
    for term in random.integers(1, 3, 40):  # with such small terms, no short run of steps comes back to its start
        stride = 1 / (term + stride)

    def spot(name: str) -> float:
        key = patient_key(name)
        numbered = re.fullmatch(r"(.*?)(\d{1,18})", key)
        stem, number = (numbered[1], int(numbered[2])) if numbered else (key, 0)
        start = int.from_bytes(hashlib.blake2b(stem.encode(errors="replace"), digest_size=8, salt=salt).digest())
        return (start + number * int(stride * _CIRCLE)) % _CIRCLE / _CIRCLE

    return np.array([spot(name) for name in names])


def _cuts(spots: np.ndarray, shares: np.ndarray, slack: int) -> np.ndarray:
    """How many of the sorted `spots` lie before each boundary between two parts."""
    count, boundaries = len(spots), shares.cumsum()[:-1]
    exact = np.rint(count * boundaries)
    cuts = np.searchsorted(spots, boundaries).clip(exact - slack, exact + slack)
    fewest = np.maximum(1, count * shares // 2)
    before = fewest.cumsum()[:-1]
    return before + np.maximum.accumulate((cuts - before).clip(0, max(0, count - fewest.sum())))
