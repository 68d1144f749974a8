"""Patient ids within the names of files and folders."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from chestlab.datamodules.layouts.nested_ids import lettered_ids
from chestlab.datamodules.layouts.vocabulary import has_digit, is_public_class, mostly
from chestlab.datamodules.samples import class_key

_NUMBER = r"(?:[ _-]?(?:id|no|nr))?(?:[ _#.-]*[\da-f]{8,}(?![a-z])|[ _#.-]*\d+|[ _-][a-z]{1,2}\d+| ?\(\d+\))"
_PERSON = r"patient|person|subject|participant|subj|pat|pt|pid|mrn|paciente|paziente"

# Patterns that mark a patient id, the most reliable first. The first group is the id.
_MARKS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![a-z])((?:{_PERSON}){_NUMBER})",
        r"(?<![a-z])(sub-[a-z]*\d[a-z\d]*|sub_?\d+)",  # BIDS
        r"^(p\d{8})$",  # MIMIC-CXR, beneath p10 to p19
        r"^(\d{8})_\d{3}$",  # NIH ChestX-ray14
        r"^(.+)\.mhd_\d+$",  # slices of LUNA16
        rf"(?<![a-z])(case{_NUMBER})",
    )
]
_SHORT_MARK = re.compile(r"(^p[_-]?\d+(?![a-z\d])|(?<=[ _-])p\d+$)", re.IGNORECASE)
_KERMANY_NORMAL = re.compile(r"^((?:NORMAL\d-)?IM-\d{4})-\d{4}")
_ROBOFLOW_COPY = re.compile(r"(_(png|jpe?g|bmp|tiff?|dcm))?\.rf\.[\da-z]+$", re.IGNORECASE)
_EXTENSION = re.compile(r"(\.nii)?\.[a-z][a-z\d]*$", re.IGNORECASE)
# Numbers that count something other than patients.
_OTHER_NUMBER = re.compile(
    r"(?<![^\W_])((slice|frame|batch|part|fold|site|cent(re|er)|hospital|class|label|aug|copy|view|v)[ _-]?\d+"
    r"|20[0-3]\d([_-]?)(0[1-9]|1[0-2])\4[0-3]\d([ _t-]?\d\d([_.-]?\d\d){2}\d*)?|20[0-3]\d-(0[1-9]|1[0-2])"
    r"|\d{3,4}x\d{3,4})(?![^\W_])",
    re.IGNORECASE,
)
# A DICOM UID's beginning names a maker or a device, and is often followed by a date. No part of it is a patient's id.
_UID = re.compile(r"(?<!\d)(?:(?:1([._-])[23]|2([._-])16)(?:(?:\1|\2)\d+){4,}|2[._-]25[._-]\d{20,})")
# Matches P003 in P003S1, but nothing in a hexadecimal hash.
_TWO_NUMBERS = re.compile(r"(?<![^\W_])(?![\da-f]{6})([a-z]*\d\d+)(?=[a-z]+\d+(?![^\W_]))", re.IGNORECASE)
_FEWEST_NAMES = 10


class Mark(NamedTuple):
    """A patient id that a word such as `patient`, or a well-known form, marks in a path."""

    patient: str
    longer: str  # the id with the number that follows it, as in `case_2020_001`
    part: str  # the name that it was found in


def bare_name(file_name: str) -> str:
    """Return `file_name` without its extension, and without the ending that Roboflow gives its augmented copies."""
    return _ROBOFLOW_COPY.sub("", _EXTENSION.sub("", file_name))


def original_of_copy(file_name: str) -> str:
    """Return the name of the original if `file_name` is a Roboflow augmented copy, and otherwise an empty string."""
    return bare_name(file_name) if ".rf." in file_name else ""


def find_mark(folders: Sequence[str], name: str) -> Mark | None:
    """Return the most reliable marked id in a path's `folders` and bare file `name`, or None."""
    found = [mark for mark in (*map(_folder_mark, folders), _mark(name, _MARKS)) if mark]
    return min(found, key=lambda mark: mark[0])[1] if found else None


def names_a_person(folder: str) -> bool:
    """Return whether the name of `folder` holds a marked patient id, such as `patient_12` or `sub-01`."""
    return any(pattern.search(folder) for pattern in _MARKS[:3])


@lru_cache(maxsize=1024)
def _folder_mark(folder: str) -> tuple[int, Mark] | None:
    return _mark(folder, [*_MARKS, _SHORT_MARK])


def _mark(part: str, patterns: list[re.Pattern[str]]) -> tuple[int, Mark] | None:
    for rank, pattern in enumerate(patterns):
        if found := pattern.search(part):
            more = re.match(r"[_-]\d+", part[found.end(1) :])
            return rank, Mark(found[1], found[1] + (more[0] if more else ""), part)
    return None


def ids_in_names(names: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Infer patient ids from the beginnings that file names share.

    Args:
        names: The files' names, from `bare_name`.
        labels: The class of each file.

    Returns:
        An id for each name, or an empty string where none is found.
    """
    matches = (_SHORT_MARK.search(name) or _KERMANY_NORMAL.match(name) for name in names)
    ids = [match[1] if match else "" for match in matches]
    if len(set(ids) - {""}) < 3 and sum(map(bool, ids)) >= _FEWEST_NAMES:  # viewers export everything as IM-0001-…
        ids = [""] * len(names)
    tokens = {row: _tokens(names[row], labels[row]) for row, found in enumerate(ids) if not found}
    families = defaultdict(list)
    for row, parts in tokens.items():
        first_number = next((place for place, part in enumerate(parts) if has_digit(part)), None)
        if first_number is not None:
            families[parts[:first_number]].append(row)
    for opening, rows in families.items():
        if length := _length_of_id([tokens[row] for row in rows], len(opening), len({labels[row] for row in rows})):
            for row in rows:
                ids[row] = "_".join(tokens[row][:length])
    unnamed = [row for row in tokens if not ids[row]]
    lettered = lettered_ids(names[row] for row in unnamed)  # 7a.png and 7b.png
    if mostly(names[row] in lettered for row in unnamed):
        for row in unnamed:
            ids[row] = lettered.get(names[row], names[row])
    named = {opening: rows for opening, rows in families.items() if opening and not ids[rows[0]]}
    if len(named) >= max(_FEWEST_NAMES, 3 * len(set(labels))) and mostly(len(rows) > 1 for rows in named.values()):
        for opening, rows in named.items():  # smith_1, smith_2, jones_1
            for row in rows:
                ids[row] = "_".join(opening)
    return ids


def _tokens(name: str, label: str) -> tuple[str, ...]:
    """The parts of a name, without the class that it starts with."""
    # A letter in place of each separator makes the UID one word, in which no date is looked for.
    name = _UID.sub(lambda uid: re.sub(r"\D", "o", uid[0]) if _would_be_cut(uid[0]) else uid[0], name)
    spaced = _TWO_NUMBERS.sub(r"\1 ", _OTHER_NUMBER.sub(" ", name))
    parts = tuple(re.findall(r"(?:[^\W_]|\.)+", spaced))  # dots belong to DICOM UIDs
    for length in range(min(3, len(parts) - 1), 0, -1):
        opening = " ".join(parts[:length])
        if is_public_class(opening) or (not label.isdigit() and class_key(opening) == class_key(label)):
            return parts[length:] + _counted(name)
    return parts + _counted(name)


def _would_be_cut(uid: str) -> bool:
    return "." not in uid or bool(_OTHER_NUMBER.search(uid))


def _counted(name: str) -> tuple[str, ...]:
    """Return a name's slice numbers and dates with letters for digits, so that they are never taken for an id."""
    found = "".join(match[0] for match in _OTHER_NUMBER.finditer(name))
    return (found.translate(str.maketrans("0123456789", "abcdefghij")),) if found else ()


def _length_of_id(names: list[tuple[str, ...]], opening: int, classes: int) -> int:
    """Return the fewest leading parts that give each class several patients with several images, or 0."""
    distinct = set(names)
    for length in _lengths(distinct, opening):
        sizes: dict[tuple[str, ...], int] = defaultdict(int)
        for name in distinct:
            sizes[name[:length]] += 1
        if len(sizes) > 2 * classes:
            repeats = len(distinct) - len(sizes)
            numbered_within = mostly(len(name) > length for name in distinct)
            return length if repeats and (numbered_within or 10 * repeats >= len(distinct)) else 0
    return 0


def _lengths(names: set[tuple[str, ...]], opening: int) -> Iterator[int]:
    for place in range(opening, max(map(len, names))):
        if mostly(has_digit("".join(name[place : place + 1])) for name in names):
            yield place + 1
