"""CSV files in which users' text stays text when a spreadsheet opens them."""

import re
from pathlib import Path

import pandas as pd

from chestlab.storage import write_file

_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)'*\s*[=+\-@]")


def to_csv(table: pd.DataFrame, header: bool = True) -> str:
    """A would-be formula gets a leading apostrophe, or in a `path` column a leading `./`, which keeps it a path."""
    safe = table.copy()
    for column in table.columns:
        if not pd.api.types.is_numeric_dtype(table[column]):
            guard = "./" if column == "path" else "'"
            safe[column] = [guard + cell if _is_formula(cell) else cell for cell in table[column]]
    text = safe.to_csv(index=False, header=header, lineterminator="\n", float_format="%.9g")
    return text.encode(errors="backslashreplace").decode()  # a file's name need not be valid Unicode


def write_csv(path: Path, table: pd.DataFrame) -> None:
    write_file(path, to_csv(table))


def read_csv(path: Path) -> pd.DataFrame:
    """Read what `write_csv` wrote. Only the `p_<class>` columns are numbers."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    for column in table.columns:
        if column.startswith("p_"):
            table[column] = table[column].astype(float)
        else:
            table[column] = [cell[1:] if cell[:1] == "'" and _is_formula(cell) else cell for cell in table[column]]
    return table


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and _FORMULA.match(cell) is not None
