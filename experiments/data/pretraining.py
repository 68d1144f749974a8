"""The data of a pretraining run: its sets with their own labels, and the images of its probe."""

from typing import NamedTuple

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.pretraining.splitting import healthy_or_ill, split_for_pretraining
from chestlab.datamodules.samples import SampleTable
from chestlab.datamodules.sets import find_sets_to_pretrain_on
from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits.splitting import Split
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import RunConfig


class PretrainingData(NamedTuple):
    """The images of a pretraining run.

    Attributes:
        split: All images, each with its split.
        unlabeled: The images that a MoCo stage with `images: unlabeled` learns from.
        probe: The images on which a linear probe monitors training.
    """

    split: Split
    unlabeled: ImageSet | None
    probe: ImageSet | None


def pretraining_table(config: RunConfig, snapshot: Snapshot) -> SampleTable:
    """List the samples and masks of `--data` and `--unlabeled` in `config`, through `snapshot`. No image is decoded.

    Raises:
        ChestlabError: If neither was given, or a set cannot be read.
    """
    data = config.data
    if not (data.path or data.unlabeled):
        raise ChestlabError("No data was given. Add --data with a sets.yaml or a labelled set, or --unlabeled.")
    name = ["to pretrain on", str(data.path), str(data.unlabeled), data.selection.model_dump(mode="json")]
    return snapshot.table(
        name, lambda: find_sets_to_pretrain_on(data.path, data.unlabeled, data.selection), data.cache, masks=True
    )


def load_pretraining_data(config: RunConfig, snapshot: Snapshot) -> PretrainingData:
    """Decode and split the images that `config` names, through `snapshot`. Each slice of a scan is a sample.

    Raises:
        ChestlabError: If the data cannot be read or split.
    """
    images = snapshot.images(pretraining_table(config, snapshot), config.preprocessing, "image", config.data.cache)
    # Two sets may rightly give one image different labels, but not call it both healthy and ill.
    groups = snapshot.groups(images.assign(label=healthy_or_ill(images)))
    split, probe = split_for_pretraining(images, groups, config.split, config.seed, config.split.probe_sites)
    train = split.part("train")
    # Where no stage learns from labels, MoCo takes every training image.
    if any(stage.learns_labels for stage in config.stages.values()):
        train = train.where(train.rows["label"] == "")
    return PretrainingData(split, train if len(train) else None, probe)
