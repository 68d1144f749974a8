"""All the pictures of a run, with nothing held out among those that are trained on."""

from dataclasses import dataclass

import numpy as np

from chestlab.datamodules.duplicates import find_matches
from chestlab.datamodules.groups import find_groups
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts import choose_classes, find_samples
from chestlab.datamodules.splits import Split, SplitSettings, make_split
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import RunConfig


@dataclass(frozen=True)
class RunData:
    split: Split
    unlabeled: ImageSet | None
    pretrain: Split | None
    notices: list[str]

    def trained_on(self) -> np.ndarray:
        """Thumbnails of every picture that any stage trains or chooses on."""
        sets = [self.split.part("train", "val"), self.unlabeled, self.pretrain and self.pretrain.part("train", "val")]
        return np.concatenate([images.thumbnails for images in sets if images])


def load_run_data(config: RunConfig) -> RunData:
    data = config.data
    if data.path is None:
        raise ChestlabError("No data was given. Add --data with a folder of images or a manifest.")
    # Every path is looked at before any image is decoded.
    table = choose_classes(find_samples(data.path, **dict(data.selection)), data.classes)
    unlabeled_table = data.unlabeled and find_samples(data.unlabeled, labelled=False)
    pretrain_table = data.pretrain and choose_classes(find_samples(data.pretrain), None)

    split = make_split(load_images(table, data.preprocessing, data.cache), config.split, config.seed)
    notices = table.notices + split.notices
    unlabeled = pretrain = None
    if unlabeled_table:
        notices += [f"Unlabelled set: {notice}" for notice in unlabeled_table.notices]
        images = load_images(unlabeled_table, data.preprocessing, data.cache)
        unlabeled = _without_held_out(images, split, "unlabelled set", notices)
    if pretrain_table:
        images = load_images(pretrain_table, data.preprocessing, data.cache)
        images = _without_held_out(images, split, "pretraining set", notices)
        pretrain = make_split(images, SplitSettings(), config.seed)
        notices += [f"Pretraining set: {notice}" for notice in pretrain_table.notices + pretrain.notices]
    return RunData(split, unlabeled, pretrain, notices)


def shares_with(images: ImageSet, thumbnails: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Which of `images` are among `thumbnails` or, given their `groups`, share a patient with one that is."""
    found = find_matches(images.thumbnails, thumbnails) >= 0
    return found if groups is None else np.isin(groups, groups[found])


def _without_held_out(images: ImageSet, split: Split, name: str, notices: list[str]) -> ImageSet:
    held_out = split.part("val", "test")
    if split.kind == "random":
        leaks = shares_with(images, held_out.thumbnails, None)
    else:
        leaks = shares_with(images, held_out.thumbnails, find_groups(images).names)
        # Ids in DICOM headers hold across folders; folder names such as `patient1` do not.
        for column in ("header_patient", "series"):
            leaks |= images.rows[column].isin(set(held_out.rows[column]) - {""}).to_numpy()
    if leaks.all():
        raise ChestlabError(f"The {name} {images.table.root} holds nothing but validation and test images.")
    if leaks.any():
        notices.append(f"Left out {leaks.sum()} images of the {name}: they show validation or test images or patients.")
    return images.where(~leaks)
