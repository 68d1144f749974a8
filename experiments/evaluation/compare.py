"""Finished runs side by side."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from rich.table import Table

from chestlab.experiments.evaluation.intervals import paired_difference
from chestlab.experiments.evaluation.metrics import METRICS, Predictions
from chestlab.experiments.evaluation.summary import HEADINGS, INTERVAL_NOTE, format_figure, format_interval, headline
from chestlab.experiments.run_folder import RunFolder
from chestlab.experiments.tables import read_csv
from chestlab.terminal import notify, say


def read_predictions(folder: RunFolder) -> pd.DataFrame:
    """predictions.csv, with each sample's group and path."""
    splits = read_csv(folder / "splits.csv")[["id", "group", "path"]]
    return read_csv(folder / "predictions.csv").merge(splits, on="id", how="left")


def compare_runs(paths: Sequence[Path]) -> None:
    folders = [RunFolder(path) for path in paths]
    results = [folder.metrics() for folder in folders]
    table = Table("", *map(str, paths), box=None)
    table.add_row("Split", *(one["split_description"] for one in results))
    table.add_row("Data", *("synthetic" if one["synthetic"] else "real" for one in results))
    table.add_row("Test set", *(f"{one['test']['n']} images, {one['groups']} groups" for one in results))
    table.add_row("Positive", *(one["positive"] for one in results))
    for name in METRICS:
        cells = (f"{format_figure(name, one['test'][name])} {format_interval(name, headline(one))}" for one in results)
        table.add_row(HEADINGS[name], *cells)
    say(table)
    for folder in folders[1:]:
        say(f"\n{folder.path} minus {folders[0].path}", "bold")
        _print_difference(folders[0], folder, results[0]["positive"])
    say(f"\n{INTERVAL_NOTE}", "dim")


def _print_difference(first: RunFolder, second: RunFolder, positive: str) -> None:
    before, after = read_predictions(first), read_predictions(second)
    shared = before[["id", "label", "group"]].merge(after[["id", "label"]], on=["id", "label"])
    if list(before.columns) != list(after.columns):
        notify("The runs have different classes, so their test sets differ and there is no paired difference.")
        return
    if len(shared) != len(before) or len(shared) != len(after):
        outcome = "The paired difference is on those alone." if len(shared) else "There is no paired difference."
        notify(f"The test sets differ: of {len(before)} and {len(after)} images, {len(shared)} are shared. {outcome}")
    if len(shared):
        pair = (shared.merge(one.drop(columns=["label", "group"]), on="id") for one in (before, after))
        for name, difference in paired_difference(*(Predictions.from_table(one, positive) for one in pair)).items():
            say(f"  {HEADINGS[name]:<12}{format_difference(name, difference)}")


def format_difference(name: str, difference: tuple[float, float, float] | None) -> str:
    if difference is None:
        return "undefined"
    value, low, high = (f"{x:+.3f}" if name == "auc" else f"{100 * x:+.1f}" for x in difference)
    verdict = "higher" if difference[1] > 0 else "lower" if difference[2] < 0 else "cannot tell"
    return f"{value} ({low} to {high}), {verdict}"
