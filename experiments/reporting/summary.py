"""Results as labelled rows, for the terminal and the report alike."""

from typing import NamedTuple

from rich.table import Table

from chestlab.experiments.evaluation.metrics import METRICS
from chestlab.experiments.evaluation.results import Accuracy, Figures, Results
from chestlab.terminal import say

HEADINGS = dict(
    zip(METRICS, ["Accuracy", "Balanced", "Precision", "Sensitivity", "Specificity", "F1", "AUC", "NPV"], strict=True)
)
INTERVAL_NOTE = "The 95% intervals resample whole groups. They leave out the variance of training."
REPEATS_NOTE = "The 95% intervals resample whole groups. Those of differences also cover the variance of training."

_SHORTCUTS = {
    "thumbnail_lookup": "Nearest 32x32 thumbnail",
    "border": "Image border alone",
    "file_properties": "File size and format alone",
}


class ResultRow(NamedTuple):
    title: str
    block: Accuracy


def result_rows(results: Results) -> list[ResultRow]:
    positive = results.positive
    blocks = [
        ("Network + head" if results.network else "Model", results.test),
        ("Network alone", results.network),
        (f"{positive} against the rest", results.positive_vs_rest),
        ("Per patient", results.per_patient),
        (f"{positive} at p ≥ {results.operating_point.threshold:.3g}", results.operating_point),
        *((f"Node {name}: {' or '.join(block.classes)}", block) for name, block in (results.nodes or {}).items()),
    ]
    return [ResultRow(title, block) for title, block in blocks if block]


def shortcut_rows(results: Results) -> list[ResultRow]:
    return [ResultRow(_SHORTCUTS[key], block) for key, block in (results.shortcuts or {}).items()]


def format_figure(name: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.3f}" if name in ("auc", "ece", "brier") else f"{100 * value:.1f}%"


def format_interval(name: str, block: Figures) -> str:
    interval = block.intervals.get(name)
    return "\u2013".join(format_figure(name, end).rstrip("%") for end in interval) if interval else ""


def format_difference(name: str, difference: tuple[float, float, float] | None) -> str:
    if difference is None:
        return "undefined"
    value, low, high = (f"{x:+z.3f}" if name == "auc" else f"{100 * x:+z.1f}" for x in difference)
    verdict = "higher" if difference[1] > 0 else "lower" if difference[2] < 0 else "cannot tell"
    return f"{value} ({low} to {high}), {verdict}"


def averaging_note(results: Results) -> str:
    if len(results.classes) == 2:
        return f"Precision, recall, specificity and F1 are for {results.positive}."
    return "With more than two classes, figures are means over the classes."


def print_results(results: Results) -> None:
    shown = [name for name in METRICS if name != "balanced_accuracy"]
    table = Table("", *(HEADINGS[name] for name in shown), padding=(0, 1, 0, 0), box=None)
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right", True
    for number, row in enumerate(result_rows(results)):
        table.add_row(
            row.title,
            *(format_figure(name, getattr(row.block, name)) for name in shown),
            style="" if number else "bold",
        )
        if number == 0:
            table.add_row("  95% interval", *(format_interval(name, row.block) for name in shown), style="dim")
    for row in shortcut_rows(results):
        table.add_row(row.title, format_figure("accuracy", row.block.accuracy), style="dim")
    synthetic = "SYNTHETIC DATA. " * results.synthetic
    size = f"{results.test.n} images in {results.test.groups} groups"
    say(f"\n{synthetic}Test set: {size}; {results.split_description}", "bold")
    say(table)
    say(f"{averaging_note(results)} {INTERVAL_NOTE}", "dim")
