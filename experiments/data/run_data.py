"""Loading all sets of a run, and removing validation and test images from the sets that it trains on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts.unused_columns import notices_when_using
from chestlab.datamodules.masks.pairs import load_for_masks, those_with_masks
from chestlab.datamodules.samples import SampleTable
from chestlab.datamodules.sets import Data, find_sets, find_sets_to_train_on
from chestlab.datamodules.skipped import Skipped
from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits.settings import SplitSettings
from chestlab.datamodules.splits.splitting import Split, divide_images, make_split
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import DataSettings, RunConfig
from chestlab.experiments.data.earlier_runs import EarlierRun, earlier_runs
from chestlab.experiments.data.pretraining import load_pretraining_data
from chestlab.experiments.data.split import load_split
from chestlab.experiments.store.stored import StoredRun, split_fingerprint
from chestlab.experiments.store.trained_on import Seen


@dataclass(frozen=True)
class RunData:
    """All images of a run.

    Attributes:
        split: The labelled images, each with its split.
        fingerprint: A hash of those images, their labels and their split.
        samples: A hash of the labelled set before it was split.
        unlabeled: The images of `--unlabeled`.
        pretrain: The images of `--pretrain-data`, with a split of their own.
        other_sets: Hashes of those two sets, before anything was removed from them.
        earlier: The runs that the initial weights or the segmenter come from.
        notices: Messages for the user about the data.
        snapshot: The snapshot through which all of this was read.
        skipped: The rows that were skipped, in all sets.
        probe: The images on which pretraining is monitored.
    """

    split: Split
    fingerprint: str
    samples: str
    unlabeled: ImageSet | None
    pretrain: Split | None
    other_sets: list[str]
    earlier: list[EarlierRun]
    notices: list[str]
    snapshot: Snapshot
    skipped: list[Skipped]
    probe: ImageSet | None = None

    def trained_on(self) -> Seen:
        """Return everything that a stage of this run, or an earlier run, trains or validates on."""
        pretrain = self.pretrain.part("train", "val") if self.pretrain else None
        sets = [self.split.part("train", "val"), self.unlabeled, pretrain]
        seen = Seen.of(filter(None, sets), whole_volumes=self.split.kind != "random")
        return reduce(or_, [run.seen for run in self.earlier], seen)


def load_run_data(
    config: RunConfig, own: StoredRun | None, relatives: Sequence[StoredRun], snapshot: Snapshot
) -> RunData:
    """Read, decode and split all sets of a run.

    Args:
        config: The run's settings.
        own: What the run's folder holds already, if it is being resumed.
        relatives: Other runs, whose split is reused if it fits.
        snapshot: Remembers what was read, so that folds and variants see the same data.

    Raises:
        ChestlabError: If no data was given, or a set cannot be read or split.
    """
    data = config.data
    if config.product == "backbone":
        return _of_backbone(config, snapshot)
    if data.path is None:
        raise ChestlabError("No data was given. Add --data with a folder of images, a manifest or a sets.yaml.")
    if config.product == "segmenter":
        return _of_segmenter(data.path, config, snapshot)
    # Every path is looked at before any image is decoded.
    unlabeled_table = data.unlabeled and _other_set("--unlabeled", data.unlabeled, data, snapshot, labelled=False)
    pretrain_table = data.pretrain and _other_set("--pretrain-data", data.pretrain, data, snapshot, labelled=True)
    notices: list[str] = []
    earlier = earlier_runs(config, notices, snapshot)

    split, fingerprint, samples = load_split(data.path, config, own, () if earlier else relatives, earlier, snapshot)
    notices += _table_notices(split.images, config) + split.images.notices + split.notices
    if config.level == "auto" and split.images.level == "scan":
        notices.append(f"Each of the {len(split.images)} scans is one sample. To classify single slices: --level image")
    unlabeled, pretrain, other_sets = None, None, []
    if unlabeled_table:
        images = snapshot.images(unlabeled_table, config.preprocessing, "image", data.cache)
        other_sets.append(images.fingerprint())
        notices += [f"Unlabelled set: {notice}" for notice in unlabeled_table.notices + images.notices]
        unlabeled = without_held_out(images, split, "unlabelled set", notices, snapshot)
    if pretrain_table:
        images = snapshot.images(pretrain_table, config.preprocessing, "image", data.cache)
        other_sets.append(images.fingerprint("label"))
        images = without_held_out(images, split, "pretraining set", notices, snapshot)
        pretrain = make_split(images, SplitSettings(), config.seed, snapshot.groups(images))
        notices += [f"Pretraining set: {one}" for one in pretrain_table.notices + images.notices + pretrain.notices]
    skipped = [row for one in (split.images, unlabeled, pretrain and pretrain.images) if one for row in one.skipped]
    return RunData(split, fingerprint, samples, unlabeled, pretrain, other_sets, earlier, notices, snapshot, skipped)


def _table_notices(images: ImageSet, config: RunConfig) -> list[str]:
    return notices_when_using(images.table, [*config.evaluation.by, config.leave_out, config.split.leave_out])


def _of_segmenter(path: Data, config: RunConfig, snapshot: Snapshot) -> RunData:
    images = load_for_masks(path, config.data.selection, config.preprocessing, config.data.cache, snapshot)
    advice = "Expected `images/` beside `masks/`, or a manifest with a `mask` column."
    (stage,) = config.stages.values()
    images = those_with_masks(images, getattr(stage, "modality", "auto"), advice)
    split = divide_images(images, config.split, config.seed, snapshot.groups(images))
    notices = _table_notices(images, config) + images.notices + split.notices
    fingerprint = split_fingerprint(split.images.rows)
    return RunData(
        split, fingerprint, images.fingerprint(), None, None, [], [], notices, snapshot, list(images.skipped)
    )


def _of_backbone(config: RunConfig, snapshot: Snapshot) -> RunData:
    notices: list[str] = []
    earlier = earlier_runs(config, notices, snapshot)
    split, unlabeled, probe = load_pretraining_data(config, snapshot)
    images = split.images
    columns = [column for stage in config.stages.values() for column in getattr(stage, "columns", [])]
    notices += notices_when_using(images.table, columns) + images.notices + split.notices
    fingerprints = split_fingerprint(images.rows), images.fingerprint("label", "patient")
    return RunData(split, *fingerprints, unlabeled, None, [], earlier, notices, snapshot, list(images.skipped), probe)


def _other_set(option: str, path: Data, data: DataSettings, snapshot: Snapshot, labelled: bool) -> SampleTable:
    selection = data.selection.for_other_sets()

    def find() -> SampleTable:
        return find_sets_to_train_on(path, selection) if labelled else find_sets(path, selection, labelled=False)

    try:
        return snapshot.table([option, str(path), selection.model_dump(mode="json")], find, data.cache, masks=False)
    except ChestlabError as error:
        if not re.search(r"--data\.(?!skip_bad|patient_ids)", str(error)):
            raise
        advice = (
            f"Of the --data options, only skip_bad and patient_ids apply to {option}. A sets.yaml takes the others."
        )
        raise ChestlabError(f"{error}\n{advice}") from error


def without_held_out(images: ImageSet, split: Split, name: str, notices: list[str], snapshot: Snapshot) -> ImageSet:
    """Remove a run's validation and test images from another set. With a grouped split, their patients go too.

    Args:
        images: The other set.
        split: The run's split.
        name: What messages call the other set.
        notices: Gets a message if anything was removed.
        snapshot: Provides the groups of `images`.

    Returns:
        The images that are safe to train on.

    Raises:
        ChestlabError: If none is left.
    """
    # A nested split leaves the real test set unused, and it must not come back through another set.
    names = ("val", "test", "unused") if split.nested else ("val", "test")
    held_out = Seen.of([split.part(*names)], whole_volumes=split.kind != "random")
    if split.kind == "random":
        leaks = held_out.images_in(images, None)
    else:
        groups = snapshot.groups(images).names
        leaks = held_out.images_in(images, groups) | held_out.patients_in(images, groups)
    if leaks.all():
        raise ChestlabError(f"The {name} {images.table.name} holds nothing but validation and test images.")
    if leaks.any():
        notices.append(f"Left out {leaks.sum()} images of the {name}: they show validation or test images or patients.")
    return images.where(~leaks)
