"""Paired differences between a study's variants, over all their repeats."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from chestlab.experiments.evaluation.pooling import count_shared, pool_predictions, shared_predictions
from chestlab.experiments.metrics.site_differences import SiteDifferences, site_differences
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.study.convergence import CONVERGENCE, epochs_to_converge

ENDS = ("difference", "low", "high")


class Contrasts(NamedTuple):
    """The paired differences of a study."""

    table: pd.DataFrame  # a row for each (variant, reference); NaN where the two were tested on different images
    sites: dict[tuple[str, str], SiteDifferences]  # for the pairs that left sites out


def contrast_variants(runs: Sequence[tuple[str, RunFolder]], contrasts: Sequence[tuple[str, str]]) -> Contrasts:
    """Compute the paired differences between variants.

    Args:
        runs: The name of the variant and the folder, for each finished repeat.
        contrasts: The (variant, reference) pairs to compare.
    """
    repeats: dict[str, list[RunFolder]] = {}
    for variant, folder in runs:
        repeats.setdefault(variant, []).append(folder)
    pooled = {variant: pool_predictions(folders) for variant, folders in repeats.items()}

    contrasted = PRESENTATIONS[runs[0][1].results().kind].contrasted
    rows, sites = [], {}
    for variant, reference in contrasts:
        before, after = pooled[reference], pooled[variant]
        row: dict[str, object] = {"variant": variant, "reference": reference}
        if count_shared(before, after) == len(before) == len(after):
            pair = shared_predictions(before, after, repeats[reference][0].results().positive)
            differences = pair[0].difference_to(pair[1])
            if at_sites := site_differences(*pair):
                sites[variant, reference] = at_sites
            for name in contrasted:
                row |= {f"{name}_{end}": value for end, value in zip(ENDS, differences[name] or (), strict=False)}
        rows.append(row | epochs_to_converge(repeats[variant], repeats[reference]))
    figures = [f"{name}_{end}" for name in contrasted for end in ENDS]
    return Contrasts(pd.DataFrame(rows, columns=["variant", "reference", *figures, *CONVERGENCE]), sites)
