"""Printing results in the terminal."""

import pandas as pd
from rich.table import Table

from chestlab.datamodules.label_kinds import LabelKind
from chestlab.datamodules.site_classes import classes_by_site, site_gives_away, sites_of
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.metrics.segmentation import Overlap, SegmenterResults
from chestlab.experiments.reporting.brief import brief_of
from chestlab.experiments.reporting.formatting import format_interval
from chestlab.terminal import notify, say

_MOST_SITES_SHOWN, _MOST_COLUMNS = 20, 6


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
    """Print a few lines that sum up `results`. The report has the rest."""
    say("")
    if isinstance(results, SegmenterResults):
        say("\n".join(segmenter_lines(results)))
        return
    for heading, line in brief_of(results).items():
        say(f"{heading + ':':<11}{line}", "bold" if heading == "Result" else None)


def _table(headings: list[str]) -> Table:
    table = Table(*headings, padding=(0, 1, 0, 0), box=None)
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right", True
    return table
