"""The tables in a CSV or xlsx file, as text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from zipfile import is_zipfile

from chestlab.datamodules.layouts.workbook import read_worksheets
from chestlab.errors import ChestlabError, some_of
from chestlab.text import read_text

MAX_ROWS = 1_000_000
MAX_BYTES = 250_000_000
OVERLONG = "the row has more cells than the header (quote text that holds a delimiter)"
DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 30
_OTHER_FORMATS = (".xls", ".ods", ".numbers", ".json", ".jsonl", ".xml")

Row = tuple[int, list[str]]  # a line number and its cells
Rating = Callable[[list[str]], int]


@dataclass(frozen=True, eq=False)
class Sheet:
    """A table whose rows are as long as its header.

    `fit` is the rating of the header. If it is 0, no header was found: `header` is then the widest row, and there are
    no rows.
    """

    name: str
    header: list[str]
    rows: list[Row]
    fit: int
    hidden: bool = False
    overlong: Sequence[Row] = ()  # the rows with more cells than the header, which are not among `rows`

    @cached_property
    def positions(self) -> dict[str, int]:
        """The first column with each heading, by its `heading_key`."""
        keys = [heading_key(heading) for heading in self.header]
        return {key: keys.index(key) for key in keys if key}

    def values(self, position: int) -> set[str]:
        """Return the different values in the column at `position`, without the empty one."""
        return {cells[position] for _, cells in self.rows} - {""}


def heading_key(text: str) -> str:
    """Return a key for the heading `text` that ignores case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", text).casefold().replace("#", "no"))


def read_sheets(path: Path, rate: Rating) -> list[Sheet]:
    """Read every sheet of a CSV or xlsx file as text.

    Args:
        path: The file.
        rate: Rates a row as a header, with 0 for one that cannot be. The best of a sheet's top rows is its header.

    Raises:
        ChestlabError: If the file is too large, damaged, or in another format.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ChestlabError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise ChestlabError(f"{path} is in a format that chestlab does not read. Save it as .xlsx or .csv.")
    try:
        if is_zipfile(path):
            return [_sheet(path, sheet.rows, rate, sheet.name, sheet.hidden) for sheet in read_worksheets(path)]
        return [_sheet(path, _delimited(path, rate), rate)]
    except ChestlabError:
        raise
    except Exception as error:  # openpyxl raises all kinds on damaged files
        raise ChestlabError(f"{path} cannot be read as a CSV or xlsx table: {error}") from error


def read_columns(path: Path, columns: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
    """Read some columns from the first sheet that has them all.

    Args:
        path: A CSV or xlsx file.
        columns: For each key of the result, the headings that its column may have.

    Returns:
        A dict for each row.

    Raises:
        ChestlabError: If the file cannot be read, a column is missing, or a row has more cells than the header.
    """
    wanted = {key: [heading_key(name) for name in names] for key, names in columns.items()}
    sheets = read_sheets(path, lambda cells: all({*map(heading_key, cells)} & {*keys} for keys in wanted.values()))
    sheet = max(sheets, key=lambda sheet: (sheet.fit, not sheet.hidden))
    if not sheet.fit:
        expected = " and ".join(f"'{names[0]}'" for names in columns.values())
        raise ChestlabError(f"{path} needs the columns {expected}. Found: {some_of(sheet.header, 15) or 'nothing'}.")
    if sheet.overlong:
        raise ChestlabError(f"{path}, line {sheet.overlong[0][0]}: {OVERLONG}.")
    positions = {key: next(sheet.positions[k] for k in keys if k in sheet.positions) for key, keys in wanted.items()}
    return [{key: cells[position] for key, position in positions.items()} for _, cells in sheet.rows]


def clean(text: str) -> str:
    """Return a cell's `text` without invisible characters and surrounding spaces."""
    if not text.isascii():
        text = re.sub("[\u200b\ufeff]", "", text).replace("\xa0", " ")
    text = text.strip()
    # Spreadsheets write ="007" to keep leading zeros.
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text


def _sheet(path: Path, raw_rows: Iterator[Row], rate: Rating, name: str = "", hidden: bool = False) -> Sheet:
    rows = ((line, [clean(cell) for cell in cells]) for line, cells in raw_rows)
    top = list(islice(rows, _HEADER_SEARCH_ROWS))
    fits = [rate(cells) for _, cells in top]
    if not any(fits):
        return Sheet(name, max(([*filter(None, cells)] for _, cells in top), key=len, default=[]), [], 0, hidden)
    start = fits.index(max(fits))
    header = top[start][1]
    body, overlong = [], []
    for line, cells in chain(top[start + 1 :], rows):
        if not any(cells) or cells == header:
            continue
        if line > MAX_ROWS + _HEADER_SEARCH_ROWS:
            raise _too_long(path)
        # In a workbook, a cell beside the table is a remark; in text, it means that the row's cells have shifted.
        if not name and any(cells[len(header) :]):
            overlong.append((line, cells))
        else:
            body.append((line, cells[: len(header)] + [""] * (len(header) - len(cells))))
    return Sheet(name, header, body, max(fits), hidden, overlong)


def _delimited(path: Path, rate: Rating) -> Iterator[Row]:
    text = read_text(path)
    if text.count("\n") > MAX_ROWS + _HEADER_SEARCH_ROWS:
        raise _too_long(path)

    def best_header(delimiter: str) -> tuple[int, int]:
        top = islice(_csv_rows(text[:100_000], delimiter), _HEADER_SEARCH_ROWS)
        return max(((rate([*map(clean, cells)]), len(cells)) for _, cells in top), default=(0, 0))

    return _csv_rows(text, max(DELIMITERS, key=best_header))


def _csv_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader)


def _too_long(path: Path) -> ChestlabError:
    return ChestlabError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit.")
