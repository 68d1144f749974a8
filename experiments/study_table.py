"""A study's one table: in the terminal, as Markdown and CSV, and in W&B."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
from rich.table import Table

from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.evaluation.metrics import METRICS
from chestlab.experiments.evaluation.summary import HEADINGS, format_figure
from chestlab.experiments.run_folder import RunFolder
from chestlab.experiments.tables import write_csv
from chestlab.experiments.tracking import log_study_table
from chestlab.storage import write_file
from chestlab.terminal import say

_SHOWN = {"val_balanced_accuracy": "Val. balanced", **HEADINGS}


def report_study(
    name: str, config: RunConfig, stand_ins: Mapping[str, str], runs: Sequence[tuple[str, RunFolder]], out: Path
) -> None:
    results = [(variant, folder.metrics()) for variant, folder in runs]
    rows = pd.DataFrame(
        {"variant": variant, "split": metrics["split"], "val_balanced_accuracy": metrics["val"]["balanced_accuracy"]}
        | {figure: metrics["test"][figure] for figure in METRICS}
        for variant, metrics in results
    ).astype(dict.fromkeys(_SHOWN, float))
    table = pd.DataFrame(
        {"variant": variant, "split": repeats["split"].iloc[0], "runs": len(repeats)}
        | {
            f"{figure}_{statistic}": value
            for figure in _SHOWN
            for statistic, value in [
                ("mean", repeats[figure].mean(skipna=False)),
                ("sd", repeats[figure].std(skipna=False)),
            ]
        }
        for variant, repeats in rows.groupby("variant", sort=False)
    )
    headings = ["Variant", "Split", "Runs", *_SHOWN.values()]
    cells = [
        [row["variant"], row["split"], str(row["runs"]), *(_cell(f, row[f"{f}_mean"], row[f"{f}_sd"]) for f in _SHOWN)]
        for row in table.to_dict("records")
    ]
    caption = (
        f"{'SYNTHETIC DATA. ' * results[0][1]['synthetic']}Mean ± standard deviation over the runs, {config.profile} "
        f"profile. Choose by the validation column; the others are on the test sets."
        + "".join(f" {cheap} stands in for {real}." for real, cheap in stand_ins.items())
    )
    lines = ["| " + " | ".join(map(_as_text, line)) + " |" for line in [headings, *cells]]
    lines.insert(1, "|" + " --- |" * len(headings))
    write_file(out / "results.md", "\n".join([f"# {_as_text(name)}", "", *lines, "", caption, ""]))
    write_csv(out / "results.csv", table)
    log_study_table(config.wandb, name, table, out)

    shown = Table(*headings, box=None)
    for line in cells:
        shown.add_row(*line)
    say(f"\n{name}", "bold")
    say(shown)
    say(f"{caption}\nTable: {out / 'results.md'}")


def _cell(figure: str, mean: float, deviation: float) -> str:
    if pd.isna(mean):
        return format_figure(figure, None)
    return format_figure(figure, mean) + (
        "" if pd.isna(deviation) else f" ± {format_figure(figure, deviation).rstrip('%')}"
    )


def _as_text(cell: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", " ".join(cell.split()))
