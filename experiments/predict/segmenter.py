"""`chestlab predict` for a model that is only a lung segmenter."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from chestlab.datamodules.downloads.store import locate_images
from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.segmenter import SegmenterModel, find_lungs
from chestlab.experiments.predict.inputs import read_inputs
from chestlab.experiments.predict.masks import MaskWriter
from chestlab.experiments.predict.outputs import check_prediction_outputs
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.tables import write_csv
from chestlab.ownership import remember
from chestlab.terminal import notify


def predict_masks(run: Path, paths: Sequence[Path], out: Path, masks: Path | None) -> tuple[int, list[str]]:
    """Segment the lungs in some files.

    Args:
        run: The segmenter's folder.
        paths: Images, volumes or folders.
        out: The CSV file to write, with the columns `path`, `lung_area` and `unfamiliar`.
        masks: A folder for the masks, or None to write none.

    Returns:
        The number of rows, and a message for each file that could not be read.

    Raises:
        ChestlabError: If an output may not be written, or no image could be read.
    """
    executor, model = Executor(Cluster(choose_device())), SegmenterModel.load(run)
    check_prediction_outputs([*map(locate_images, paths), *RunFolder(run).data_places()], [out], None, masks)
    rows, failures, notices = list[tuple[str, float, bool]](), list[str](), list[str]()
    items = read_inputs(paths, model.card.preprocessing, failures.append, notices)
    writer = MaskWriter(masks) if masks else None
    batches = iter(lambda: list(islice(items, executor.batch_size)), [])
    tagged = ((batch, np.stack([item.pixels for item in batch])) for batch in batches)
    for batch, (log_odds, marks) in executor.stream(model.finder, find_lungs, tagged):
        areas = (log_odds > 0).float().mean(dim=(1, 2, 3))
        rows += zip([item.path for item in batch], areas.tolist(), marks.tolist(), strict=True)
        if writer:
            writer.write(batch, [log_odds])
    if not rows:
        raise ChestlabError(f"Nothing to predict on:{bullet_list(failures or notices)}")
    table = pd.DataFrame(rows, columns=["path", "lung_area", "unfamiliar"])
    write_csv(out, table)
    remember(out, by="predict")
    marked = table["unfamiliar"].sum()
    if marked:
        notices.append(f"{marked} of {len(rows)} masks are implausible and marked `unfamiliar`.")
    for notice in notices:
        notify(notice)
    return len(rows), failures
