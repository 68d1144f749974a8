"""metrics.json as labelled rows, for the terminal and the report alike."""

from typing import Any, NamedTuple

from rich.table import Table

from chestlab.experiments.evaluation.metrics import METRICS
from chestlab.terminal import say

HEADINGS = dict(zip(METRICS, ["Accuracy", "Balanced", "Precision", "Recall", "Specificity", "F1", "AUC"], strict=True))
INTERVAL_NOTE = "The 95% intervals resample whole groups. They leave out the variance of training."
REPEATS_NOTE = "The 95% intervals resample whole groups. Those of differences also cover the variance of training."

_SHORTCUTS = {
    "thumbnail_lookup": "Nearest 32x32 thumbnail",
    "border": "Image border alone",
    "file_properties": "File size and format alone",
}


class ResultRow(NamedTuple):
    title: str
    block: dict[str, Any]


def headline(metrics: dict[str, Any]) -> dict[str, Any]:
    return metrics["test"] | {"groups": metrics["groups"], "intervals": metrics["intervals"]}


def result_rows(metrics: dict[str, Any]) -> list[ResultRow]:
    positive = metrics["positive"]
    rows = [ResultRow("Network + head" if "network" in metrics else "Model", headline(metrics))]
    titles = {
        "network": "Network alone",
        "positive_vs_rest": f"{positive} against the rest",
        "per_patient": "Per patient",
        "operating_point": f"{positive} at p ≥ {metrics['operating_point']['threshold']:.3g}",
    }
    rows += [ResultRow(title, metrics[key]) for key, title in titles.items() if key in metrics]
    return rows + [
        ResultRow(f"Node {name}: {' or '.join(block['classes'])}", block)
        for name, block in metrics.get("nodes", {}).items()
    ]


def shortcut_rows(metrics: dict[str, Any]) -> list[ResultRow]:
    return [ResultRow(_SHORTCUTS[key], block) for key, block in metrics.get("shortcuts", {}).items()]


def format_figure(name: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.3f}" if name in ("auc", "ece", "brier") else f"{100 * value:.1f}%"


def format_interval(name: str, block: dict[str, Any]) -> str:
    interval = block["intervals"][name]
    return "\u2013".join(format_figure(name, end).rstrip("%") for end in interval) if interval else ""


def format_difference(name: str, difference: tuple[float, float, float] | None) -> str:
    if difference is None:
        return "undefined"
    value, low, high = (f"{x:+z.3f}" if name == "auc" else f"{100 * x:+z.1f}" for x in difference)
    verdict = "higher" if difference[1] > 0 else "lower" if difference[2] < 0 else "cannot tell"
    return f"{value} ({low} to {high}), {verdict}"


def averaging_note(metrics: dict[str, Any]) -> str:
    if len(metrics["classes"]) == 2:
        return f"Precision, recall, specificity and F1 are for {metrics['positive']}."
    return "With more than two classes, figures are means over the classes."


def print_results(metrics: dict[str, Any]) -> None:
    shown = [name for name in METRICS if name != "balanced_accuracy"]
    table = Table("", *(HEADINGS[name] for name in shown), padding=(0, 1, 0, 0), box=None)
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right", True
    for number, row in enumerate(result_rows(metrics)):
        table.add_row(
            row.title, *(format_figure(name, row.block[name]) for name in shown), style="" if number else "bold"
        )
        if number == 0:
            table.add_row("  95% interval", *(format_interval(name, row.block) for name in shown), style="dim")
    for row in shortcut_rows(metrics):
        table.add_row(row.title, format_figure("accuracy", row.block["accuracy"]), style="dim")
    synthetic = "SYNTHETIC DATA. " * metrics["synthetic"]
    size = f"{metrics['test']['n']} images in {metrics['groups']} groups"
    say(f"\n{synthetic}Test set: {size}; {metrics['split_description']}", "bold")
    say(table)
    say(f"{averaging_note(metrics)} {INTERVAL_NOTE}", "dim")
