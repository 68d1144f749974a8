"""Scoring a segmenter, at the end of its run or on another set, and showing the result."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.ndimage import binary_erosion

from chestlab.datamodules.attributes import subgroups_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.masks.pairs import is_by_rule, masks_of
from chestlab.datamodules.masks.reading import resized
from chestlab.experiments.evaluation.mask_scoring import score_masks
from chestlab.experiments.metrics.segmentation import Overlap, SegmenterResults
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.segmenter import SegmenterCard, SegmenterModel, mask_at
from chestlab.experiments.reporting.rendering import image_url, write_page
from chestlab.experiments.reporting.summary import segmenter_lines
from chestlab.experiments.run.repair import write_missing
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.through_lungs import finder_of
from chestlab.experiments.store.tables import write_csv

_SHOWN, _SHOWN_SIZE = 12, 192
_OURS, _THEIRS = (255, 60, 40), (60, 200, 255)


def finish_segmenter(plan: Plan, context: Context, missing: list[str]) -> None:
    """Store and score a lung segmenter. The arguments are those of `finish`, and all ranks call this together."""
    config, split, finder = plan.config, plan.data.split, finder_of(plan.steps[0], context)
    card = SegmenterCard(
        recipe=config.recipe,
        segmenter=finder.size,
        preprocessing=split.images.preprocessing,
        synthetic=split.images.table.synthetic,
    )
    model, folder = SegmenterModel(card, finder), context.folder

    def write() -> None:
        facts = {"split_description": split.description, "notices": plan.data.notices}
        *_, writers = score_segmenter(
            model, split.part("test"), config.evaluation.by, context.cluster.device, folder.path, facts
        )
        writers |= {
            "model": lambda: model.save(folder / "model"),
            "trained_on": lambda: plan.trained_on().write(folder),
        }
        write_missing(folder, writers, missing)

    context.cluster.on_leader(write)


def score_segmenter(
    model: SegmenterModel, images: ImageSet, by: list[str], device: torch.device, out: Path, facts: dict[str, Any]
) -> tuple[SegmenterResults, pd.DataFrame, dict[str, Callable[[], None]]]:
    """Score a segmenter against the masks of some images. Nothing is written yet.

    Args:
        model: The segmenter.
        images: The test images, with their masks.
        by: The columns to break the results down by.
        device: Where the segmenter runs.
        out: The folder that the returned functions write to.
        facts: Further fields of the results.

    Returns:
        The results, the rows of predictions.csv, and a function to write each of `predictions`, `report` and `metrics`.

    Raises:
        ChestlabError: If no image has a mask.
    """
    table = score_masks(model.finder, images, device)
    scored = images.where(images.rows["id"].isin(table["id"]))
    results = SegmenterResults(
        recipe=model.card.recipe,
        synthetic=model.card.synthetic or images.table.synthetic,
        masks="rule" if is_by_rule(images) else "files",
        test=Overlap.of(table),
        by={
            column: {str(name): Overlap.of(rows) for name, rows in table.groupby(values, observed=True)}
            for column, values in subgroups_of(scored, by).items()
        },
        unfamiliar=table["unfamiliar"].mean(),
        **facts,
    )

    def write_report() -> None:
        order = table["dice"].sort_values(kind="stable").index
        rows = {"The worst masks": order[:_SHOWN], "Typical masks": order[_SHOWN:][len(order) // 2 - _SHOWN :][:_SHOWN]}
        shown = {
            title: [{**table.loc[row], "image": _outlined(model, scored.where(table.index == row))} for row in some]
            for title, some in rows.items()
        }
        write_page(out / "report.html", "segmenter.html", results=results, lines=segmenter_lines(results), shown=shown)

    writers = {
        "predictions": lambda: write_csv(out / "predictions.csv", table),
        "report": write_report,
        "metrics": lambda: results.write(out / "metrics.json"),
    }
    return results, table, writers


@torch.no_grad()
def _outlined(model: SegmenterModel, one: ImageSet) -> str:
    log_odds = model.cpu().finder(as_input(one.pixels([0]), torch.device("cpu")))[0, 0].numpy()
    given = resized(np.asarray(next(masks_of(one))), _SHOWN_SIZE) > 127
    image = np.dstack([resized(one.pixels(0), _SHOWN_SIZE)] * 3)
    for mask, colour in [(given, _THEIRS), (mask_at(log_odds, (_SHOWN_SIZE, _SHOWN_SIZE)), _OURS)]:
        image[mask & ~binary_erosion(mask)] = colour
    return image_url(Image.fromarray(image))
