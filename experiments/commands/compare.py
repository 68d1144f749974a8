"""Comparing finished runs on the test samples that they share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.pooling import count_shared, headline_scores, pool_predictions, shared_predictions
from chestlab.experiments.metrics.results import AnyResults, Difference
from chestlab.experiments.metrics.site_differences import SiteDifferences, site_differences
from chestlab.experiments.metrics.stored import predictions_in
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.store.folder import RunFolder


class Compared(NamedTuple):
    """One entry of a comparison: a run, or all repeats of a study's variant."""

    path: Path
    results: AnyResults  # those of the first repeat
    repeats: int
    test: Any  # the test scores, pooled over all repeats
    predictions: pd.DataFrame

    @property
    def leaves_sites_out(self) -> bool:
        """Whether every prediction comes from a model that was trained without that sample's site."""
        return bool(self.predictions["left_out"].ne("").all())


class Paired(NamedTuple):
    """The differences of one run from the first, on the predictions that they share."""

    path: Path
    shared: int
    figures: dict[str, Difference | None]  # empty if they share none
    sites: SiteDifferences | None = None  # if either left sites out


class Comparison(NamedTuple):
    """The result of `compare`: all runs, and the difference of each later one from the first."""

    runs: list[Compared]
    differences: list[Paired]  # for each run but the first


def compare_runs(paths: Sequence[Path]) -> Comparison:
    """Compare the runs, evaluations or study variants at `paths` with the first of them.

    Raises:
        ChestlabError: If a folder holds no results, or two runs have no metrics in common.
    """
    first, *others = runs = [_read(path) for path in paths]
    for other in others:
        if PRESENTATIONS[first.results.kind].compared != PRESENTATIONS[other.results.kind].compared:
            raise ChestlabError(
                f"{first.path} and {other.path} have no figures in common, as their targets are "
                f"`{first.results.kind}` and `{other.results.kind}`."
            )
    return Comparison(runs, [_pair(first, other) for other in others])


def _read(path: Path) -> Compared:
    repeats = [RunFolder(record.parent) for record in sorted(path.glob("seed-*/run.json"))] or [RunFolder(path)]
    results, *others = (folder.results() for folder in repeats)
    predictions = pool_predictions(repeats)
    test = predictions_in(predictions, results.positive).scores() if others else headline_scores(repeats[0])
    return Compared(path, results, len(repeats), test, predictions)


def _pair(first: Compared, other: Compared) -> Paired:
    shared = count_shared(first.predictions, other.predictions)
    if not shared:
        return Paired(other.path, 0, {})
    pair = shared_predictions(first.predictions, other.predictions, first.results.positive)
    return Paired(other.path, shared, pair[0].difference_to(pair[1]), site_differences(*pair))
