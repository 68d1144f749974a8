"""Printing the result of `chestlab compare`."""

from rich.table import Table

from chestlab.experiments.commands.compare import Compared, Comparison, Paired
from chestlab.experiments.reporting.formatting import (
    INTERVAL_NOTE,
    REPEATS_NOTE,
    THESE_SITES_NOTE,
    WITHIN_SITES,
    format_difference,
    format_figure,
    format_interval,
    format_site_difference,
)
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.terminal import notify, say


def print_comparison(comparison: Comparison) -> None:
    """Print a table of the runs in `comparison`, and then each run's paired difference from the first."""
    first, *others = runs = comparison.runs
    table = Table("", *(str(one.path) for one in runs), box=None)
    table.add_row("Split", *(one.results.split_description for one in runs))
    table.add_row("Data", *("synthetic" if one.results.synthetic else "real" for one in runs))
    table.add_row("Test set", *map(_test_size, runs))
    presentation = PRESENTATIONS[first.results.kind]
    for heading in presentation.settings(first.results):
        table.add_row(heading, *(presentation.settings(one.results)[heading] for one in runs))
    for name in presentation.compared:
        cells = [f"{format_figure(name, getattr(one.test, name))} {format_interval(name, one.test)}" for one in runs]
        titles = [
            WITHIN_SITES if name == "auc" and one.leaves_sites_out else presentation.figures[name] for one in runs
        ]
        for title in dict.fromkeys(titles):
            table.add_row(title, *(cell if own == title else "" for cell, own in zip(cells, titles, strict=True)))
    say(table)
    for other, paired in zip(others, comparison.differences, strict=True):
        say(f"\n{other.path} minus {first.path}", "bold")
        _print_difference(first, other, paired)
    say(f"\n{REPEATS_NOTE if first.repeats > 1 or first.predictions['fold'].nunique() > 2 else INTERVAL_NOTE}", "dim")
    if any(one.leaves_sites_out for one in runs):
        say(f"{presentation.sites_note} {THESE_SITES_NOTE}".strip(), "dim")


def _test_size(one: Compared) -> str:
    pooled = f", over {one.repeats} runs" if one.repeats > 1 else ""
    return f"{one.predictions['id'].nunique()} images, {one.test.groups} groups{pooled}"


def _print_difference(first: Compared, other: Compared, paired: Paired) -> None:
    presentation = PRESENTATIONS[first.results.kind]
    before, after, shared = len(first.predictions), len(other.predictions), paired.shared
    if first.results.classes != other.results.classes:
        notify("The runs have different classes, so their test sets differ and there is no paired difference.")
    elif not shared == before == after:
        outcome = "The paired difference is on those alone." if shared else "There is no paired difference."
        notify(f"The test sets differ: of {before} and {after} images, {shared} are shared. {outcome}")
    for name, difference in paired.figures.items():
        if paired.sites:
            text = format_site_difference(name, difference, paired.sites.together[name])
        else:
            text = format_difference(name, difference)
        say(f"  {presentation.figures[name]:<15}{text}")
    if not paired.sites:
        return
    for site, figures in paired.sites.by_site.items():
        say(f"  Within {site}", "bold")
        for name in presentation.in_subgroups:
            if figures.get(name):
                say(f"    {presentation.figures[name]:<15}{format_difference(name, figures[name])}")
