"""The test predictions of a run or of its repeats, and those of two such side by side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.intervals import Difference, paired_difference
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.run.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.tables import read_csv
from chestlab.lightning_modules.class_tree import Node

_COLUMNS = ["id", "label", "predicted"]


def read_predictions(folder: RunFolder) -> pd.DataFrame:
    """predictions.csv, with each sample's group and path. Without folds, `fold` is -1."""
    splits, table = read_csv(folder / "splits.csv", SPLIT_COLUMNS), read_csv(folder / "predictions.csv", _COLUMNS)
    probabilities = table.filter(regex="^p_")
    is_whole = sorted(table["id"]) == sorted(splits["id"][splits["split"] == "test"])
    truths = table.filter(regex="^y_")  # of several findings
    adds_up = (
        probabilities.notna().all(axis=None)
        if truths.shape[1]
        else np.allclose(probabilities.sum(axis=1), 1, atol=1e-3)
    )
    if not is_whole or not adds_up:
        raise ChestlabError(
            f"{folder / 'predictions.csv'} does not cover the test set in splits.csv, so one of them is damaged. "
            "The command that made them writes them again."
        )
    kept = table[[*_COLUMNS, *probabilities, *truths]].assign(
        fold=table.get("fold", "-1"), unfamiliar=table.get("unfamiliar", "")
    )
    return kept.merge(splits[["id", "group", "path"]], on="id", how="left")


def stored_predictions(folder: RunFolder, images: ImageSet, tree: Node) -> Predictions:
    """predictions.csv, with the attributes that `images` has for its pictures."""
    table, results = read_predictions(folder), folder.results()
    own = replace(images, rows=images.rows.set_index("id").reindex(table["id"]).reset_index())
    predictions = Predictions.from_table(table, results.positive).of_images(own)
    fold, threshold = table["fold"].to_numpy(int), None
    if point := results.operating_point:
        threshold = np.array([*(one.threshold for one in results.folds or []), point.threshold])[fold]
    return replace(
        predictions,
        tree=tree,
        threshold=threshold,
        by_threshold=results.rule == "threshold",
        unfamiliar=None if results.unfamiliar is None else (table["unfamiliar"].str.lower() == "true").to_numpy(),
        fold=fold if fold.min() >= 0 else None,
    )


def pool_predictions(repeats: Sequence[RunFolder]) -> pd.DataFrame:
    """Indexed by image, label and how often earlier repeats tested that image."""
    tables = [read_predictions(folder).assign(repeat=number) for number, folder in enumerate(repeats)]
    pooled = pd.concat(tables, ignore_index=True)
    return pooled.set_index(["id", "label", pooled.groupby("id").cumcount()], drop=False)


def count_shared(before: pd.DataFrame, after: pd.DataFrame) -> int:
    """How many predictions can be paired: those on the same image, whichever fold made them."""
    return int(before.index.isin(after.index).sum()) if before.columns.equals(after.columns) else 0


def shared_difference(before: pd.DataFrame, after: pd.DataFrame, positive: str | None) -> dict[str, Difference | None]:
    """`after - before`, on the predictions that they share."""
    before = before[before.index.isin(after.index)]
    return paired_difference(*(Predictions.from_table(table, positive) for table in (before, after.loc[before.index])))
