"""The test predictions of a run or of its repeats, and those of two such side by side."""

from collections.abc import Sequence

import pandas as pd

from chestlab.experiments.evaluation.intervals import Difference, paired_difference
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.run.folder import RunFolder
from chestlab.experiments.tables import read_csv


def read_predictions(folder: RunFolder) -> pd.DataFrame:
    """predictions.csv, with each sample's group and path."""
    splits = read_csv(folder / "splits.csv")[["id", "group", "path"]]
    return read_csv(folder / "predictions.csv").merge(splits, on="id", how="left")


def stored_predictions(folder: RunFolder, rows: pd.DataFrame) -> Predictions:
    """predictions.csv, with the attributes that `rows` has for its pictures."""
    table = read_predictions(folder)
    own_rows = rows.set_index("id").reindex(table["id"]).reset_index()
    return Predictions.from_table(table, folder.results().positive).of_rows(own_rows)


def pool_predictions(repeats: Sequence[RunFolder]) -> pd.DataFrame:
    """Indexed by image, label and how often earlier repeats tested that image."""
    tables = [read_predictions(folder).assign(repeat=number) for number, folder in enumerate(repeats)]
    pooled = pd.concat(tables, ignore_index=True)
    return pooled.set_index(["id", "label", pooled.groupby("id").cumcount()], drop=False)


def count_shared(before: pd.DataFrame, after: pd.DataFrame) -> int:
    """How many predictions can be paired: those on the same image, whichever fold made them."""
    return int(before.index.isin(after.index).sum()) if before.columns.equals(after.columns) else 0


def shared_difference(before: pd.DataFrame, after: pd.DataFrame, positive: str) -> dict[str, Difference | None]:
    """`after - before`, on the predictions that they share."""
    before = before[before.index.isin(after.index)]
    return paired_difference(*(Predictions.from_table(table, positive) for table in (before, after.loc[before.index])))
