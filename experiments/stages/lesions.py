"""Reading the lesion masks for a pretraining stage, cropped in the same way as their images."""

import numpy as np
import torch
import torch.nn.functional as F

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.masks.finding import LESIONS, find_masks
from chestlab.datamodules.masks.reading import read_masks, resized
from chestlab.datamodules.pretraining.batches import LESION_SIZE, LesionMasks
from chestlab.datamodules.pretraining.splitting import HEALTHY, healthy_or_ill
from chestlab.datamodules.readers.margins import Box
from chestlab.experiments.model.batching import BATCH_SIZE, as_input
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.storage import fingerprint
from chestlab.terminal import progress


def lesions_hash(images: ImageSet) -> str | None:
    """Return a hash of the content of these images' lesion masks, or None if none of them has one."""
    masks = find_masks(images.table, LESIONS)
    digests = [[file.digest for file in masks[path].hashed] for path in images.rows["file"] if path in masks]
    return fingerprint(digests) if digests else None


@torch.no_grad()
def read_lesions(images: ImageSet, view: LungView | None, device: torch.device) -> LesionMasks:
    """Read the lesion masks of some images.

    In a set that has such masks, a healthy image gets an empty one. An ill image with an empty mask counts as not
    annotated, because sets often annotate only one of their diseases.

    Args:
        images: The whole images, before any cropping.
        view: Crops each mask to the lungs of its image. With None the masks stay whole.
        device: Where the segmenter runs.

    Returns:
        A small uint8 mask for each annotated image, by the image's id.
    """
    files = find_masks(images.table, LESIONS)
    has_mask = images.rows["file"].isin(files)
    is_healthy = (healthy_or_ill(images) == HEALTHY) & has_mask.groupby(images.set_names).transform("any")
    lesions = dict.fromkeys(images.rows["id"][is_healthy], np.zeros((LESION_SIZE, LESION_SIZE), np.uint8))
    marked, size = images.where(has_mask), images.preprocessing.image_size
    whole = read_masks([files[path] for path in marked.rows["file"]], marked.rows["slice"].tolist())
    masks = (resized(mask, size) for mask in map(Box.cut, marked.boxes, whole))
    starts = range(0, len(marked), BATCH_SIZE)
    for start in progress(starts, "  Reading lesion masks", len(starts)):
        rows = slice(start, start + BATCH_SIZE)
        ids = marked.rows["id"].iloc[rows]
        some = as_input(np.stack([next(masks) for _ in ids]), device)
        if view:
            some = view.cut(some, view.to(device).eval().finder(as_input(marked.pixels(rows), device)))
        small = (F.adaptive_avg_pool2d(some, LESION_SIZE)[:, 0] * 255).round().byte().cpu().numpy()
        lesions |= {one: mask for one, mask in zip(ids, small, strict=True) if mask.any()}
    return lesions
