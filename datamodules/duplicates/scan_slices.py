"""The thumbnails by which a whole scan is recognised, whichever of its slices another set holds."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chestlab.datamodules.duplicates.search import signatures
from chestlab.datamodules.duplicates.thumbnails import SIDE
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.readers.decoded_image import MAX_SLICES
from chestlab.datamodules.scans import with_all_slices

_ALIKE = 0.97  # well above the correlation at which two thumbnails count as duplicates
_MIDDLE = np.arange(SIDE).clip(5, SIDE - 6)  # indexes a thumbnail so that its rim repeats what lies inside it
SMALL_SIZE = 2 * SIDE  # for slices that are decoded for their thumbnails alone


def scan_thumbnails(images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
    """Find thumbnails that cover each scan of a set from end to end.

    A set of scans has all their slices. A set of single images may have only a few from each volume, and the others
    are then decoded. A slice that looks like its neighbour is left out, so thin slices cost little more than thick.

    Returns:
        uint8 thumbnails (n, 32, 32), and for each a row of `images` from the same scan. Both are empty if the set
        has no scans and no volumes.
    """
    slices, owner = images.single_images() if images.level == "scan" else all_slices_of_volumes(images)
    thumbnails = slices.thumbnails
    kept = [rows[_distinct_slices(thumbnails[rows])] for rows in pd.Series(owner).groupby(owner).indices.values()]
    rows = np.concatenate([np.empty(0, int), *kept])
    return thumbnails[rows], owner[rows]


def all_slices_of_volumes(images: ImageSet) -> tuple[ImageSet, np.ndarray]:
    """Decode, at a small size, every slice of the volumes from which `images` holds only some.

    Returns:
        The slices, and for each the first row of `images` from the same file. Both are empty if none are missing.
    """
    volumes = images.rows["file"][images.rows["slice"] >= 0].drop_duplicates()
    if volumes.empty or images.preprocessing.slices_per_scan >= MAX_SLICES:
        return images.where(np.zeros(len(images))), np.empty(0, int)
    first_row = dict(zip(volumes, volumes.index, strict=True))
    table = replace(images.table, samples=[one for one in images.table.samples if one.path in first_row])
    small = with_all_slices(images.preprocessing).model_copy(update={"image_size": SMALL_SIZE})
    slices = load_images(replace(table, patient_ids="shared"), small, images.cache)  # their ids are not used
    return slices, slices.rows["file"].map(first_row).to_numpy()


def _distinct_slices(thumbnails: np.ndarray) -> list[int]:
    """The positions of the slices that differ from the last one kept, as a whole or in their middle."""
    whole, middle = signatures(thumbnails), signatures(thumbnails[:, _MIDDLE[:, None], _MIDDLE])
    kept = [0]
    for place in range(1, len(thumbnails)):
        if min(whole[place] @ whole[kept[-1]], middle[place] @ middle[kept[-1]]) < _ALIKE:
            kept.append(place)
    return kept
