"""A study's results: in the terminal, as Markdown and CSV, and in W&B."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from rich.table import Table

from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.evaluation.pooling import headline_scores, sites_left_out
from chestlab.experiments.metrics.results import Difference
from chestlab.experiments.reporting.formatting import (
    INTERVAL_NOTE,
    REPEATS_NOTE,
    THESE_SITES_NOTE,
    format_difference,
    format_figure,
    format_site_difference,
)
from chestlab.experiments.reporting.presentation import Presentation
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.tracking import log_study_table
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.tables import write_csv
from chestlab.experiments.study.contrasts import ENDS, Contrasts, contrast_variants
from chestlab.experiments.study.convergence import CONVERGENCE, CONVERGENCE_NOTE
from chestlab.ownership import make_way, remember
from chestlab.storage import write_file
from chestlab.terminal import say

TABLES = ("results.md", "results.csv", "differences.csv")


class _Shown(NamedTuple):
    headings: list[str]
    cells: list[list[str]]
    caption: str


def report_study(
    name: str,
    config: RunConfig,
    stand_ins: Mapping[str, str],
    contrasts: Sequence[tuple[str, str]],
    runs: Sequence[tuple[str, RunFolder]],
    out: Path,
) -> None:
    """Write a study's tables, print them, and send the means to W&B.

    Args:
        name: The study's name.
        config: The settings of its first run, for the caption and for W&B.
        stand_ins: The cheaper network that was used for each architecture.
        contrasts: The (variant, reference) pairs to compare.
        runs: The name of the variant and the folder, for each finished repeat.
        out: The study's folder.
    """
    presentation = PRESENTATIONS[runs[0][1].results().kind]
    means, paired = _mean_table(runs, presentation), contrast_variants(runs, contrasts)
    synthetic = "SYNTHETIC DATA. " if runs[0][1].results().synthetic else ""
    caption = (
        synthetic
        + f"Mean ± standard deviation over the runs, {config.profile} profile, {config.data.image_size} pixels. "
        + _how_to_choose([folder for _, folder in runs])
        + "".join(f" {cheap} stands in for {real}." for real, cheap in stand_ins.items())
    )
    if any(sites_left_out(folder) for _, folder in runs):
        caption += f" {presentation.sites_note}".rstrip()
    tables = [_show_means(means, caption, _headings(presentation))]
    if contrasts:
        tables.append(_show_differences(paired, means["runs"].max() > 1, presentation))
    if paired.sites:
        tables.append(_show_sites(paired, presentation))
    files = [out / name for name in TABLES]
    make_way(files)
    write_file(out / "results.md", "\n".join([f"# {_as_text(name)}\n", *map(_as_markdown, tables)]))
    write_csv(out / "results.csv", means)
    write_csv(out / "differences.csv", paired.table)
    remember(*files)
    log_study_table(config.wandb, name, means, out)

    say(f"\n{name}", "bold")
    for table in tables:
        drawn = Table(*table.headings, box=None)
        for line in table.cells:
            drawn.add_row(*line)
        say(drawn)
        say(f"{table.caption}\n")
    say(f"Table: {out / 'results.md'}")


def _how_to_choose(runs: Sequence[RunFolder]) -> str:
    """Say which columns may be used to choose a variant, by the split settings that the runs recorded."""
    each = [folder.record()["identity"]["settings"] for folder in runs]
    if not all(settings["split.nested"] for settings in each):
        return "Choose by the validation column; the others are on the test sets."
    keys = ("split.test_seed", "split.seed", "seed")
    seeds = {next(settings[key] for key in keys if settings.get(key) is not None) for settings in each}
    if len(seeds) > 1:
        return (
            "The splits are nested, but the runs leave out different test sets, so choosing by any column touches "
            "them. A study in a new folder, with one split.test_seed, leaves out one."
        )
    return (
        f"The splits are nested and leave out the real test set of seed {seeds.pop()}, so any column may choose. "
        "Give the final run that seed, as --seed or --split.seed."
    )


def _headings(presentation: Presentation) -> dict[str, str]:
    figure, heading = presentation.choose_by
    return {f"val_{figure}": heading} | {name: presentation.figures[name] for name in presentation.compared}


def _mean_table(runs: Sequence[tuple[str, RunFolder]], presentation: Presentation) -> pd.DataFrame:
    shown, (chosen_by, _) = _headings(presentation), presentation.choose_by
    results = [(variant, folder.results(), headline_scores(folder)) for variant, folder in runs]
    rows = pd.DataFrame(
        {"variant": variant, "split": one.split, f"val_{chosen_by}": getattr(one.val, chosen_by, None)}
        | test.model_dump(include=set(presentation.compared))
        for variant, one, test in results
    ).astype(dict.fromkeys(shown, float))
    return pd.DataFrame(
        {"variant": variant, "split": repeats["split"].iloc[0], "runs": len(repeats)}
        | {
            f"{figure}_{statistic}": value
            for figure in shown
            for statistic, value in [
                ("mean", repeats[figure].mean(skipna=False)),
                ("sd", repeats[figure].std(skipna=False)),
            ]
        }
        for variant, repeats in rows.groupby("variant", sort=False)
    )


def _show_means(means: pd.DataFrame, caption: str, shown: dict[str, str]) -> _Shown:
    cells = [
        [row["variant"], row["split"], str(row["runs"]), *(_cell(f, row[f"{f}_mean"], row[f"{f}_sd"]) for f in shown)]
        for row in means.to_dict("records")
    ]
    return _Shown(["Variant", "Split", "Runs", *shown.values()], cells, caption)


def _show_differences(paired: Contrasts, is_repeated: bool, presentation: Presentation) -> _Shown:
    def cell(row: pd.Series, figure: str) -> str:
        difference = Difference(*(row[f"{figure}_{end}"] for end in ENDS))
        if sites := paired.sites.get((row["variant"], row["reference"])):
            defined = None if pd.isna(difference.value) else difference
            return format_site_difference(figure, defined, sites.together[figure])
        return "not paired" if pd.isna(difference.value) else format_difference(figure, difference)

    differences = paired.table
    rows = [row for _, row in differences.iterrows()]
    headings = ["Variant", "Minus", *(presentation.figures[figure] for figure in presentation.contrasted)]
    cells = [
        [row["variant"], row["reference"], *(cell(row, figure) for figure in presentation.contrasted)] for row in rows
    ]
    caption = f"Paired differences on the runs' test images. {REPEATS_NOTE if is_repeated else INTERVAL_NOTE}"
    if differences["epochs"].isna().all():
        return _Shown(headings, cells, caption)
    cells = [[*line, _epochs_cell(row)] for line, row in zip(cells, rows, strict=True)]
    return _Shown([*headings, "Epochs"], cells, f"{caption} {CONVERGENCE_NOTE}")


def _show_sites(paired: Contrasts, presentation: Presentation) -> _Shown:
    cells = [
        [*pair, site, *(format_difference(figure, figures[figure]) for figure in presentation.contrasted)]
        for pair, sites in paired.sites.items()
        for site, figures in sites.by_site.items()
    ]
    headings = ["Variant", "Minus", "Site", *(presentation.figures[figure] for figure in presentation.contrasted)]
    return _Shown(headings, cells, f"The same differences within each site that was left out. {THESE_SITES_NOTE}")


def _epochs_cell(row: pd.Series) -> str:
    ours, theirs, low, high = row[list(CONVERGENCE)]
    if pd.isna(ours):
        return ""
    interval = f" ({low:+z.1f} to {high:+z.1f})" if pd.notna(low) else ""
    return f"{ours:.1f} and {theirs:.1f}{interval}"


def _cell(figure: str, mean: float, deviation: float) -> str:
    figure = figure.removeprefix("val_")
    if pd.isna(mean):
        return format_figure(figure, None)
    return format_figure(figure, mean) + (
        "" if pd.isna(deviation) else f" ± {format_figure(figure, deviation).rstrip('%')}"
    )


def _as_markdown(table: _Shown) -> str:
    lines = ["| " + " | ".join(map(_as_text, line)) + " |" for line in [table.headings, *table.cells]]
    lines.insert(1, "|" + " --- |" * len(table.headings))
    return "\n".join([*lines, "", table.caption, ""])


def _as_text(cell: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(cell.split()))
