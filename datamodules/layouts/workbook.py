"""The cells of an xlsx file, as the text that a person sees in them."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_CHUNK, _OVERLAP = 1 << 20, 100


class Worksheet(NamedTuple):
    """One sheet of a workbook. `rows` yields each line number with the text of its cells."""

    name: str
    hidden: bool
    rows: Iterator[tuple[int, list[str]]]


def read_worksheets(path: Path) -> list[Worksheet]:
    """Return the sheets of the xlsx file at `path`. Their rows are parsed only as they are read."""
    from openpyxl import load_workbook

    workbook = load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    return [Worksheet(sheet.title, sheet.sheet_state != "visible", _rows(sheet)) for sheet in workbook.worksheets]


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """A cell that is merged over several rows is repeated in each of them."""
    sheet.reset_dimensions()  # some programs store wrong ones, which would cut rows off
    merges = _merges_by_first_line(sheet)
    running: dict[int, tuple[int, str]] = {}
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_cell_text(cell) for cell in row]
        for column, (last_line, text) in running.items():
            if line <= last_line and any(cells):
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
        for column, last_line in merges.get(line, []):
            running[column] = last_line, "".join(cells[column : column + 1])
        yield line, cells


def _merges_by_first_line(sheet: Any) -> dict[int, set[tuple[int, int]]]:
    """openpyxl lists merged cells only for a sheet that it holds whole in memory, so they are taken from the XML."""
    from openpyxl.utils import range_boundaries

    merges = defaultdict(set)
    with sheet._get_source() as source:
        text = b""
        while chunk := source.read(_CHUNK):
            text = text[-_OVERLAP:] + chunk
            for cells in _MERGED_RANGE.findall(text):
                column, first_line, _, last_line = range_boundaries(cells.decode())
                merges[first_line].add((column - 1, last_line))
    return merges


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and float(value).is_integer():
        zero_padded = re.fullmatch(r"0+", cell.number_format or "")  # how a spreadsheet shows 7 as 007
        return str(int(value)).zfill(len(zero_padded[0]) if zero_padded else 0)
    return "" if value is None else str(value)
