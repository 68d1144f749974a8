"""Patient ids from paths: inferred from folders and names, or found by the user's pattern."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from chestlab.datamodules.layouts.nested_ids import hold_few_each, wider_ids
from chestlab.datamodules.layouts.patient_folders import Branch, find_patient_folders
from chestlab.datamodules.layouts.patient_names import Mark, bare_name, find_mark, ids_in_names, original_of_copy
from chestlab.datamodules.layouts.vocabulary import has_digit, is_year, mostly
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import ChestlabError, some_of

NO_PATTERN = "none"
_SETTING = "--data.patient_pattern"
_LARGE_FOLDER = 20


class Place(NamedTuple):
    """Where an image lies. The branch's folders leave out those of its class and its split."""

    branch: Branch
    file_name: str


class Ids(NamedTuple):
    """For each image, the `Sample` fields `patient` and `scan_id`."""

    patients: list[str]
    scans: list[str]

    @classmethod
    def unknown(cls, count: int) -> "Ids":
        """Return empty ids for `count` images."""
        return cls([""] * count, [""] * count)


def infer_patients(places: Sequence[Place], notices: list[str], *, within_classes: bool) -> Ids:
    """Infer each image's patient from a marked id, or else from its folder, or else from the start of its name.

    Args:
        places: Where each image lies.
        notices: A list to which any notice is appended.
        within_classes: Whether the folders lie inside class folders, which makes them likelier to be patients.

    Returns:
        The ids, which are empty where nothing was found.
    """
    labels = [place.branch.label for place in places]
    names = [bare_name(place.file_name) for place in places]
    folders = find_patient_folders({place.branch for place in places}, within_classes)
    by_folder = [folders.patients.get(place.branch, "") for place in places]
    marked = _marked_ids(_find_marks(places, names), by_folder, names, len(set(labels)))
    ids = [mark or folder for mark, folder in zip(marked, by_folder, strict=True)]

    left = [row for row, found in enumerate(ids) if not found]
    for row, found in zip(left, ids_in_names([names[r] for r in left], [labels[r] for r in left]), strict=True):
        ids[row] = found or original_of_copy(places[row].file_name)
    wider = wider_ids(ids, may_be_scans=not any(marked))
    scans = [found if found in wider else "" for found in ids]
    ids = [wider.get(found, found) for found in ids]
    by_date = [row for row in left if not ids[row] and places[row].branch in folders.dates]
    if within_classes and (passed := set(folders.passed_over) - {folders.dates[places[r].branch] for r in by_date}):
        notices.append(f"Folders not taken for patients: {some_of(sorted(passed), 3)}.")
    if any(ids) and (ids != by_folder or not within_classes or _are_large_and_unnumbered(ids)):
        notices.append(_inferred(places, ids))
    for row in by_date:
        ids[row] = folders.dates[places[row].branch]
    if by_date:
        notices.append(f"Each dated folder is kept together, as it may be one scan. {_SETTING} decides otherwise.")
    return Ids(_apart_where_numbers_restart(ids, labels, names, notices) if within_classes else ids, scans)


def with_patients_by_pattern(table: SampleTable, pattern: str) -> SampleTable:
    """Return `table` with the patient ids that the regular expression `pattern` finds in its paths.

    The id is what the pattern's groups match, or without groups the whole match. Other samples keep their ids.

    Raises:
        ChestlabError: If the pattern is invalid, or matches no path.
    """
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ChestlabError(f"{_SETTING} '{pattern}' is not a regular expression: {error}.") from error
    matches = (compiled.search(sample.path) for sample in table.samples)
    ids = ["/".join(filter(None, found.groups() or [found[0]])) if found else "" for found in matches]
    if not any(ids):
        raise ChestlabError(
            f"{_SETTING} '{pattern}' matches no path, such as {table.samples[0].path}. "
            f"Give a regular expression with the id in parentheses, or {NO_PATTERN}."
        )
    samples = [
        s._replace(patient=found, scan_id="") if found else s for s, found in zip(table.samples, ids, strict=True)
    ]
    notices = [] if all(ids) else [f"{_SETTING} does not match {ids.count('')} of {len(ids)} paths."]
    return replace(table, samples=samples, notices=table.notices + notices)


def count_patients(ids: Iterable[str]) -> int:
    """Return how many different patients `ids` name, ignoring spelling and empty ids."""
    return len({patient_key(one) for one in set(ids) if one})


def _find_marks(places: Sequence[Place], names: list[str]) -> list[Mark | None]:
    """Find each path's marked id. A folder that holds everything, such as `case2021`, counts only as a last resort."""

    def below(depth: int) -> list[Mark | None]:
        return [find_mark(place.branch.folders[depth:], name) for place, name in zip(places, names, strict=True)]

    branches = {place.branch for place in places}
    levels = zip(*(branch.folders for branch in branches), strict=False)
    shared = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, levels))
    marks = below(shared)
    return below(0) if shared and not any(marks) and len(branches) == 1 else marks


def _marked_ids(marks: list[Mark | None], folders: list[str], names: list[str], classes: int) -> list[str]:
    inside = {(f, mark.patient) for mark, f in zip(marks, folders, strict=True) if mark and f and mark.part != f}
    holders, held = {folder for folder, _ in inside}, {patient for _, patient in inside}
    recur = len(holders) > 3 and 2 * len(inside) > len(holders) * len(held)  # case1 and case2 in every patient's folder
    are_cases = all(patient.casefold().startswith("case") for patient in held) and len(held) == len(inside)
    if recur or (are_cases and hold_few_each(Counter(folder for folder, _ in inside).values())):
        marks = [None if mark and f and mark.part != f else mark for mark, f in zip(marks, folders, strict=True)]
    too_few = classes > 1 and len({mark.patient for mark in marks if mark}) < 3 * classes

    def is_cut_short(mark: Mark, name: str) -> bool:
        return too_few and (mark.part != name or is_year(re.sub(r"\D", "", mark.patient)))

    return [
        (mark.longer if is_cut_short(mark, name) else mark.patient) if mark else ""
        for mark, name in zip(marks, names, strict=True)
    ]


def _are_large_and_unnumbered(ids: list[str]) -> bool:
    """Return whether the ids may really be collections that no rule knows, which deserves a notice."""
    distinct = set(ids) - {""}
    return not mostly(map(has_digit, distinct)) and sum(map(bool, ids)) >= _LARGE_FOLDER * len(distinct)


def _inferred(places: Sequence[Place], ids: list[str]) -> str:
    """Say where the ids were found, without showing one, because notices are published with the results."""
    in_folders = {any(one in name for name in p.branch.folders) for p, one in zip(places, ids, strict=True) if one}
    where = " and ".join("folder" if answer else "file" for answer in sorted(in_folders))
    return (
        f"Patient ids were inferred from {where} names: {count_patients(ids)} ids for {sum(map(bool, ids))} "
        f"of {len(ids)} images. {_SETTING} decides otherwise."
    )


def _apart_where_numbers_restart(ids: list[str], labels: list[str], names: list[str], notices: list[str]) -> list[str]:
    """One id under two classes is one patient, unless each class evidently counts its own patients from 1."""
    keys = {one: patient_key(one) for one in set(ids) if one}
    files: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for one, label, name in zip(ids, labels, names, strict=True):
        if one:
            files[keys[one]][label].add(re.sub(r"\D+", " ", name).strip())
    shared = {key: list(by_label.values()) for key, by_label in files.items() if len(by_label) > 1}
    if not shared:
        return ids
    classes = {label for key in shared for label in files[key]}
    members = [frozenset(key for key in files if label in files[key]) for label in classes]
    # Windows numbers `Patient (1)` within one folder. Slices sorted by their finding would not repeat file numbers,
    # and two classes with just the same patients may be before and after.
    renamed = all(re.search(r"\(\d+\)$", one) for one, key in keys.items() if key in shared)
    files_restart = mostly(first & second for first, second, *_ in shared.values())
    paired = len(members) == 2 and members[0] == members[1]
    if all(map(_count_from_one, members)) and (renamed or (files_restart and not paired)):
        notices.append(
            f"Patient numbers restart in each class, so classes share no patient. {_SETTING} decides otherwise."
        )
        return [one and f"{label}/{one}" for one, label in zip(ids, labels, strict=True)]
    notices.append(f"{len(shared)} ids occur in several classes, each as one patient. {_SETTING} decides otherwise.")
    return ids


def _count_from_one(keys: frozenset[str]) -> bool:
    numbers = {int(found[0]) for key in keys if (found := re.search(r"\d+$", key))}
    return len(numbers) == len(keys) >= 3 and min(numbers) <= 1 and len(numbers) >= 0.9 * max(numbers)
