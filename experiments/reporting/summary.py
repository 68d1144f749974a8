"""Printing results in the terminal."""

import pandas as pd
from rich.table import Table

from chestlab.datamodules.label_kinds import LabelKind
from chestlab.datamodules.site_classes import classes_by_site, site_gives_away, sites_of
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.metrics.segmentation import Overlap, SegmenterResults
from chestlab.experiments.reporting.formatting import INTERVAL_NOTE, format_figure, format_interval
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.terminal import notify, say

_MOST_SITES_SHOWN, _MOST_COLUMNS = 20, 6
_MOST_LISTED = 20  # classes or sites


def member_rows(results: AnyResults) -> list[list[str]]:
    """Return a table of the images, groups, patients, classes and sites in each split of `results`, headings first."""
    parts = results.members or {}
    rows = [
        [name.replace("image", results.level).capitalize(), *(getattr(one, name) for one in parts.values())]
        for name in ("images", "groups", "patients")
    ]
    for title, field in [(PRESENTATIONS[results.kind].counted_as, "by_class"), ("Site", "by_site")]:
        names = sorted({name for one in parts.values() for name in getattr(one, field)})[:_MOST_LISTED]
        rows += [[f"{title} {name}", *(getattr(one, field).get(name, 0) for one in parts.values())] for name in names]
    titles = [name.replace("_", " ") for name in parts]
    return [["", *titles], *(list(map(str, row)) for row in rows if any(row[1:]))] if parts else []


def segmenter_lines(results: SegmenterResults) -> list[str]:
    """Return a few sentences that sum up the `results` of a segmenter. The first is the headline."""

    def overlap(block: Overlap) -> str:
        return f"{block.dice:.3f} ({format_interval('dice', block)}) on {block.n} images in {block.groups} groups"

    pooled = f"{results.test.dice_by_group:.3f} ({format_interval('dice_by_group', results.test)})"
    synthetic = "SYNTHETIC DATA. " if results.synthetic else ""
    lines = [f"{synthetic}The mean Dice is {overlap(results.test)}."]
    if results.test.groups < results.test.n:
        lines.append(f"Over all pixels of each scan or patient it is {pooled}.")
    lines.append(f"Test set: {results.split_description}.")
    if results.masks == "rule":
        lines.append("They have no masks of their own, so this is agreement with the threshold rule.")
    lines.append(f"{results.unfamiliar:.1%} of the segmenter's masks are implausible.")
    for column, each in results.by.items():
        lines += [f"By {column}, {name}: {overlap(one)}." for name, one in each.items()]
    return lines


def print_classes_by_site(rows: pd.DataFrame, labels: LabelKind) -> None:
    """Print how many of `rows` each site has of each class or finding in `labels`, if there are several sites."""
    counts, sizes = classes_by_site(rows, labels), sites_of(rows).value_counts()
    if len(counts) < 2:
        return
    cells = counts.astype("string").fillna("unknown").assign(**{"all images": sizes.astype(str)})
    cells = cells.loc[counts.index.isin(sizes.index[:_MOST_SITES_SHOWN])].rename(index={"": "no site"})
    if len(cells.columns) > max(len(cells), _MOST_COLUMNS):  # many findings do not fit side by side
        cells = cells.T
    table = _table(["", *cells.columns])
    for name, row in cells.iterrows():
        table.add_row(str(name), *row)
    say(table)
    if len(counts) > _MOST_SITES_SHOWN:
        say(f"These are the largest of {len(counts)} sites. `chestlab audit` lists them all.")
    for sentence in site_gives_away(rows[rows["split"] != "unused"], labels):
        notify(sentence)


def print_results(results: AnyResults | SegmenterResults) -> None:
    """Print the verdict and the tables of `results`."""
    say("")
    if isinstance(results, SegmenterResults):
        say("\n".join(segmenter_lines(results)))
        return
    for number, sentence in enumerate(results.verdict):
        say(sentence, "" if number else "bold")
    synthetic = "SYNTHETIC DATA. " if results.synthetic else ""
    size = f"{results.test.n} {results.level}s in {results.test.groups} groups"
    say(f"\n{synthetic}Test set: {size}; {results.split_description}", "bold")
    presentation = PRESENTATIONS[results.kind]
    titles = presentation.headings(results)
    for place, shown in enumerate(presentation.side_by_side):
        table = _table(["", *(titles[name] for name in shown)])
        for number, (title, block) in enumerate(presentation.rows(results)):
            table.add_row(
                title, *(format_figure(name, getattr(block, name)) for name in shown), style="" if number else "bold"
            )
            if number == 0:
                table.add_row("  95% interval", *(format_interval(name, block) for name in shown), style="dim")
        if place == 0:
            for title, block in presentation.baseline_rows(results):
                table.add_row(title, *(format_figure(name, getattr(block, name)) for name in shown[:2]), style="dim")
        say(table)
    first, *others = presentation.in_subgroups
    for heading, rows in presentation.subgroups(results).items():
        headings = [presentation.figures[first], "95% interval", *(presentation.figures[name] for name in others)]
        table = _table([heading, f"{results.level.capitalize()}s", *headings])
        for title, block in rows[:_MOST_LISTED]:
            figure, *figures = (format_figure(name, getattr(block, name)) for name in (first, *others))
            table.add_row(title, str(getattr(block, "n", "")), figure, format_interval(first, block), *figures)
        say(table)
    if members := member_rows(results):
        table = _table(members[0])
        for row in members[1:]:
            table.add_row(*row)
        say(table)
    say(f"{presentation.note(results)} {INTERVAL_NOTE}", "dim")


def _table(headings: list[str]) -> Table:
    table = Table(*headings, padding=(0, 1, 0, 0), box=None)
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right", True
    return table
