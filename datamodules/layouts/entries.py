"""Reading the rows of a manifest from all of its sheets, with each cell assigned to its role."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from zipfile import is_zipfile

from chestlab.datamodules.layouts.columns import Columns, Roles, find_roles, is_ticked, missing_column, rate_header
from chestlab.datamodules.layouts.lists import read_lists, siblings, split_of_list
from chestlab.datamodules.layouts.spreadsheet import OVERLONG, Sheet, heading_key, read_sheets
from chestlab.datamodules.layouts.vocabulary import is_placeholder
from chestlab.datamodules.patients.ids import patient_key
from chestlab.errors import ChestlabError, some_of

NO_LABEL = "the row has no label"

_BLANK = re.compile(
    r"na|n/a|n\.a\.?|#n/a|<na>|nan|null|[-\u2013\u2014]+|\?+|#(ref|value|name|div/0)[!?]", re.IGNORECASE
)


@dataclass(slots=True)
class Entry:
    """One row of a manifest. An empty field is unknown. `label` is as written, because even a dash can be a class."""

    sheet: Sheet
    line: int
    cells: list[str]
    path: str = ""
    label: str = ""
    patient: str = ""
    source: str = ""
    split: str = ""
    folder: str = ""
    scan_id: str = ""
    reader: str = ""  # who gave this label, where several readers have a row each

    @property
    def image(self) -> tuple[str, str, str]:
        """A key that is equal for all rows of one image. It includes the patient, as file names may repeat."""
        return self.folder, self.path, patient_key(self.patient)

    def cell(self, key: str) -> str:
        """Return the text in the column whose `heading_key` is `key`, or an empty string if there is none."""
        return self.cells[self.sheet.positions[key]] if key in self.sheet.positions else ""


@dataclass(frozen=True)
class Entries:
    """All rows of a manifest. Later steps append unusable rows to `bad` and `left_out`, each with its reason."""

    rows: list[Entry]
    roles: dict[Sheet, Roles]
    notices: list[str]
    bad: list[tuple[Entry, str]] = field(default_factory=list)  # these raise an error, unless `skip_bad` is on
    left_out: list[tuple[Entry, str]] = field(default_factory=list)  # these only get a notice

    def place(self, entry: Entry) -> str:
        """Return the line number of `entry` for a message, with its sheet if there are several."""
        return f"{entry.line} of {entry.sheet.name}" if len(self.roles) > 1 else str(entry.line)

    @property
    def headings(self) -> dict[str, str]:
        """The headings of all sheets, by their `heading_key`."""
        return {key: sheet.header[place] for sheet in self.roles for key, place in sheet.positions.items()}

    @property
    def unused_headings(self) -> dict[str, str]:
        """The headings of the columns that have no role, by their `heading_key`."""
        used = {
            heading_key(sheet.header[position])
            for sheet, roles in self.roles.items()
            for position in (*roles.of.values(), *roles.one_hot, *roles.findings, *roles.split_flags)
        }
        return {key: heading for key, heading in self.headings.items() if key not in used}


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty, or holds a mark for a missing value such as `N/A` or `-`."""
    return not cell or bool(_BLANK.fullmatch(cell))


def read_entries(manifest: Path, columns: Columns, labelled: bool) -> Entries:
    """Read the rows of a manifest. No image file is looked for yet.

    Args:
        manifest: A CSV or xlsx file, or a text list without a header.
        columns: The headings that the user named.
        labelled: Whether labels are needed.

    Raises:
        ChestlabError: If the file cannot be read, or a needed column is missing.
    """
    notices: list[str] = []
    sheets = read_sheets(manifest, lambda cells: rate_header(cells, columns))
    if any(sheet.fit for sheet in sheets) and not (columns.path or "").isdigit():
        roles = _usable_sheets(manifest, sheets, columns, labelled, notices)
        if others := [path.name for path in siblings(manifest)]:
            notices.append(f"Not read: {some_of(others)}. To keep that split, join the files and add a split column.")
    else:
        roles = _headerless_lists(manifest, sheets, columns, labelled, notices)
    rows = [entry for sheet in roles for entry in _entries(sheet, roles[sheet], notices)]
    if len(roles) > 1 and not any(entry.split for entry in rows):
        splits = {sheet: split_of_list(sheet.name) for sheet in roles}
        if all(splits.values()):
            for entry in rows:
                entry.split = splits[entry.sheet]
    if roles:
        sheet, found = next(iter(roles.items()))
        if found.one_hot:
            notices.append(
                f"Each of these columns is read as a class: {some_of(sheet.header[p] for p in found.one_hot)}."
            )
        if found.by_case and "patient" in found.of and found.of["patient"] != found.of["path"]:
            notices.append(f"The column {sheet.header[found.of['patient']]} stands in for patient ids.")
    overlong = [
        (Entry(sheet, line, cells, cells[found.of["path"]]), OVERLONG)
        for sheet, found in roles.items()
        for line, cells in sheet.overlong
    ]
    return Entries(rows, roles, list(dict.fromkeys(notices)), overlong)


def _usable_sheets(
    manifest: Path, sheets: list[Sheet], columns: Columns, labelled: bool, notices: list[str]
) -> dict[Sheet, Roles]:
    """Hidden sheets hold old or helper data, so they are read only if no other sheet lists images."""
    usable, errors = {}, []
    for sheet in sorted((sheet for sheet in sheets if sheet.fit), key=lambda sheet: -sheet.fit):
        try:
            usable[sheet] = find_roles(manifest, sheet, columns, labelled)
        except ChestlabError as error:
            errors.append(error)
    if not usable:
        raise errors[0]

    def rank(sheet: Sheet) -> tuple[bool, bool, bool]:
        # Prefer a sheet of images to a sheet of patients, whose only path column is the patient id.
        return bool(sheet.rows), not sheet.hidden, usable[sheet].of["path"] != usable[sheet].of.get("patient")

    best = max(map(rank, usable))
    chosen = {sheet: usable[sheet] for sheet in sheets if sheet in usable and rank(sheet) == best}
    if len(chosen) > 1:
        notices.append(f"Read the sheets {some_of(sheet.name for sheet in chosen)}.")
    unread = [sheet for sheet in sheets if sheet.header and sheet not in chosen]
    if left := [f"{sheet.name} (hidden)" if sheet.hidden else sheet.name for sheet in unread]:
        notices.append(f"Sheets not read, being hidden or without the needed columns: {some_of(left)}.")
    return chosen


def _headerless_lists(
    manifest: Path, sheets: list[Sheet], columns: Columns, labelled: bool, notices: list[str]
) -> dict[Sheet, Roles]:
    lists, guessed = ([], Columns()) if is_zipfile(manifest) else read_lists(manifest)
    if not lists:
        raise missing_column(manifest, max(sheets, key=lambda sheet: len(sheet.header)), "path")
    kept = {role: number for role, number in guessed.named.items() if number not in columns.named.values()}
    columns = Columns(**kept | columns.named)
    if labelled and not columns.label:
        raise ChestlabError(
            f"{manifest} has no header, and no column is evidently the label. "
            f"Give the column's number with --data.columns.label, or add a header."
        )
    read_as = ", ".join(f"{number} {role}" for number, role in sorted((n, role) for role, n in columns.named.items()))
    notices.append(f"Read {some_of(sheet.name for sheet in lists)} without a header, as the columns {read_as}.")
    return {sheet: find_roles(manifest, sheet, columns, labelled) for sheet in lists}


def _entries(sheet: Sheet, roles: Roles, notices: list[str]) -> list[Entry]:
    entries = list(_read_rows(sheet, roles))
    ids = [entry.patient for entry in entries]
    written = [row for row, one in enumerate(ids) if one]
    followed_by_gap = sum(ids[row + 1 : row + 2] == [""] for row in written)
    # A CSV saved from merged cells has each id once, on the patient's first row.
    if written[:1] == [0] and 2 < len(written) == len(set(ids) - {""}) < 2 * followed_by_gap:
        for above, entry in pairwise(entries):
            if not entry.cells[roles.of["patient"]]:
                entry.patient = above.patient
        notices.append("Each patient id is written once, so it is carried down to the rows without one.")
    return entries


def _read_rows(sheet: Sheet, roles: Roles) -> Iterator[Entry]:
    path = roles.of["path"]
    for line, cells in sheet.rows:
        if cells[path] == sheet.header[path] and not cells[path].isdigit():  # the header again, or its second line
            continue
        found = {role: cells[p] for role, p in roles.of.items() if role == "label" or not is_blank(cells[p])}
        entry = Entry(sheet, line, cells, **found)
        if roles.one_hot:
            entry.label = next((sheet.header[position] for position in roles.one_hot if is_ticked(cells[position])), "")
        for position, split in roles.split_flags.items():
            entry.split = split if is_ticked(cells[position]) else entry.split
        if entry.patient and is_placeholder(entry.patient):
            entry.patient = ""
        yield entry
