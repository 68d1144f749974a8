"""Scoring a segmenter on another set with masks."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from chestlab.datamodules.layouts.unused_columns import notices_when_using
from chestlab.datamodules.masks.pairs import load_for_masks, those_with_masks
from chestlab.datamodules.sets import Data
from chestlab.datamodules.splits.groups import find_groups
from chestlab.errors import ChestlabError
from chestlab.experiments.commands.evaluate import Evaluation, evaluation_folder
from chestlab.experiments.distributed.cluster import choose_device
from chestlab.experiments.evaluation.other_set import without_seen
from chestlab.experiments.metrics.segmentation import SegmenterResults
from chestlab.experiments.model.segmenter import SegmenterModel
from chestlab.experiments.run.finish_segmenter import score_segmenter
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.skipped_rows import write_skipped
from chestlab.experiments.store.tables import write_csv
from chestlab.experiments.store.trained_on import Seen
from chestlab.terminal import notify


def evaluate_segmenter(run: Path, data: Data, out: Path, options: Evaluation) -> tuple[SegmenterResults, pd.DataFrame]:
    """Score a lung segmenter against the masks of another set, and write the results and the report.

    Args:
        run: The segmenter's folder.
        data: Images with lung masks.
        out: The output folder.
        options: Which rows to score.

    Returns:
        The results, and the rows of predictions.csv.

    Raises:
        ChestlabError: If the set has no masks, an option is only for classifiers, or `out` holds something else.
    """
    if options.mapping or options.selection.map or options.blank or options.rule:
        raise ChestlabError(f"{run} is a lung segmenter. --map, --blank and --rule are for classifiers.")
    folder, model = RunFolder(run), SegmenterModel.load(run)
    images = load_for_masks(data, options.selection, model.card.preprocessing, None)
    images = replace(images, table=replace(images.table, notices=notices_when_using(images.table, options.by)))
    output = evaluation_folder(out, run, data, images.table, options)
    images = those_with_masks(images, "auto", "A segmenter is scored against masks; `predict --masks` needs none.")
    other = without_seen(
        images, find_groups(images), Seen.read(folder), False, options.only_split, options.other_patients
    )
    for notice in other.notices:
        notify(notice)
    facts = {"split_description": "another set", "notices": other.notices}
    with output.writing() as staging:
        results, table, writers = score_segmenter(model, other.scored, options.by, choose_device(), staging, facts)
        write_csv(staging / "splits.csv", other.images.rows[SPLIT_COLUMNS])
        for write in writers.values():
            write()
        write_skipped(out, images.skipped)
    return results, table
