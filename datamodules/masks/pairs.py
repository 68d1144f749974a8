"""Images with their lung masks, which come from files or, for CT, from a rule."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.masks.drawing import drawn_from
from chestlab.datamodules.masks.finding import Mask, find_masks
from chestlab.datamodules.masks.fixed import with_fixed_masks
from chestlab.datamodules.masks.reading import read_masks, resized
from chestlab.datamodules.masks.rule import looks_like_ct, rule_mask
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.readers.margins import Box
from chestlab.datamodules.samples import SampleTable, split_name
from chestlab.datamodules.sets import Data, find_sets
from chestlab.datamodules.snapshot import Snapshot
from chestlab.errors import ChestlabError, some_of

Modality = Literal["auto", "ct", "xray"]

_RULE = "threshold rule"
_UNREADABLE = "unreadable"  # stands in for a missing hash; reading the mask will say what is wrong
_IMAGES_JUDGED = 40


def load_for_masks(
    path: Data,
    selection: Selection,
    preprocessing: Preprocessing,
    cache: Path | None,
    snapshot: Snapshot | None = None,
    most: Mapping[str, int] | None = None,
) -> ImageSet:
    """Decode a set for the sake of its masks. Its classes are ignored, and a split that its folders give is kept.

    Args:
        path: The data.
        selection: Which of its files to use.
        preprocessing: How to decode them.
        cache: The cache folder, or None for the default.
        snapshot: The command's snapshot, if it has one.
        most: How many files of each split to read at most, as in `drawn_from`.

    Returns:
        The images, all with the label `lungs`.

    Raises:
        ChestlabError: If the data cannot be found or read.
    """

    def find() -> SampleTable:
        table = _find_for_masks(path, selection)
        return drawn_from(table, most) if most else table

    snapshot, name = snapshot or Snapshot(), ["for masks", str(path), selection.model_dump(mode="json"), most]
    table = snapshot.table(name, find, cache, masks=True)
    return snapshot.images(table, preprocessing, "image", cache).assign(label="lungs")


def _find_for_masks(path: Data, selection: Selection) -> SampleTable:
    table = find_sets(path, selection, labelled=False)
    splits = [split for own in [one.table for one in table.sets] or [table] for split in _splits_by_folder(own)]
    samples = [one._replace(split=split) for one, split in zip(table.samples, splits, strict=True)]
    notices = [notice for notice in table.notices if "Masks are not read" not in notice]
    return replace(table, samples=samples, notices=notices)


def _splits_by_folder(table: SampleTable) -> list[str]:
    splits = [one.split or next(filter(None, map(split_name, one.path.split("/")[:-1])), "") for one in table.samples]
    return splits if len(set(splits)) > 1 else [one.split for one in table.samples]


def is_ct(images: ImageSet, modality: Modality = "auto") -> bool:
    """Return whether `images` are CT: by `modality`, or if that is `auto` by their headers, or else by their look."""
    if modality != "auto":
        return modality == "ct"
    if stated := set(images.rows["modality"]) - {""}:
        return "CT" in stated
    return looks_like_ct(images.pixels(slice(None, None, max(1, len(images) // _IMAGES_JUDGED))))


def with_masks(images: ImageSet, modality: Modality, advice: str) -> ImageSet:
    """Add a column `mask` to the rows, which identifies each image's lung mask.

    Args:
        images: The set.
        modality: Whether the images are CT, as for `is_ct`.
        advice: A sentence that tells the user how to supply masks.

    Returns:
        The set. `mask` is a hash of the mask's files, or empty for an image without one. For CT with no masks at all,
        it names the threshold rule.

    Raises:
        ChestlabError: If the set has no masks and is not CT, or its masks cannot be matched to its images.
    """
    images = replace(images, table=with_fixed_masks(images.table, images.cache))
    files = {path: _digest(mask) or _UNREADABLE for path, mask in find_masks(images.table).items()}
    if not files and not is_ct(images, modality):
        raise ChestlabError(
            f"No lung masks were found for {images.table.name}, and its images do not look like CT, whose lungs "
            f"can be found without masks. {advice} If they are CT: --stages.lungs.modality ct"
        )
    return images.assign(mask=images.rows["file"].map(files).fillna("") if files else _RULE)


def those_with_masks(images: ImageSet, modality: Modality, advice: str) -> ImageSet:
    """Like `with_masks`, but leave out the images that have no mask, with a notice."""
    images = with_masks(images, modality, advice)
    bare = images.rows["mask"] == ""
    notice = f"Left out, as they have no mask: {bare.sum()} images ({some_of(images.rows['path'][bare], 3)})."
    notices = [notice] if bare.any() else []
    return replace(images.where(~bare), notices=images.notices + notices)


def is_by_rule(images: ImageSet) -> bool:
    """Return whether the masks of `images`, which come from `with_masks`, are made by the threshold rule."""
    return bool((images.rows["mask"] == _RULE).any())


def labelled_by_masks(images: ImageSet, most: int) -> ImageSet:
    """Return up to `most` of the `images` that have a mask, each labelled with the hash of its mask's files."""
    images = images.where(images.rows["mask"] != "")
    images = images.where(np.random.default_rng(0).permutation(len(images)) < most)
    return images.assign(label=images.rows["mask"])


def _digest(mask: Mask) -> str:
    return "+".join(sorted(file.digest for file in mask.hashed if file.path in mask.files))


def masks_of(images: ImageSet) -> Iterator[np.ndarray | None]:
    """Yield the mask of each of `images`, which come from `with_masks` and must all have one.

    A mask is bool (H, W), at the resolution of its file and without the image's margins. It is None where the threshold
    rule cannot be trusted.
    """
    if is_by_rule(images):
        return (rule_mask(images.pixels(row)) for row in range(len(images)))
    rows, found = images.rows, find_masks(images.table)
    masks = [found[file] for file in rows["file"]]
    return map(Box.cut, images.boxes, read_masks(masks, rows["slice"].tolist()))


def read_pairs(images: ImageSet, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return those of `images` that have a usable mask, and their masks, each as uint8 (n, size, size)."""
    masks = {row: resized(mask, size) for row, mask in enumerate(masks_of(images)) if mask is not None}
    pixels = [resized(images.pixels(row), size) for row in masks]
    shape = (len(masks), size, size)
    return np.array(pixels, np.uint8).reshape(shape), np.array(list(masks.values()), np.uint8).reshape(shape)
