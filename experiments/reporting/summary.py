"""Results as labelled rows, for the terminal and the report alike."""

from itertools import starmap
from typing import NamedTuple

import pandas as pd
from rich.table import Table

from chestlab.datamodules.site_classes import classes_by_site, site_gives_away, sites_of
from chestlab.experiments.metrics.classification import METRICS
from chestlab.experiments.metrics.intervals import Difference
from chestlab.experiments.metrics.results import Accuracy, Figures, Results
from chestlab.experiments.metrics.segmentation import Overlap, SegmenterResults
from chestlab.experiments.metrics.site_differences import has_too_few_sites
from chestlab.terminal import notify, say

_MOST_SITES_SHOWN, _MOST_COLUMNS = 20, 6
HEADINGS = dict(
    zip(METRICS, ["Accuracy", "Balanced", "Precision", "Sensitivity", "Specificity", "F1", "AUC", "NPV"], strict=True)
)
INTERVAL_NOTE = "The 95% intervals resample whole groups. They leave out the variance of training."
REPEATS_NOTE = "The 95% intervals resample whole groups. Those of differences also cover the variance of training."
WITHIN_SITES = "AUC within sites"
WITHIN_SITES_NOTE = (
    "Each site was scored by a model of its own, so the AUC is the mean over the sites that have more than one class."
)
THESE_SITES_NOTE = "An interval 'at these sites' covers the choice of patients there, and says nothing of a new site."

_SIDE_BY_SIDE = [("accuracy", "balanced_accuracy", "auc", "f1"), ("recall", "specificity", "precision", "npv")]
_IN_SUBGROUPS = ("balanced_accuracy", "auc", "recall", "specificity")
_MOST_LISTED = 20  # classes or sites
_SHORTCUTS = {
    "thumbnail_lookup": "Nearest 32x32 thumbnail",
    "border": "Image border alone",
    "file_properties": "File size and format alone",
    "site": "Site alone",
    "outside_lungs": "Outside the lungs alone",
    "lung_shape": "Shape of the lungs alone",
}


class ResultRow(NamedTuple):
    title: str
    block: Accuracy


def result_rows(results: Results) -> list[ResultRow]:
    positive, point = results.positive, results.operating_point
    blocks = [
        ("Network + head" if results.network else "Model", results.test),
        ("Before adapting", results.before),
        ("Network alone", results.network),
        (f"{positive} against the rest", results.positive_vs_rest),
        *((f"{name} against the rest", block) for name, block in (results.by_class or {}).items()),
        ("Per patient", results.per_patient),
        (_at_threshold(results) if point else "", point),
        *((f"Node {name}: {' or '.join(block.classes)}", block) for name, block in (results.nodes or {}).items()),
    ]
    return [ResultRow(title, block) for title, block in blocks if block]


def subgroups(results: Results) -> dict[str, list[ResultRow]]:
    """By title. Folds that are sites are listed once."""
    tables = {f"By {column}": list(starmap(ResultRow, values.items())) for column, values in (results.by or {}).items()}
    folds = [ResultRow(one.name, one) for one in results.folds or [] if not one.name.endswith("left out")]
    findings = {"By finding": list(starmap(ResultRow, results.findings.items()))} if results.findings else {}
    return findings | tables | ({"By fold": folds} if folds else {})


def shortcut_rows(results: Results) -> list[ResultRow]:
    return [ResultRow(_SHORTCUTS[key], block) for key, block in (results.shortcuts or {}).items()]


def format_figure(name: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    return (
        f"{value:.3f}"
        if name in ("auc", "average_precision", "ece", "brier", "dice", "dice_by_group")
        else f"{100 * value:.1f}%"
    )


def format_interval(name: str, block: Figures) -> str:
    interval = block.intervals.get(name)
    return "\u2013".join(format_figure(name, end).rstrip("%") for end in interval) if interval else ""


def format_difference(name: str, difference: tuple[float, float, float] | None) -> str:
    if difference is None:
        return "undefined"
    value, low, high = (
        f"{x:+z.3f}" if name in ("auc", "average_precision") else f"{100 * x:+z.1f}" for x in difference
    )
    verdict = "higher" if difference[1] > 0 else "lower" if difference[2] < 0 else "cannot tell"
    return f"{value} ({low} to {high}), {verdict}"


def format_site_difference(name: str, for_new_site: Difference | None, at_these_sites: Difference | None) -> str:
    """The difference for a new site where that is clear, and otherwise what is known of the tested sites."""
    if for_new_site is None or for_new_site.is_clear:
        return format_difference(name, for_new_site)
    text = f"{format_difference(name, at_these_sites)} at these sites"
    if has_too_few_sites(for_new_site, at_these_sites):
        return f"{text}; too few sites to tell for a new one"
    return text


def headings(results: Results) -> dict[str, str]:
    """In the order to show them in."""
    titles = HEADINGS if results.findings is None else {"auc": "AUC", "average_precision": "Avg. precision"} | HEADINGS
    return titles | {"auc": WITHIN_SITES} if results.left_out else titles


def averaging_note(results: Results) -> str:
    if results.pooled is None:
        return _classes_note(results)
    return (
        f"{_classes_note(results)} {WITHIN_SITES_NOTE} Pooled over the sites, which ranks one model's probabilities "
        f"against another's, it is {format_figure('auc', results.pooled.auc)}."
    )


def _classes_note(results: Results) -> str:
    if results.findings is not None:
        return "Figures are means over the scored findings. NPV is the negative predictive value."
    if len(results.classes) == 2 and results.positive:
        return (
            f"Precision, sensitivity, specificity, F1 and negative predictive value (NPV) are for {results.positive}."
        )
    return "Figures are means over the classes. NPV is the negative predictive value."


def rule_note(results: Results) -> str:
    if results.operating_point is None:
        return "Every figure is for the most probable class."
    at_threshold = _at_threshold(results)
    if results.rule == "threshold":
        return (
            f"The model calls {at_threshold}, and `predicted` follows that rule. Only the network alone and the "
            "nodes take the most probable class."
        )
    return (
        f"The model takes the most probable class, and `predicted` follows that rule. Only the row '{at_threshold}' "
        "uses the threshold, as the column `above_threshold` does."
    )


def member_rows(results: Results) -> list[list[str]]:
    """Who is in each part of the split. The first row has the headings."""
    parts = results.members or {}
    rows = [
        [name.replace("image", results.level).capitalize(), *(getattr(one, name) for one in parts.values())]
        for name in ("images", "groups", "patients")
    ]
    for title, field in [("Class", "by_class"), ("Site", "by_site")]:
        names = sorted({name for one in parts.values() for name in getattr(one, field)})[:_MOST_LISTED]
        rows += [[f"{title} {name}", *(getattr(one, field).get(name, 0) for one in parts.values())] for name in names]
    titles = [name.replace("_", " ") for name in parts]
    return [["", *titles], *(list(map(str, row)) for row in rows if any(row[1:]))] if parts else []


def segmenter_lines(results: SegmenterResults) -> list[str]:
    def overlap(block: Overlap) -> str:
        return f"{block.dice:.3f} ({format_interval('dice', block)}) on {block.n} images in {block.groups} groups"

    pooled = f"{results.test.dice_by_group:.3f} ({format_interval('dice_by_group', results.test)})"
    return [
        f"{'SYNTHETIC DATA. ' * results.synthetic}The mean Dice is {overlap(results.test)}.",
        *[f"Over all pixels of each scan or patient it is {pooled}."] * (results.test.groups < results.test.n),
        f"Test set: {results.split_description}.",
        *["They have no masks of their own, so this is agreement with the threshold rule."] * (results.masks == "rule"),
        f"{results.unfamiliar:.1%} of the segmenter's masks are implausible.",
        *(f"By {column}, {name}: {overlap(one)}." for column, each in results.by.items() for name, one in each.items()),
    ]


def print_classes_by_site(rows: pd.DataFrame, findings: list[str]) -> None:
    """Show how many images of each class or finding each site has, if there are several sites."""
    counts, sizes = classes_by_site(rows, findings), sites_of(rows).value_counts()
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
    for sentence in site_gives_away(rows[rows["split"] != "unused"], findings):
        notify(sentence)


def print_results(results: Results | SegmenterResults) -> None:
    say("")
    if isinstance(results, SegmenterResults):
        say("\n".join(segmenter_lines(results)))
        return
    for number, sentence in enumerate(results.verdict):
        say(sentence, "" if number else "bold")
    synthetic = "SYNTHETIC DATA. " * results.synthetic
    size = f"{results.test.n} {results.level}s in {results.test.groups} groups"
    say(f"\n{synthetic}Test set: {size}; {results.split_description}", "bold")
    titles = headings(results)
    for shown in [(*_SIDE_BY_SIDE[0], *titles.keys() - HEADINGS.keys()), _SIDE_BY_SIDE[1]]:
        table = _table(["", *(titles[name] for name in shown)])
        for number, (title, block) in enumerate(result_rows(results)):
            table.add_row(
                title, *(format_figure(name, getattr(block, name)) for name in shown), style="" if number else "bold"
            )
            if number == 0:
                table.add_row("  95% interval", *(format_interval(name, block) for name in shown), style="dim")
        for title, block in shortcut_rows(results) if "accuracy" in shown else []:
            table.add_row(title, *(format_figure(name, getattr(block, name)) for name in shown[:2]), style="dim")
        say(table)
    titles = titles | {"auc": HEADINGS["auc"]}  # the longer heading does not fit these tables
    for heading, rows in subgroups(results).items():
        first, *others = _IN_SUBGROUPS if results.findings is None else ("auc", "average_precision", *_IN_SUBGROUPS[2:])
        table = _table(
            [heading, f"{results.level.capitalize()}s", titles[first], "95% interval", *map(titles.__getitem__, others)]
        )
        for title, block in rows[:_MOST_LISTED]:
            figure, *figures = (format_figure(name, getattr(block, name)) for name in (first, *others))
            table.add_row(title, str(getattr(block, "n", "")), figure, format_interval(first, block), *figures)
        say(table)
    if members := member_rows(results):
        table = _table(members[0])
        for row in members[1:]:
            table.add_row(*row)
        say(table)
    say(f"{rule_note(results)} {averaging_note(results)} {INTERVAL_NOTE}", "dim")


def _at_threshold(results: Results) -> str:
    point = results.operating_point
    if point and isinstance(point.threshold, list):
        return "Each finding at its threshold"
    is_pooled = results.before or (results.folds and not results.split_description.startswith("given"))
    return f"{results.positive} at " + (
        "each fold's threshold" if is_pooled or not point else f"p ≥ {point.threshold:.3g}"
    )


def _table(headings: list[str]) -> Table:
    table = Table(*headings, padding=(0, 1, 0, 0), box=None)
    for column in table.columns[1:]:
        column.justify, column.no_wrap = "right", True
    return table
