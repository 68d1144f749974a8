"""How well a segmenter's masks agree with a set's own."""

from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError

from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.results import Figures
from chestlab.experiments.metrics.shares import mean_interval
from chestlab.storage import FORMAT, read_versioned_json, write_json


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


class SegmenterResults(BaseModel):
    """The metrics.json of a segmenter's run or evaluation. docs/reference/files.md describes it."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    recipe: str
    split_description: str
    synthetic: bool
    masks: Literal["files", "rule"]  # where the reference masks come from
    test: Overlap
    by: dict[str, dict[str, Overlap]] = {}
    unfamiliar: float
    notices: list[str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the metrics.json at `path`.

        Raises:
            ChestlabError: If it is not that of a segmenter.
        """
        try:
            return cls(**read_versioned_json(path))
        except ValidationError as error:
            raise ChestlabError(f"{path} is damaged, or was not written by chestlab.") from error

    def write(self, path: Path) -> None:
        """Write the results to `path` as JSON."""
        write_json(path, self.model_dump(mode="json"))
