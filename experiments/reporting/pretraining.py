"""The results of a pretraining run in words, for the terminal and for report.html."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from chestlab.errors import some_of
from chestlab.experiments.metrics.pretraining import PretrainingResults, TaskScore
from chestlab.experiments.reporting.rendering import write_page

_PROBES = {"across_sites": "fitted at another site", "within_site": "fitted at the site itself"}
_METRICS = {"auc": "mean AUC", "mae": "mean error"}


def pretraining_lines(results: PretrainingResults) -> list[str]:
    """Return a few sentences that sum up `results`. The first is the headline."""
    synthetic = "SYNTHETIC DATA. " if results.synthetic else ""
    lines = [f"{synthetic}Pretrained on {sum(results.trained_on.values())} images from {some_of(results.trained_on)}."]
    place = f"at {some_of(results.probe_sites)}, which was not trained on"
    if not results.probe_sites:
        place = "on validation images of the sites that were trained on, which says little of a new hospital"
    for name, score in results.probe.items():
        lines.append(f"A probe {_PROBES[name]} went from an AUC of {score.before:.3f} to {score.after:.3f} {place}.")
    if not results.probe:
        lines.append("No probe shows whether that helped, because no site has enough held-out patients of two classes.")
    return [*lines, *(f"Test set of {name}: {_described(score)}." for name, score in results.test.items())]


def write_pretraining_report(path: Path, results: PretrainingResults, histories: Mapping[str, pd.DataFrame]) -> None:
    """Write the report on `results` to `path`. `histories` has each stage's history.csv, by the stage's name."""
    shown = {name: one.filter(regex=r"^(epoch|train/loss|val/|probe/.*_auc)") for name, one in histories.items()}
    write_page(path, "pretraining.html", results=results, lines=pretraining_lines(results), histories=shown)


def _described(score: TaskScore) -> str:
    if score.value is None:
        return f"too few labelled images to score ({score.n})"
    interval = f" ({score.interval[0]:.3f}–{score.interval[1]:.3f})" if score.interval else ""  # noqa: RUF001
    return f"{_METRICS[score.metric]} {score.value:.3f}{interval} on {score.n} images"
