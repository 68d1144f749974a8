"""Deciding which of the folders above an image is its patient's, when no name says so outright."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from chestlab.datamodules.layouts.nested_ids import hold_few_each
from chestlab.datamodules.layouts.vocabulary import (
    has_digit,
    holds_many_patients,
    is_day,
    is_month_name,
    is_numeric_date,
    is_scan,
    is_storage,
    is_year,
    mostly,
)

_FEW = 4


class Branch(NamedTuple):
    """A class, and the folders that lead to some of its images."""

    label: str
    folders: tuple[str, ...]


class PatientFolders(NamedTuple):
    """The patient's folder of each branch that has one, and the folder names that were not taken for patients."""

    patients: dict[Branch, str]
    dates: dict[Branch, str]  # a day's folder may hold one scan, so it stands in where nothing else names a patient
    passed_over: list[str]


def find_patient_folders(branches: Iterable[Branch], within_classes: bool) -> PatientFolders:
    """Take as patients the first level of `branches` whose folders do not clearly hold many patients each.

    Unless the branches lie `within_classes`, that level's names must also look like ids.
    """
    below = {branch: branch.folders for branch in branches if branch.folders}
    dates: dict[Branch, str] = {}
    passed_over: set[str] = set()
    in_calendar = False
    while below:
        names = {folders[0] for folders in below.values()}
        dated = _dates(names) or (names if in_calendar and _are_months_or_days(below.values()) else set())
        skipped = dated | (set(filter(holds_many_patients, names)) - _patients_named_like_parts(below))
        could_be_ids = within_classes or (look_like_ids(names) and len(names) > len({b.label for b in below}))
        if not skipped and could_be_ids and not _are_collections(below):
            break
        skipped = skipped or names
        in_calendar = bool(dated) and all(name.isdigit() and len(name) <= 4 for name in dated)
        passed_over |= skipped
        could_be_scans = {name for name in dated if is_day(name) or (len(dated) > _FEW and is_year(name))}
        for branch, (first, *rest) in list(below.items()):
            if first in could_be_scans:
                dates[branch] = first
                rest = [] if all(map(is_scan, rest)) else rest
            if first in skipped:
                below[branch] = tuple(rest)
        below = {branch: folders for branch, folders in below.items() if folders}
    return PatientFolders({branch: folders[0] for branch, folders in below.items()}, dates, sorted(passed_over))


def look_like_ids(names: Collection[str]) -> bool:
    """Return whether the folder `names` look like ids. The less they look like numbers, the more of them it takes."""
    if mostly(re.search(r"\d{3}", name) for name in names):
        return len(names) > 1
    return len(names) > (_FEW if mostly(map(has_digit, names)) else 3 * _FEW)


def _patients_named_like_parts(below: dict[Branch, tuple[str, ...]]) -> set[str]:
    """`train_7` may be a part of a download. It is a patient if it holds a few scans named after it, as in CT-RATE."""
    endings: dict[str, set[str]] = defaultdict(set)
    for first, *rest in below.values():
        if is_storage(first) and has_digit(first):
            if not rest or not (scan := re.fullmatch(rf"{re.escape(first)}(\D.*)", rest[0])):
                return set()
            endings[first].add(scan[1])
    sizes, distinct = [len(found) for found in endings.values()], set().union(*endings.values())
    are_lettered = all(re.fullmatch(r"[ _-]?[a-z]", ending) for ending in distinct)
    # A batch's patients are numbered on from the last batch's, while each patient's scans start again.
    return set(endings) if are_lettered or (hold_few_each(sizes) and len(distinct) <= 2 * max(sizes)) else set()


def _dates(names: set[str]) -> set[str]:
    """Return the names that are dates. 2020 is a year beside 2019 but a patient beside 2051, as May is beside Smith."""
    numbered = {name for name in names if re.fullmatch(r"\d+([\W_]\d+)?", name)}
    dates = set(filter(is_day, names - numbered))
    if all(is_numeric_date(name) or is_day(name) for name in numbered):
        dates |= numbered
    worded = {name for name in names if not has_digit(name)}
    return dates | (set(filter(is_month_name, worded)) if mostly(map(is_month_name, worded)) else set())


def _are_months_or_days(below: Collection[tuple[str, ...]]) -> bool:
    return all(re.fullmatch(r"[0-3]?\d", first) and rest and not is_scan(rest[0]) for first, *rest in below)


def _are_collections(below: dict[Branch, tuple[str, ...]]) -> bool:
    """Return whether the folders are sites or batches: few, and repeated across classes or holding many ids each."""
    labels: dict[str, set[str]] = defaultdict(set)
    children: dict[tuple[str, str], set[str]] = defaultdict(set)
    for branch, (first, *rest) in below.items():
        labels[first].add(branch.label)
        children[branch.label, first].update(name for name in rest[:1] if _could_be_id(name))
    recurring = mostly(len(found) > 1 for found in labels.values())
    worded = not mostly(map(has_digit, labels))
    in_a_class = len(children) / len({label for label, _ in children})
    ids_in_each = sum(map(len, children.values())) / len(children)
    more_ids = len(set().union(*children.values())) > len(labels)
    if recurring and worded:
        return in_a_class <= _FEW or (more_ids and ids_in_each >= 2)
    return (recurring or worded) and more_ids and ids_in_each >= max(3, in_a_class)


def _could_be_id(name: str) -> bool:
    return not (is_scan(name) or is_day(name) or holds_many_patients(name))
