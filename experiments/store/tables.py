"""Reading and writing CSV files so that a spreadsheet never runs the user's text as a formula."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from chestlab.errors import ChestlabError
from chestlab.storage import write_file

_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?$)'*\s*[=+\-@]")


def to_csv(table: pd.DataFrame, header: bool = True) -> str:
    """Return `table` as CSV text, with a `header` line unless that is false.

    Text that looks like a formula gets a leading apostrophe. In a `path` column it gets `./`, so that it stays a valid
    path.
    """
    safe = table.copy()
    for column in table.columns:
        if pd.api.types.is_bool_dtype(table[column]):
            safe[column] = table[column].map({True: "true", False: "false"})
        elif str(column).startswith("p_") and table[column].dtype == "float64":
            safe[column] = table[column].map(_probability, na_action="ignore")
        elif not pd.api.types.is_numeric_dtype(table[column]):
            guard = "./" if column == "path" else "'"
            safe[column] = [guard + cell if _is_formula(cell) else cell for cell in table[column]]
    safe.columns = ["'" + name if _is_formula(name) else name for name in table.columns]
    text = safe.to_csv(index=False, header=header, lineterminator="\n", float_format="%.9g")
    return text.encode(errors="backslashreplace").decode()  # a file's name need not be valid Unicode


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to `path` atomically, as `to_csv` formats it."""
    write_file(path, to_csv(table))


def read_csv(path: Path, needed: Sequence[str] = ()) -> pd.DataFrame:
    """Read a file that `write_csv` wrote to `path`. The `p_<class>` columns are numbers, and all others are text.

    Raises:
        ChestlabError: If the file is damaged, or one of the `needed` columns is missing.
    """
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        table = table.astype({column: float for column in table if column.startswith("p_")})
    except ValueError as error:
        raise ChestlabError(f"{path} is damaged: {error}") from error
    if missing := [column for column in needed if column not in table]:
        raise ChestlabError(f"{path} is damaged: it has no column {missing[0]}.")
    return table.map(lambda cell: cell[1:] if _is_formula(cell) and cell[0] == "'" else cell)


def _probability(value: float) -> str:
    """Format a probability. Those near 1 keep every digit, because rounding would cause ties and change the AUC."""
    return repr(value) if 0.999 < value < 1 else f"{value:.9g}"


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and _FORMULA.match(cell) is not None
