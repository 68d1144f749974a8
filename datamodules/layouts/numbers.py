"""Reading a number for each image, such as an age or a severity score."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from chestlab.datamodules.layouts.entries import NO_LABEL, Entries, Entry, is_blank
from chestlab.datamodules.layouts.vocabulary import is_placeholder
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import ChestlabError, Concern, some_of

_DECIMAL = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_COMMA_OR_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_DICOM_AGE = re.compile(r"\d{1,3}Y|\d{3}[MWD]", re.IGNORECASE | re.ASCII)
_YEARS = {"Y": 1, "M": 1 / 12, "W": 7 / 365.25, "D": 1 / 365.25}
_MINUS = str.maketrans("\u2212\u2013", "--")
_LARGEST = 1e15  # squares of larger numbers could overflow in float32
_MOST_NUMBERED_CLASSES = 10
_FAR_OUT = 3  # a value is an outlier if it lies this many spans of the middle 90% beyond their ends
_UNNAMED = "number"


def parse_number(cell: str) -> float | None:
    """Return the number in a cell such as `-1.5`, `2,5` or `058Y`, or None if it holds none.

    A DICOM age becomes years. `1,250` is None, because it is a thousand times more in some countries than in others.
    """
    cell = cell.strip().translate(_MINUS)
    if _DICOM_AGE.fullmatch(cell):
        return round(int(cell[:-1]) * _YEARS[cell[-1].upper()], 4)
    if not _DECIMAL.fullmatch(cell) or _COMMA_OR_THOUSANDS.fullmatch(cell):
        return None
    value = float(cell.replace(",", "."))
    return value if abs(value) < _LARGEST else None


def name_of_number(entries: Entries) -> str:
    """Return the heading of the column of labels in `entries`, or `number` if it has none."""
    headings = (sheet.header[roles.of["label"]] for sheet, roles in entries.roles.items() if "label" in roles.of)
    heading = next(headings, "").strip()
    return _UNNAMED if not heading or heading.isdigit() else heading


def refuse_numbers_as_classes(manifest: Path, entries: Entries, rows: list[Entry]) -> None:
    """Check that the labels of `rows`, from the `entries` of `manifest`, can be meant as classes.

    Raises:
        ChestlabError: If they are many different numbers, so that the user must say what to predict.
    """
    counts = Counter(row.label for row in rows if row.label)
    values = {label: value for label in counts if (value := parse_number(label)) is not None}
    if len(values) > _MOST_NUMBERED_CLASSES and sum(counts[label] for label in values) > counts.total() / 2:
        name = name_of_number(entries)
        raise ChestlabError(
            f"The column {'of labels' if name == _UNNAMED else repr(name)} of {manifest} holds {len(values)} different "
            f"numbers, from {min(values.values()):g} to {max(values.values()):g}. To predict the number, add "
            "--data.target number. If each value is a class of its own, add --data.target classes."
        )


def rows_with_numbers(manifest: Path, entries: Entries, rows: list[Entry], notices: list[str]) -> list[Entry]:
    """Return those of `rows` that have a number, each labelled with it in one spelling.

    Blank rows are left out with a sentence in `notices`, and rows with other text are recorded in `entries` as bad.
    An image with several readers gets the mean of their numbers.

    Raises:
        ChestlabError: If the manifest has no column of labels, or most of its labels are not numbers.
    """
    if not all("label" in roles.of for roles in entries.roles.values()):
        raise ChestlabError(f"Name the column of {manifest} that holds the number, with --data.columns.label HEADING.")
    name, numbered, blank, text = name_of_number(entries), [], list[Entry](), list[Entry]()
    # One cell such as `2,5` shows that the column's commas are decimal ones, which settles `1,250` too.
    has_decimal_commas = any("," in label and parse_number(label) is not None for label in {row.label for row in rows})
    for row in rows:
        value = parse_number(row.label.replace(",", ".") if has_decimal_commas else row.label)
        if value is not None:
            numbered.append((row, value))
        elif is_blank(row.label) or is_placeholder(row.label):
            blank.append(row)
        else:
            text.append(row)
    if len(numbered) <= len(text):
        found = f"text such as {some_of(dict.fromkeys(row.label for row in text), 3)}" if text else "only blanks"
        raise ChestlabError(
            f"--data.target number needs numbers, but the column '{name}' of {manifest} holds {found}. "
            "Name another column with --data.columns.label, or give each label a number, as in --map mild=1."
        )
    entries.bad.extend((row, _not_a_number(name, row.label)) for row in text)
    entries.left_out.extend((row, NO_LABEL) for row in blank)
    if blank:
        lines = some_of(map(entries.place, blank))
        notices.append(f"Left out {len(blank)} of the manifest's rows, which have no {name}: lines {lines}.")
    notices += _far_out(name, [value for _, value in numbered])
    return _with_mean_of_readers(numbered, notices)


def with_number_labels(table: SampleTable) -> SampleTable:
    """Return `table` with its labels, such as the names of its folders, taken for numbers.

    Raises:
        ChestlabError: If a label is not a number.
    """
    values = {label: parse_number(label) for label in {sample.label for sample in table.samples}}
    if text := sorted(label for label, value in values.items() if value is None):
        raise ChestlabError(
            f"--data.target number needs numbers, but {table.name} has the labels {some_of(text)}. "
            f"Give each a number, as in --map '{text[0]}=1', or list the images and their numbers in a manifest."
        )
    samples = [sample._replace(label=number_label(values[sample.label] or 0)) for sample in table.samples]
    return replace(table, samples=samples, number=table.number or _UNNAMED, optional_classes=())


def number_label(value: float) -> str:
    """Return the one spelling that `value` has as a label."""
    return np.format_float_positional(value + 0.0, precision=12, fractional=False, trim="-")  # -0.0 + 0.0 is 0.0


def _not_a_number(name: str, cell: str) -> str:
    if _COMMA_OR_THOUSANDS.fullmatch(cell):
        return f"{name} is '{cell}', which could be {cell.replace(',', '')} or {cell.replace(',', '.')}"
    return f"{name} is '{cell}', which is not a number (--map '{cell}=NUMBER' gives it one)"


def _with_mean_of_readers(numbered: list[tuple[Entry, float]], notices: list[str]) -> list[Entry]:
    readings = defaultdict(list)
    for row, value in numbered:
        if row.reader:
            readings[row.image].append(value)
    if shared := sum(len(values) > 1 for values in readings.values()):
        notices.append(f"{shared} images have several readers. Each has the mean of its readers' numbers.")
    return [
        replace(row, label=number_label(float(np.mean(readings[row.image])) if row.reader else value), reader="")
        for row, value in numbered
    ]


def _far_out(name: str, values: Collection[float]) -> list[str]:
    """Warn of outliers, because a code for a missing value, such as -999, would be learnt as a measurement."""
    low, high = np.quantile(list(values), [0.05, 0.95])
    reach = _FAR_OUT * (high - low)
    far = sorted({value for value in values if not low - reach <= value <= high + reach})
    if not reach or not far:
        return []
    return [
        Concern(
            f"Some values of {name} lie far from the rest, of which 90% are between {low:g} and {high:g}: "
            f"{some_of(map(number_label, far))}. If one is a mistake or stands for unknown, leave it out, as in "
            f"--map='{number_label(far[0])}='."
        )
    ]
