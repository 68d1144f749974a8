"""Named columns of a CSV or xlsx file, as text."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, is_zipfile

from chestlab.errors import ChestlabError, some_of
from chestlab.text import read_text

MAX_ROWS = 1_000_000
MAX_BYTES = 250_000_000
_HEADER_SEARCH_ROWS = 30

Rows = Iterator[tuple[int, list[str]]]


def read_columns(
    path: Path, columns: Mapping[str, Sequence[str]], required: Sequence[str]
) -> list[tuple[int, dict[str, str]]]:
    """Line numbers and rows. `columns` maps each wanted key to its possible headings, the preferred one first.

    The header is the first row, in any sheet and with any usual delimiter, that has all the `required` keys.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ChestlabError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    if path.suffix.lower() in (".xls", ".ods", ".numbers"):
        raise ChestlabError(f"{path} is in a format that chestlab does not read. Save it as .xlsx or .csv.")
    widest: list[str] = []
    try:
        for rows in _sheets(path) if is_zipfile(path) else _delimited(path):
            for _, cells in islice(rows, _HEADER_SEARCH_ROWS):
                positions = _find_columns(cells, columns)
                if all(key in positions for key in required):
                    return _body(path, rows, cells, positions)
                widest = max(widest, [cell for cell in cells if cell], key=len)
    except (csv.Error, BadZipFile, KeyError) as error:
        raise ChestlabError(f"{path} is not a CSV or xlsx table: {error}") from error
    expected = " and ".join(f"a {key} column ({' or '.join(columns[key][:3])})" for key in required)
    raise ChestlabError(f"{path} needs {expected}. Found: {some_of(widest, 15) or 'nothing'}.")


def _heading(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _find_columns(cells: list[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    headings = [_heading(cell) for cell in cells]
    found = {key: [name for name in map(_heading, names) if name in headings] for key, names in columns.items()}
    return {key: headings.index(names[0]) for key, names in found.items() if names}


def _body(path: Path, rows: Rows, header: list[str], positions: dict[str, int]) -> list[tuple[int, dict[str, str]]]:
    headings = [_heading(cell) for cell in header]
    if repeated := [header[i] for i in positions.values() if headings.count(headings[i]) > 1]:
        raise ChestlabError(f"{path} has two columns named '{repeated[0]}'. Rename or remove one.")
    body = []
    for line, cells in rows:
        if line > MAX_ROWS + _HEADER_SEARCH_ROWS and any(cells):
            raise _too_long(path)
        if any(cells[len(header) :]):
            raise ChestlabError(f"{path}, line {line}, has more cells than the header. Quote text with a delimiter.")
        if any(cells) and cells != header:
            body.append((line, {key: "".join(cells[i : i + 1]) for key, i in positions.items()}))
    return body


def _delimited(path: Path) -> Iterator[Rows]:
    text = read_text(path)
    if text.count("\n") > MAX_ROWS + _HEADER_SEARCH_ROWS:
        raise _too_long(path)
    for delimiter in ",;\t|":
        yield _csv_rows(text, delimiter)


def _csv_rows(text: str, delimiter: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [_clean(cell) for cell in cells]


def _sheets(path: Path) -> Iterator[Rows]:
    from openpyxl import load_workbook

    workbook = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    for sheet in sorted(workbook.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
        sheet.reset_dimensions()  # some programs store wrong ones, which would cut rows off
        yield ((line, [_cell_text(cell) for cell in cells]) for line, cells in enumerate(sheet.iter_rows(), 1))


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        zero_padded = re.fullmatch(r"0+", cell.number_format or "")  # how a spreadsheet shows 7 as 007
        return str(int(value)).zfill(len(zero_padded[0]) if zero_padded else 0)
    return "" if value is None else _clean(str(value))


def _clean(text: str) -> str:
    text = re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ").strip()
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text  # ="007" guards leading zeros


def _too_long(path: Path) -> ChestlabError:
    return ChestlabError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
