"""All the pictures of a run, with nothing held out among those that are trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path

from chestlab.datamodules.groups import find_groups
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts import choose_classes, find_samples
from chestlab.datamodules.masks.pairs import load_for_masks, those_with_masks
from chestlab.datamodules.samples import PatientIds, SampleTable
from chestlab.datamodules.splits import Split, SplitSettings, divide_images, make_split
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.run.earlier_runs import EarlierRun, earlier_runs
from chestlab.experiments.run.split import load_split
from chestlab.experiments.run.stored import StoredRun, split_fingerprint
from chestlab.experiments.run.trained_on import Seen


@dataclass(frozen=True)
class RunData:
    split: Split
    fingerprint: str  # of the pictures, their labels and their split
    samples: str  # a fingerprint of the labelled set before it was split
    unlabeled: ImageSet | None
    pretrain: Split | None
    other_sets: list[str]  # fingerprints of those two, before anything was left out of them
    earlier: list[EarlierRun]  # the runs that the first weights or the segmenter come from
    notices: list[str]

    def trained_on(self) -> Seen:
        """All that any stage trains or chooses on, or an earlier run did."""
        sets = [self.split.part("train", "val"), self.unlabeled, self.pretrain and self.pretrain.part("train", "val")]
        seen = Seen.of(filter(None, sets), whole_volumes=self.split.kind != "random")
        return reduce(or_, [run.seen for run in self.earlier], seen)


def load_run_data(config: RunConfig, own: StoredRun | None, relatives: Sequence[StoredRun]) -> RunData:
    data = config.data
    if data.path is None:
        raise ChestlabError("No data was given. Add --data with a folder of images or a manifest.")
    if config.only_segments:
        return _of_segmenter(data.path, config)
    # Every path is looked at before any image is decoded.
    unlabeled_table = data.unlabeled and _other_set("--unlabeled", data.unlabeled, data.patient_ids, labelled=False)
    pretrain_table = data.pretrain and _other_set("--pretrain-data", data.pretrain, data.patient_ids, labelled=True)
    notices: list[str] = []
    earlier = earlier_runs(config, notices)

    split, fingerprint, samples = load_split(data.path, config, own, () if earlier else relatives, earlier)
    notices += split.images.table.notices + split.images.notices + split.notices
    if config.level == "auto" and split.images.level == "scan":
        notices.append(f"Each of the {len(split.images)} scans is one sample. To classify single slices: --level image")
    unlabeled, pretrain, other_sets = None, None, []
    if unlabeled_table:
        images = load_images(unlabeled_table, config.preprocessing, data.cache)
        other_sets.append(images.fingerprint())
        notices += [f"Unlabelled set: {notice}" for notice in unlabeled_table.notices + images.notices]
        unlabeled = without_held_out(images, split, "unlabelled set", notices)
    if pretrain_table:
        images = load_images(pretrain_table, config.preprocessing, data.cache)
        other_sets.append(images.fingerprint("label"))
        pretrain = make_split(without_held_out(images, split, "pretraining set", notices), SplitSettings(), config.seed)
        notices += [f"Pretraining set: {one}" for one in pretrain_table.notices + images.notices + pretrain.notices]
    return RunData(split, fingerprint, samples, unlabeled, pretrain, other_sets, earlier, notices)


def _of_segmenter(path: Path, config: RunConfig) -> RunData:
    images = load_for_masks(path, config.data.selection, config.preprocessing, config.data.cache)
    advice = "Expected `images/` beside `masks/`, or a manifest with a `mask` column."
    (stage,) = config.stages.values()
    images = those_with_masks(images, getattr(stage, "modality", "auto"), advice)
    split = divide_images(images, config.split, config.seed)
    notices = images.table.notices + images.notices + split.notices
    return RunData(split, split_fingerprint(split.images.rows), images.fingerprint(), None, None, [], [], notices)


def _other_set(option: str, path: Path, patient_ids: PatientIds, labelled: bool) -> SampleTable:
    try:
        return choose_classes(find_samples(path, labelled=labelled, patient_ids=patient_ids), None)
    except ChestlabError as error:
        advice = (
            f"\nThe --data options do not apply to {option}. Give it a manifest with just the rows and columns to use."
        )
        raise ChestlabError(f"{error}{advice * ('--data.' in str(error))}") from error


def without_held_out(images: ImageSet, split: Split, name: str, notices: list[str]) -> ImageSet:
    held_out = Seen.of([split.part("val", "test")], whole_volumes=split.kind != "random")
    if split.kind == "random":
        leaks = held_out.pictures_in(images, None)
    else:
        groups = find_groups(images).names
        leaks = held_out.pictures_in(images, groups) | held_out.patients_in(images, groups)
    if leaks.all():
        raise ChestlabError(f"The {name} {images.table.root} holds nothing but validation and test images.")
    if leaks.any():
        notices.append(f"Left out {leaks.sum()} images of the {name}: they show validation or test images or patients.")
    return images.where(~leaks)
