"""Paired differences between a study's variants, over all their repeats."""

from collections.abc import Sequence

import pandas as pd

from chestlab.experiments.evaluation.pooling import count_shared, pool_predictions, shared_difference
from chestlab.experiments.run.folder import RunFolder
from chestlab.experiments.study.convergence import CONVERGENCE, epochs_to_converge

CONTRASTED = ("accuracy", "auc")
ENDS = ("difference", "low", "high")


def contrast_table(runs: Sequence[tuple[str, RunFolder]], contrasts: Sequence[tuple[str, str]]) -> pd.DataFrame:
    """A row for each (variant, reference). Its figures are NaN where the two were tested on different images."""
    repeats: dict[str, list[RunFolder]] = {}
    for variant, folder in runs:
        repeats.setdefault(variant, []).append(folder)
    pooled = {variant: pool_predictions(folders) for variant, folders in repeats.items()}

    rows = []
    for variant, reference in contrasts:
        before, after = pooled[reference], pooled[variant]
        row: dict[str, object] = {"variant": variant, "reference": reference}
        if count_shared(before, after) == len(before) == len(after):
            differences = shared_difference(before, after, repeats[reference][0].results().positive)
            for name in CONTRASTED:
                row |= {f"{name}_{end}": value for end, value in zip(ENDS, differences[name] or (), strict=False)}
        rows.append(row | epochs_to_converge(repeats[variant], repeats[reference]))
    figures = [f"{name}_{end}" for name in CONTRASTED for end in ENDS]
    return pd.DataFrame(rows, columns=["variant", "reference", *figures, *CONVERGENCE])
