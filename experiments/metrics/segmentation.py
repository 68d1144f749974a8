"""How well a segmenter's masks agree with a set's own."""

from typing import Any, Literal, Self

import pandas as pd

from chestlab.experiments.metrics.plain_results import PlainResults
from chestlab.experiments.metrics.results import Figures
from chestlab.experiments.metrics.shares import mean_interval


class Overlap(Figures):
    """The Dice scores of `n` images in `groups` groups."""

    n: int
    groups: int
    dice: float  # the mean over images
    dice_by_group: float  # over all the pixels of a scan or patient, and then the mean

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        """Compute the scores and their intervals from `table`, the rows of a segmenter's predictions.csv."""
        weight = (table["lung_area"] + table["mask_area"]).clip(lower=1e-12)
        sums = pd.DataFrame({"overlap": table["dice"] * weight, "area": weight}).groupby(table["group"]).sum()
        each = {"dice": table.set_index("group")["dice"], "dice_by_group": sums["overlap"] / sums["area"]}
        intervals: Any = {name: mean_interval(one.to_numpy(), one.index.to_numpy()) for name, one in each.items()}
        return cls(
            n=len(table), groups=len(sums), intervals=intervals, **{name: one.mean() for name, one in each.items()}
        )


class SegmenterResults(PlainResults):
    """The metrics.json of a segmenter's run or evaluation. docs/reference/files.md describes it."""

    masks: Literal["files", "rule"]  # where the reference masks come from
    test: Overlap
    by: dict[str, dict[str, Overlap]] = {}
    unfamiliar: float
    notices: list[str]
