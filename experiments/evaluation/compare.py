"""Finished runs side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from rich.table import Table

from chestlab.experiments.evaluation.intervals import summarise
from chestlab.experiments.evaluation.metrics import METRICS, Predictions
from chestlab.experiments.evaluation.pooling import count_shared, pool_predictions, shared_difference
from chestlab.experiments.reporting.summary import (
    HEADINGS,
    INTERVAL_NOTE,
    REPEATS_NOTE,
    format_difference,
    format_figure,
    format_interval,
    headline,
)
from chestlab.experiments.run.folder import RunFolder
from chestlab.terminal import notify, say


class _Result(NamedTuple):
    """Of a run, or of a variant's repeats in a study."""

    metrics: dict[str, Any]  # the first repeat's
    repeats: int
    predictions: pd.DataFrame
    test: dict[str, Any]


def compare_runs(paths: Sequence[Path]) -> None:
    results = [_read(path) for path in paths]
    table = Table("", *map(str, paths), box=None)
    table.add_row("Split", *(one.metrics["split_description"] for one in results))
    table.add_row("Data", *("synthetic" if one.metrics["synthetic"] else "real" for one in results))
    table.add_row("Test set", *map(_test_size, results))
    table.add_row("Positive", *(one.metrics["positive"] for one in results))
    for name in METRICS:
        cells = (f"{format_figure(name, one.test[name])} {format_interval(name, one.test)}" for one in results)
        table.add_row(HEADINGS[name], *cells)
    say(table)
    for path, result in zip(paths[1:], results[1:], strict=True):
        say(f"\n{path} minus {paths[0]}", "bold")
        _print_difference(results[0].predictions, result.predictions, results[0].metrics["positive"])
    say(f"\n{REPEATS_NOTE if results[0].repeats > 1 else INTERVAL_NOTE}", "dim")


def _read(path: Path) -> _Result:
    repeats = [RunFolder(record.parent) for record in sorted(path.glob("seed-*/run.json"))] or [RunFolder(path)]
    metrics, *others = (folder.metrics() for folder in repeats)
    predictions = pool_predictions(repeats)
    test = summarise(Predictions.from_table(predictions, metrics["positive"])) if others else headline(metrics)
    return _Result(metrics, len(repeats), predictions, test)


def _test_size(result: _Result) -> str:
    pooled = f", over {result.repeats} runs" * (result.repeats > 1)
    return f"{result.predictions['id'].nunique()} images, {result.test['groups']} groups{pooled}"


def _print_difference(before: pd.DataFrame, after: pd.DataFrame, positive: str) -> None:
    if list(before.columns) != list(after.columns):
        notify("The runs have different classes, so their test sets differ and there is no paired difference.")
        return
    shared = count_shared(before, after)
    if not shared == len(before) == len(after):
        outcome = "The paired difference is on those alone." if shared else "There is no paired difference."
        notify(f"The test sets differ: of {len(before)} and {len(after)} images, {shared} are shared. {outcome}")
    if shared:
        for name, difference in shared_difference(before, after, positive).items():
            say(f"  {HEADINGS[name]:<12}{format_difference(name, difference)}")
