"""A comparison in the terminal."""

from rich.table import Table

from chestlab.experiments.evaluation.compare import Compared, Comparison, Paired
from chestlab.experiments.evaluation.metrics import METRICS
from chestlab.experiments.reporting.summary import (
    HEADINGS,
    INTERVAL_NOTE,
    REPEATS_NOTE,
    format_difference,
    format_figure,
    format_interval,
)
from chestlab.terminal import notify, say


def print_comparison(comparison: Comparison) -> None:
    first, *others = runs = comparison.runs
    table = Table("", *(str(one.path) for one in runs), box=None)
    table.add_row("Split", *(one.results.split_description for one in runs))
    table.add_row("Data", *("synthetic" if one.results.synthetic else "real" for one in runs))
    table.add_row("Test set", *map(_test_size, runs))
    table.add_row("Positive", *(one.results.positive or "none" for one in runs))
    table.add_row("Rule", *(one.results.rule.replace("_", " ") for one in runs))
    for name in METRICS:
        cells = (f"{format_figure(name, getattr(one.test, name))} {format_interval(name, one.test)}" for one in runs)
        table.add_row(HEADINGS[name], *cells)
    say(table)
    for other, paired in zip(others, comparison.differences, strict=True):
        say(f"\n{other.path} minus {first.path}", "bold")
        _print_difference(first, other, paired)
    say(f"\n{REPEATS_NOTE if first.repeats > 1 or first.predictions['fold'].nunique() > 2 else INTERVAL_NOTE}", "dim")


def _test_size(one: Compared) -> str:
    pooled = f", over {one.repeats} runs" * (one.repeats > 1)
    return f"{one.predictions['id'].nunique()} images, {one.test.groups} groups{pooled}"


def _print_difference(first: Compared, other: Compared, paired: Paired) -> None:
    before, after, shared = len(first.predictions), len(other.predictions), paired.shared
    if first.results.classes != other.results.classes:
        notify("The runs have different classes, so their test sets differ and there is no paired difference.")
    elif not shared == before == after:
        outcome = "The paired difference is on those alone." if shared else "There is no paired difference."
        notify(f"The test sets differ: of {before} and {after} images, {shared} are shared. {outcome}")
    for name, difference in paired.figures.items():
        say(f"  {HEADINGS.get(name, 'Avg. prec.'):<12}{format_difference(name, difference)}")
