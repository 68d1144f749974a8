"""Scoring a segmenter against a set's own masks, and reading its stored scores."""

from pathlib import Path

import pandas as pd
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.masks.pairs import masks_of
from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.metrics.segmentation import SegmenterResults
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.segmenter import find_lungs, mask_at
from chestlab.experiments.store.tables import read_csv
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.segmenter import dice
from chestlab.terminal import progress

_SCORES = ["dice", "lung_area", "mask_area", "unfamiliar"]


def read_scores(folder: Path) -> tuple[SegmenterResults, pd.DataFrame]:
    """Return the contents of metrics.json and predictions.csv in the `folder` of a scored segmenter.

    Raises:
        ChestlabError: If either file is damaged.
    """
    results, table = SegmenterResults.read(folder / "metrics.json"), read_csv(folder / "predictions.csv", _SCORES)
    if len(table) != results.test.n:
        raise ChestlabError(f"{folder / 'predictions.csv'} is damaged. The command that made it writes it again.")
    numbers = {name: pd.to_numeric(table[name], errors="coerce") for name in _SCORES[:-1]}
    return results, table.assign(**numbers, unfamiliar=table["unfamiliar"].str.lower() == "true")


def score_masks(finder: LungFinder, images: ImageSet, device: torch.device) -> pd.DataFrame:
    """Run the segmenter `finder` on `device`, and score it against the masks of `images`.

    Returns:
        The rows of predictions.csv, one for each image with a mask. Dice is computed at the size of that mask.

    Raises:
        ChestlabError: If no image has a mask.
    """
    executor = Executor(Cluster(device))
    scores, given, starts = {}, masks_of(images), range(0, len(images), executor.batch_size)
    batches = ((start, images.pixels(slice(start, start + executor.batch_size))) for start in starts)
    found_in = executor.stream(finder, find_lungs, batches)
    for start, (log_odds, marks) in progress(found_in, "  Finding the lungs", len(starts)):
        each = zip(log_odds[:, 0].cpu().numpy(), marks.tolist(), given, strict=False)
        for row, (own, is_implausible, mask) in enumerate(each, start):
            if mask is not None:
                found, true = (torch.tensor(one[None]) for one in (mask_at(own, mask.shape[::-1]), mask))
                scores[row] = dice(found, true).item(), found.float().mean().item(), mask.mean(), is_implausible
    if not scores:
        raise ChestlabError(f"No image of {images.table.name} that could be scored has a mask to compare with.")
    table = pd.DataFrame.from_dict(scores, "index", columns=_SCORES)
    rows = images.rows.loc[table.index]
    return pd.concat([rows["id"], table, rows[["path", "group"]]], axis=1).reset_index(drop=True)
