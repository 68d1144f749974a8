"""An image's site and a manifest's other columns: finding a column by name, and sorting its values into subgroups."""

from itertools import pairwise

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.samples import class_key, natural_order
from chestlab.errors import ChestlabError, some_of

SITE = "site"
MAX_SUBGROUPS = 100
_UNKNOWN, _OTHERS = "unknown", "all others"
_MOST_CODES = 8  # a column with more different numbers is taken for a measurement


def attributes_of(images: ImageSet) -> pd.DataFrame:
    """Return a row for each of `images` with its site, if any is known, and the manifest's other columns.

    An unknown value is an empty string.
    """
    files = images.rows["file"]
    others = {name: files.map(cells).fillna("") for name, cells in images.table.attributes.items()}
    site = {SITE: _one_spelling(images.rows["source"])} if (images.rows["source"] != "").any() else {}
    return pd.DataFrame(site | {name: cells for name, cells in others.items() if name not in site}, files.index)


def column_of(images: ImageSet, name: str, option: str) -> pd.Series:
    """Return one attribute of each image, with one spelling for each value.

    Args:
        images: The set.
        name: The column's heading as the user typed it.
        option: The option that named it, for the message.

    Raises:
        ChestlabError: If the data has no such column.
    """
    table = attributes_of(images)
    known = {heading_key(heading): heading for heading in table}
    if SITE in table:
        known = dict.fromkeys(map(heading_key, ["source", *images.table.site_headings]), SITE) | known
    if heading_key(name) not in known:
        found = f"It has {some_of(table, 25)}." if len(table.columns) else "Such columns come from a manifest."
        raise ChestlabError(f"{option} names '{name}', but the data has no such column. {found}")
    return _one_spelling(table[known[heading_key(name)]])


def subgroups_of(images: ImageSet, names: list[str]) -> dict[str, pd.Categorical]:
    """Divide `images` into subgroups by each column in `names`, and by site if there are several sites.

    Returns:
        Each image's subgroup, by column. The categories are in the order in which to show them.

    Raises:
        ChestlabError: If the data has no column of one of the names.
    """
    columns = {name: column_of(images, name, "--evaluation.by") for name in names}
    sites = _one_spelling(images.rows["source"])
    if SITE not in map(heading_key, names) and sites.nunique() > 1:
        columns = {SITE: sites} | columns
    return {
        name: _named(cells) if cells.name in (SITE, "source") else subgroups(cells) for name, cells in columns.items()
    }


def subgroups(cells: pd.Series) -> pd.Categorical:
    """Return the subgroup of each of `cells`: a range with round edges for measurements, and otherwise the value."""
    numbers = cells.map({cell: _number(cell) for cell in cells.unique()}).astype(float)
    if numbers.nunique() <= _MOST_CODES or numbers.count() < 0.9 * (cells != "").sum():
        return _named(cells)
    low, high = numbers.quantile([0.05, 0.95])  # so that a typing error does not stretch the bands
    edges = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)
    edges = [edge for edge in edges if low < edge < high] or [numbers.median()]
    names = [f"{start:g} to under {end:g}" for start, end in pairwise(edges)]
    names = [f"under {edges[0]:g}", *names, f"{edges[-1]:g} or more"]
    bands = pd.cut(numbers.to_numpy(), [-np.inf, *edges, np.inf], right=False, labels=names)
    return bands.add_categories(_UNKNOWN).fillna(_UNKNOWN).remove_unused_categories()


def _number(cell: str) -> float:
    """DICOM writes an age as 058Y, or in months, weeks or days."""
    years = {"Y": 1, "M": 1 / 12, "W": 7 / 365, "D": 1 / 365}.get(cell[-1:].upper())
    number = pd.to_numeric((cell[:-1] if years else cell).replace(",", ".").rstrip("+ "), errors="coerce")
    return number * (years or 1) if np.isfinite(number) else np.nan


def _named(cells: pd.Series) -> pd.Categorical:
    cells = cells.mask(cells == "", _UNKNOWN)
    cells = cells.where(cells.isin(cells.value_counts().index[:MAX_SUBGROUPS]), _OTHERS)
    order = sorted(cells.unique(), key=lambda name: (name in (_OTHERS, _UNKNOWN), natural_order(name)))
    return pd.Categorical(cells, order)


def _one_spelling(cells: pd.Series) -> pd.Series:
    first: dict[str, str] = {}
    keys = {cell: class_key(cell) for cell in cells.value_counts().index}
    return cells.map({cell: first.setdefault(key, cell) for cell, key in keys.items()})
