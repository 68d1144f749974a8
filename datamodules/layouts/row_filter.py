"""Choosing a manifest's rows by what their cells hold."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from operator import attrgetter, methodcaller
from pathlib import Path

from chestlab.datamodules.layouts.columns import Columns
from chestlab.datamodules.layouts.entries import Entries, Entry
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.layouts.vocabulary import mostly, view_kind
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.samples import class_key, split_name
from chestlab.errors import ChestlabError, did_you_mean, some_of


def filter_rows(manifest: Path, entries: Entries, where: Mapping[str, str], notices: list[str]) -> list[Entry]:
    """Return the rows that pass every filter.

    Args:
        manifest: The file, for messages.
        entries: Its rows.
        where: For a column's heading, the values to keep, with commas between them.
        notices: A list to which a count of the rows that each filter keeps is appended.

    Raises:
        ChestlabError: If a column does not exist, or a filter leaves no row.
    """
    rows = entries.rows
    for heading, text in where.items():
        read = _reader(manifest, entries, heading)
        key = patient_key if any(rows) and all(read(row) == row.patient for row in rows) else _value_key
        present = Counter(map(read, rows))
        keys = {value: key(value) for value in present}
        wanted = [text] if key(text) in keys.values() and key is _value_key else text.split(",")
        wanted_keys = {key(value.strip()) for value in wanted}
        kept = [row for row in rows if keys[read(row)] in wanted_keys]
        if not kept:
            found = some_of((value or "(empty)" for value, _ in present.most_common()), 15)
            raise ChestlabError(f"--data.where.{heading} {text} leaves no row of {manifest}. The column has: {found}.")
        absent = [value.strip() for value in wanted if key(value.strip()) not in keys.values()]
        remark = f" No row has {some_of(absent)}." if absent else ""
        notices.append(f"--data.where.{heading} keeps {len(kept)} of {len(rows)} rows.{remark}")
        rows = kept
    return rows


def mixed_views(entries: Entries, rows: list[Entry]) -> list[str]:
    """Return a notice that suggests a filter, if a column of `entries` shows that `rows` mix views or modalities."""
    mixed = []
    for key, heading in entries.unused_headings.items():
        counts = Counter(filter(None, (row.cell(key) for row in rows)))
        kinds = {value: view_kind(value) for value, _ in counts.most_common(20)}
        if mostly(kinds.values()) and len(found := set(kinds.values()) - {""}) > 1:
            usual = "frontal" if "frontal" in found else next(filter(None, kinds.values()))
            values = ",".join(value for value, kind in kinds.items() if kind == usual)
            option = re.sub(r"\W+", "_", heading.casefold()).strip("_")
            *others, last = sorted(found)
            notice = (
                f"The rows mix {', '.join(others)} and {last} images. "
                f'To keep only {usual} ones: --data.where.{option} "{values}"'
            )
            mixed.append((usual != "frontal", notice))
    return [min(mixed)[1]] if mixed else []


def _value_key(value: str) -> str:
    return split_name(value) or class_key(value)


def _reader(manifest: Path, entries: Entries, heading: str) -> Callable[[Entry], str]:
    key, headings = heading_key(heading), entries.headings
    if key in headings:
        return methodcaller("cell", key)
    if key in Columns.model_fields and any(getattr(row, key) for row in entries.rows):
        return attrgetter(key)
    if key == "sheet":
        return attrgetter("sheet.name")
    longer = [other for other in headings if other.startswith(key)]
    if key and len(longer) == 1:  # view, for View Position
        return methodcaller("cell", longer[0])
    raise ChestlabError(
        f"{manifest} has no column '{heading}' for --data.where, only {some_of(headings.values(), 25)}."
        f"{did_you_mean(heading, headings.values())} (--data.columns.* names the columns that chestlab reads.)"
    )
