"""Two ways to assign each unit, such as a patient, to one of several parts."""

import hashlib
import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from chestlab.datamodules.patients.ids import patient_key

_CIRCLE = 2**64

Assign = Callable[[pd.Series, pd.Series, list[float]], np.ndarray]  # either way, with its random generator bound


def assign_shuffled(
    units: pd.Series, labels: pd.Series, shares: list[float], random: np.random.Generator
) -> np.ndarray:
    """Assign units to parts in random order, so that each part gets about its share of each class's rows.

    Args:
        units: The unit of each row. Rows of one unit stay together.
        labels: The class of each row.
        shares: The relative size of each part.
        random: The source of randomness.

    Returns:
        A part number for each row.
    """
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

    # A few large units divide unevenly, so take the most even of several attempts, judged by class counts alone.
    attempts = np.clip(1000 // len(counts), 1, 20)
    return min((attempt() for _ in range(attempts)), key=lambda result: result[0])[1][unit]


def assign_by_name(
    units: pd.Series,
    labels: pd.Series,
    shares: list[float],
    random: np.random.Generator,
    sites: pd.Series | None = None,
    closely: bool = False,
) -> np.ndarray:
    """Assign each unit by its name and the seed, so that it stays in its part when other units come or go.

    Chance keeps a large class near its shares. A class with few units is held to them by moving the units that lie next
    to a boundary.

    Args:
        units: The unit of each row. Rows of one unit stay together.
        labels: The class of each row.
        shares: The relative size of each part.
        random: The source of randomness.
        sites: The site of each row, indexed like `units`, though it may have more rows. With several sites, each site's
            part of a class is held near the shares, whatever its size.
        closely: Hold large classes near their shares too.

    Returns:
        A part number for each row.
    """
    unit, names = pd.factorize(units)
    spots = _spots(list(names), random)
    # A unit with several labels is counted under its rarest one.
    label = pd.Index(labels.value_counts().sort_index().sort_values(kind="stable").index).get_indexer(labels)
    counts_for = pd.Series(label).groupby(unit).min().to_numpy()
    site = np.zeros(len(names), int) if sites is None else pd.factorize(sites[units.index].groupby(unit).first())[0]
    is_large = pd.Series(site).groupby([counts_for, site]).transform("size") >= len(shares) + 2
    part_of = np.empty(len(names), int)
    for members in pd.Series(site).groupby([counts_for, np.where(is_large, site, -1)]).indices.values():
        members = members[np.argsort(spots[members], kind="stable")]
        # How many units a boundary may be off: none below 15 units, and from about 50 on more than chance needs.
        slack = len(members) ** 2 // 200
        slack = min(slack, len(members) // 25) if closely or site.any() else slack
        cuts = _cuts(spots[members], np.array(shares) / sum(shares), slack)
        part_of[members] = np.searchsorted(cuts, np.arange(len(members)), side="right")
    if len(set(zip(part_of[unit], label, strict=True))) < len(shares) * (label.max() + 1):
        return assign_shuffled(units, labels, shares, random)  # that tries harder to give every part each class
    return part_of[unit]


def _spots(names: list[str], random: np.random.Generator) -> np.ndarray:
    """Return a position in [0, 1) for each name. Consecutive numbers step round a circle, which spreads them evenly."""
    salt, stride = random.bytes(8), 0.0
    # A continued fraction with small terms, so that no short run of steps returns to its start.
    for term in random.integers(1, 3, 40):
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
