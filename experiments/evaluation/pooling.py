"""The test predictions of a run or of its repeats, and those of two such side by side."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Scores
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.tables import read_csv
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


def read_with_sites(folder: RunFolder) -> pd.DataFrame:
    """Of a finished run, with a column `left_out`: the site that each sample's model never saw, or else empty."""
    table, sites = read_predictions(folder), sites_left_out(folder)
    return table.assign(left_out=[sites.get(int(fold), "") for fold in table["fold"]])


def sites_left_out(folder: RunFolder) -> dict[int, str]:
    """The site that each fold tested. Empty unless the folder holds a run with `--leave-out`."""
    column = (folder / "run.json").is_file() and folder.record()["identity"]["settings"].get("leave_out")
    if not column:
        return {}
    folds = folder.results().folds or []
    return {one.fold: one.name.removeprefix(f"{column} ").removesuffix(" left out") for one in folds}


def headline_scores(folder: RunFolder) -> Scores:
    """The run's `test` block. With sites left out its AUC is the mean within them, even if a pooled one is stored."""
    results = folder.results()
    if results.left_out or not sites_left_out(folder):
        return results.test
    return Predictions.from_table(read_with_sites(folder), results.positive).scores()


def stored_predictions(folder: RunFolder, images: ImageSet, tree: Node) -> Predictions:
    """predictions.csv, with the attributes that `images` has for its pictures."""
    table, results = read_with_sites(folder), folder.results()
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
    tables = [read_with_sites(folder).assign(repeat=number) for number, folder in enumerate(repeats)]
    pooled = pd.concat(tables, ignore_index=True)
    return pooled.set_index(["id", "label", pooled.groupby("id").cumcount()], drop=False)


def count_shared(before: pd.DataFrame, after: pd.DataFrame) -> int:
    """How many predictions can be paired: those on the same image, whichever fold made them."""
    return int(before.index.isin(after.index).sum()) if before.columns.equals(after.columns) else 0


def shared_predictions(before: pd.DataFrame, after: pd.DataFrame, positive: str | None) -> list[Predictions]:
    """Both tables' predictions on the samples that they share, in one order.

    If either left sites out, both are scored within those sites, so that a difference is of like with like.
    """
    before = before[before.index.isin(after.index)]
    after = after.loc[before.index]
    pairs = zip(before["left_out"], after["left_out"], strict=True)
    sites = [", ".join(dict.fromkeys(filter(None, pair))) for pair in pairs]
    if all(sites):
        fold = pd.factorize(np.array(sites))[0]
        before, after = (table.assign(left_out=sites, fold=fold) for table in (before, after))
    return [Predictions.from_table(table, positive) for table in (before, after)]
