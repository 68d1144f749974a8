"""figures/, which holds each chart of the report as an SVG file and each table as a CSV file, for a paper."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.reporting.population import Population
from chestlab.experiments.reporting.presentation import ResultRow
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.store.tables import to_csv

FIGURES = "figures"
_LONGEST_NAME = 60


def figure_files(
    results: AnyResults, charts: Mapping[str, bytes], population: Population, stages: pd.DataFrame
) -> dict[str, bytes]:
    """Return the content of each file in figures/, by its path from the run's folder.

    Args:
        results: The metrics.
        charts: The report's charts as SVG, by title.
        population: The counts of the data.
        stages: The report's table of training, which may be empty.
    """
    presentation = PRESENTATIONS[results.kind]
    scores = {"results": presentation.all_rows(results), "shortcuts": presentation.baseline_rows(results)}
    tables = {
        title: _scores(rows, presentation.figures) for title, rows in (scores | presentation.subgroups(results)).items()
    }
    tables |= presentation.counts(results) | {
        "flow": population.flow_table(),
        "splits": population.members.join(population.of_folds).fillna(0).astype(int).reset_index(names=""),
        "training": stages,
    }
    looks = {"attention": results.attention, "lesions": results.lesions}
    for title, block in looks.items():
        if block:
            tables[title] = _scores([ResultRow("Model", block)], block.intervals)
    files: dict[str, bytes] = {}
    for title, content in charts.items():
        files[_free_name(title, "svg", files)] = content
    for title, table in tables.items():
        if len(table):
            files[_free_name(title, "csv", files)] = to_csv(table).encode()
    return files


def _scores(rows: list[ResultRow], figures: Iterable[str]) -> pd.DataFrame:
    def cells(title: str, block: Any) -> dict[str, Any]:
        row = {"name": title} | {name: getattr(block, name) for name in ("n", "groups") if hasattr(block, name)}
        for name in figures:
            if hasattr(block, name):
                low, high = block.intervals.get(name) or (None, None)
                row |= {name: getattr(block, name), f"{name}_low": low, f"{name}_high": high}
        return row

    return pd.DataFrame(cells(*row) for row in rows)


def _free_name(title: str, suffix: str, taken: Mapping[str, bytes]) -> str:
    """A title holds the user's text, so only its letters and digits reach the name, and equal names are numbered."""
    stem = "-".join(re.findall(r"[^\W_]+", title.casefold()))[:_LONGEST_NAME]
    names = (f"{FIGURES}/{stem}{f'-{number}' if number > 1 else ''}.{suffix}" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)
