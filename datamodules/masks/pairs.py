"""Pictures with their lung masks, which come from files or, for CT, from a rule."""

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
_UNREADABLE = "unreadable"  # it has no hash, and reading it will say why
_PICTURES_JUDGED = 40


def load_for_masks(
    path: Data,
    selection: Selection,
    preprocessing: Preprocessing,
    cache: Path | None,
    snapshot: Snapshot | None = None,
    most: Mapping[str, int] | None = None,
) -> ImageSet:
    """A set whose classes, if it has any, do not matter. A split that its folders give is kept.

    `most` limits how many files of each split are read, as in `drawn_from`.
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
    """By what the files say, and else by how the pictures look."""
    if modality != "auto":
        return modality == "ct"
    if stated := set(images.rows["modality"]) - {""}:
        return "CT" in stated
    return looks_like_ct(images.pixels(slice(None, None, max(1, len(images) // _PICTURES_JUDGED))))


def with_masks(images: ImageSet, modality: Modality, advice: str) -> ImageSet:
    """With a column `mask`: a hash of its files, or the rule. In a set that has masks, an image without has ""."""
    images = replace(images, table=with_fixed_masks(images.table, images.cache))
    files = {path: _digest(mask) or _UNREADABLE for path, mask in find_masks(images.table).items()}
    if not files and not is_ct(images, modality):
        raise ChestlabError(
            f"No lung masks were found for {images.table.name}, and its pictures do not look like CT, whose lungs "
            f"can be found without masks. {advice} If they are CT: --stages.lungs.modality ct"
        )
    return images.assign(mask=images.rows["file"].map(files).fillna("") if files else _RULE)


def those_with_masks(images: ImageSet, modality: Modality, advice: str) -> ImageSet:
    """Of a set that serves for its masks alone."""
    bare = (images := with_masks(images, modality, advice)).rows["mask"] == ""
    notice = f"Left out, as they have no mask: {bare.sum()} images ({some_of(images.rows['path'][bare], 3)})."
    return replace(images.where(~bare), notices=images.notices + [notice] * bool(bare.any()))


def is_by_rule(images: ImageSet) -> bool:
    return bool((images.rows["mask"] == _RULE).any())


def labelled_by_masks(images: ImageSet, most: int) -> ImageSet:
    """Up to `most` of the pictures that have a mask. The label of each is a hash of its mask's files."""
    images = images.where(images.rows["mask"] != "")
    images = images.where(np.random.default_rng(0).permutation(len(images)) < most)
    return images.assign(label=images.rows["mask"])


def _digest(mask: Mask) -> str:
    return "+".join(sorted(file.digest for file in mask.hashed if file.path in mask.files))


def masks_of(images: ImageSet) -> Iterator[np.ndarray | None]:
    """Yield each image's mask as bool (H, W), at the resolution of its file and without the image's margins.

    It is None where the rule cannot be trusted.
    """
    if is_by_rule(images):
        return (rule_mask(images.pixels(row)) for row in range(len(images)))
    rows, found = images.rows, find_masks(images.table)
    masks = [found[file] for file in rows["file"]]
    return map(Box.cut, images.boxes, read_masks(masks, rows["slice"].tolist()))


def read_pairs(images: ImageSet, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The pictures that have a mask and their masks, each as uint8 (n, size, size)."""
    masks = {row: resized(mask, size) for row, mask in enumerate(masks_of(images)) if mask is not None}
    pictures = [resized(images.pixels(row), size) for row in masks]
    shape = (len(masks), size, size)
    return np.array(pictures, np.uint8).reshape(shape), np.array(list(masks.values()), np.uint8).reshape(shape)
