"""Reading the stored test predictions of runs, pooling those of repeats, and pairing those of two runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.stored import predictions_in, type_of_table
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.migrations import site_in_name
from chestlab.experiments.store.tables import read_csv
from chestlab.lightning_modules.class_tree import Node

_COLUMNS = ["id", "label", "predicted"]


def read_predictions(folder: RunFolder) -> pd.DataFrame:
    """Read predictions.csv in `folder`, and add each sample's group and path. Without folds, `fold` is -1.

    Raises:
        ChestlabError: If predictions.csv or splits.csv is damaged, or they disagree.
    """
    splits, table = read_csv(folder / "splits.csv", SPLIT_COLUMNS), read_csv(folder / "predictions.csv", _COLUMNS)
    is_whole = sorted(table["id"]) == sorted(splits["id"][splits["split"] == "test"])
    answers = type_of_table(table).stored_answers(table)
    if not is_whole or answers is None:
        raise ChestlabError(
            f"{folder / 'predictions.csv'} does not cover the test set in splits.csv, so one of them is damaged. "
            "The command that made them writes them again."
        )
    kept = (
        table[_COLUMNS].assign(**answers).assign(fold=table.get("fold", "-1"), unfamiliar=table.get("unfamiliar", ""))
    )
    return kept.merge(splits[["id", "group", "path"]], on="id", how="left")


def read_with_sites(folder: RunFolder) -> pd.DataFrame:
    """Like `read_predictions`, with a column `left_out`: the site that the sample's fold left out, or empty text."""
    table, sites = read_predictions(folder), sites_left_out(folder)
    return table.assign(left_out=[sites.get(int(fold), "") for fold in table["fold"]])


def sites_left_out(folder: RunFolder) -> dict[int, str]:
    """Return the test site of each fold of the run in `folder`. It is empty unless the run used `--leave-out`."""
    if not (folder / "run.json").is_file():  # an evaluation, or a fetched model
        has_results = (folder / "metrics.json").is_file()
        return dict(enumerate(folder.results().sites_left_out or [])) if has_results else {}
    column = folder.record()["identity"]["settings"].get("leave_out")
    if not column:
        return {}
    results = folder.results()
    folds, sites = results.folds or [], results.sites_left_out
    return {one.fold: sites[one.fold] if sites else site_in_name(one.name, column) for one in folds}


def headline_scores(folder: RunFolder) -> Any:
    """Return the test scores of the run in `folder`.

    If sites were left out, the AUC is the mean within the sites, even if an older run stored a pooled one.
    """
    results = folder.results()
    if results.left_out or not sites_left_out(folder):
        return results.test
    return predictions_in(read_with_sites(folder), results.positive).scores()


def stored_predictions(folder: RunFolder, images: ImageSet, tree: Node) -> BasePredictions:
    """Rebuild the predictions of a finished run from its files.

    Args:
        folder: The run folder.
        images: The run's images, which provide attributes such as the site.
        tree: The model's class tree.

    Raises:
        ChestlabError: If the files are missing or damaged.
    """
    table, results = read_with_sites(folder), folder.results()
    own = replace(images, rows=images.rows.set_index("id").reindex(table["id"]).reset_index())
    predictions = predictions_in(table, results.positive).of_images(own)
    fold = table["fold"].to_numpy(int)
    return predictions.as_decided(results, tree, fold).but(
        unfamiliar=None if results.unfamiliar is None else (table["unfamiliar"].str.lower() == "true").to_numpy(),
        fold=fold if fold.min() >= 0 else None,
    )


def pool_predictions(repeats: Sequence[RunFolder]) -> pd.DataFrame:
    """Return the predictions of all `repeats` in one table.

    Its index is the image's id, its label, and how many earlier repeats tested it, so that two such tables can be
    paired.
    """
    tables = [read_with_sites(folder).assign(repeat=number) for number, folder in enumerate(repeats)]
    pooled = pd.concat(tables, ignore_index=True)
    return pooled.set_index(["id", "label", pooled.groupby("id").cumcount()], drop=False)


def count_shared(before: pd.DataFrame, after: pd.DataFrame) -> int:
    """Return how many rows of the pooled tables `before` and `after` can be paired, whichever fold made them."""
    return int(before.index.isin(after.index).sum()) if before.columns.equals(after.columns) else 0


def shared_predictions(before: pd.DataFrame, after: pd.DataFrame, positive: str | None) -> list[BasePredictions]:
    """Return the predictions of two pooled tables on the samples that they share, in the same order.

    If either run left sites out, both are scored within those sites, so that they can be compared.

    Args:
        before: The first table, from `pool_predictions`.
        after: The second table.
        positive: The positive class, if any.
    """
    before = before[before.index.isin(after.index)]
    after = after.loc[before.index]
    pairs = zip(before["left_out"], after["left_out"], strict=True)
    sites = [", ".join(dict.fromkeys(filter(None, pair))) for pair in pairs]
    if all(sites):
        fold = pd.factorize(np.array(sites))[0]
        before, after = (table.assign(left_out=sites, fold=fold) for table in (before, after))
    return [predictions_in(table, positive) for table in (before, after)]
