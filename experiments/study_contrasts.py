"""Paired differences between a study's variants, over all their repeats."""

from collections.abc import Sequence

import pandas as pd

from chestlab.experiments.evaluation.compare import read_predictions
from chestlab.experiments.evaluation.intervals import paired_difference
from chestlab.experiments.evaluation.metrics import Predictions
from chestlab.experiments.run_folder import RunFolder

CONTRASTED = ("accuracy", "auc")
ENDS = ("difference", "low", "high")


def contrast_table(runs: Sequence[tuple[str, RunFolder]], contrasts: Sequence[tuple[str, str]]) -> pd.DataFrame:
    """A row for each (variant, reference). Its figures are NaN where the two were tested on different images.

    The repeats' predictions are pooled. A group that several repeats test is still drawn as one, so that repeating
    a test set does not narrow the interval.
    """
    tables: dict[str, list[pd.DataFrame]] = {}
    for variant, folder in runs:
        tables.setdefault(variant, []).append(read_predictions(folder))
    pooled = {variant: pd.concat(repeats, ignore_index=True) for variant, repeats in tables.items()}
    positives = {variant: folder.metrics()["positive"] for variant, folder in runs}

    rows = []
    for variant, reference in contrasts:
        before, after = pooled[reference], pooled[variant]
        row: dict[str, object] = {"variant": variant, "reference": reference}
        if before.columns.equals(after.columns) and before[["id", "label"]].equals(after[["id", "label"]]):
            pair = (Predictions.from_table(table, positives[reference]) for table in (before, after))
            differences = paired_difference(*pair)
            for name in CONTRASTED:
                row |= {f"{name}_{end}": value for end, value in zip(ENDS, differences[name] or (), strict=False)}
        rows.append(row)
    return pd.DataFrame(rows, columns=["variant", "reference", *(f"{n}_{end}" for n in CONTRASTED for end in ENDS)])
