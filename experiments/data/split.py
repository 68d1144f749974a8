"""Choosing a run's split: the one that it stored, that of a run that it reuses, or a new one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from chestlab.datamodules.attributes import column_of
from chestlab.datamodules.corrections import Corrections, read_corrections
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.samples import Sample, SampleTable
from chestlab.datamodules.sets import Data, as_paths, find_sets_to_train_on, is_one_plain_set
from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits.groups import Groups
from chestlab.datamodules.splits.splitting import Split, crossing_groups, make_split
from chestlab.errors import ChestlabError, Concern, some_of
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.data.earlier_runs import EarlierRun, Exposure, with_unseen_held_out_sets
from chestlab.experiments.store.migrations import selection_as_it_ran
from chestlab.experiments.store.stored import StoredRun, split_fingerprint

_CONTENT = len("img-") + 16  # the part of an id that comes from the file


class RunSplit(NamedTuple):
    """A split, and the hashes by which a run recognises it."""

    split: Split
    fingerprint: str  # a hash of the rows of splits.csv
    samples: str  # a fingerprint of the data as it was read, before it was split


def labelled_table(path: Data, config: RunConfig, snapshot: Snapshot, own: StoredRun | None = None) -> SampleTable:
    """List the samples and masks of `--data`. No image is decoded.

    Args:
        path: The set or sets.
        config: The run's settings, which choose rows and columns.
        snapshot: Remembers the table, so that it is read once.
        own: The run that is being resumed, whose version may have read labels differently.

    Raises:
        ChestlabError: If the data cannot be read.
    """
    selection = selection_as_it_ran(config.data.selection, own)
    name = ["--data", str(path), selection.model_dump(mode="json")]
    return snapshot.table(name, lambda: find_sets_to_train_on(path, selection), config.data.cache, masks=True)


def load_split(
    path: Data,
    config: RunConfig,
    own: StoredRun | None,
    relatives: Sequence[StoredRun],
    earlier: Sequence[EarlierRun],
    snapshot: Snapshot,
) -> RunSplit:
    """Decode the labelled images, and split them or restore their split.

    A stored split that no longer fits the data is ignored. The run folder then rejects the new split as a different
    run.

    Args:
        path: The set or sets.
        config: The run's settings.
        own: What the run's folder holds already, if it is being resumed.
        relatives: Other runs, whose split is reused if it fits and does not leak.
        earlier: The runs whose training images must stay out of the held-out splits.
        snapshot: Remembers what was read.

    Raises:
        ChestlabError: If the data cannot be read or split.
    """
    data = config.data
    try:
        table = labelled_table(path, config, snapshot, own)
        level = own.identity["level"] if own and config.level == "auto" else config.level
        images = snapshot.images(table, config.preprocessing, level, data.cache)
    except ChestlabError:
        if own and (kept := _as_it_was_read(own, path, None, config, snapshot)):
            return kept
        raise
    listed, corrections = images, _corrections(data.corrections, images, snapshot)
    if corrections:
        images = corrections.applied_to(listed)
    elif own and not _fits(own, images) and (kept := _as_it_was_read(own, path, table, config, snapshot)):
        return kept

    groups = snapshot.groups(listed)
    names = None if config.split.kind == "random" else groups.names
    exposures = [
        snapshot.about(listed, [str(run.path), config.split.kind], partial(run.exposure, listed, names))
        for run in earlier
    ]
    if own and _fits(own, images):
        with suppress(ChestlabError):  # its split stands even if no new one could be made
            if (new := _new(listed, groups, config, exposures, corrections)).fingerprint == own.identity["data"]:
                return new
        return _keep(own, images, groups)
    new = _new(listed, groups, config, exposures, corrections)
    if new.fingerprint not in [relative.identity["data"] for relative in relatives]:
        for relative in relatives:
            if _fits(relative, images) and not _leaks(relative, images, groups):
                return _keep(relative, images, groups)
    return new


def _corrections(file: Path | None, images: ImageSet, snapshot: Snapshot) -> Corrections | None:
    if file is None:
        return None
    return snapshot.about(images, ["corrections", str(file)], lambda: Corrections(file, read_corrections(file), images))


def _new(
    images: ImageSet, groups: Groups, config: RunConfig, exposures: Sequence[Exposure], corrections: Corrections | None
) -> RunSplit:
    """The split is drawn before the corrections apply, so that they move no patient into or out of the test set."""
    settings = config.split
    split = make_split(images, settings, config.seed, groups)
    if exposures:
        if settings.nested:  # the real test set takes unseen groups in place of seen ones, so those stay out too
            real = make_split(images, settings.outer, config.seed, groups)
            tested = with_unseen_held_out_sets(real, exposures, real.given).images.rows["split"] == "test"
            split = replace(split, images=split.images.assign(split=split.images.rows["split"].mask(tested, "unused")))
        test_is_fixed = split.given or settings.member or bool(settings.leave_out)
        split = with_unseen_held_out_sets(split, exposures, test_is_fixed)
    if corrections:
        split = replace(split, images=corrections.applied_to(split.images), notices=split.notices + corrections.notices)
        images = corrections.applied_to(images)
    return RunSplit(split, split_fingerprint(split.images.rows), _samples(images, config.split.leave_out))


def _samples(images: ImageSet, left_out: str | None) -> str:
    if left_out:
        images = images.assign(
            split=column_of(images, left_out, "--leave-out").mask(images.rows["split"] == "unused", "unused")
        )
    return images.fingerprint("label", "patient", "split")


def _samples_as_in(stored: StoredRun, images: ImageSet) -> str:
    return _samples(images, stored.identity["settings"].get("split.leave_out"))


def _fits(stored: StoredRun, images: ImageSet) -> bool:
    if not stored.is_older and stored.identity["samples"] != _samples_as_in(stored, images):
        return False
    before, now = (set(zip(rows["id"], rows["label"], strict=True)) for rows in (stored.rows, images.rows))
    return before == now


def _stored_rows(stored: StoredRun, images: ImageSet) -> pd.DataFrame:
    """Return each image's stored group, split and `position`. A slice that was not stored gets those of its file."""
    rows = stored.rows.assign(position=stored.rows.index)
    by_id = rows.set_index("id").reindex(images.rows["id"]).reset_index(drop=True)
    by_file = rows.drop_duplicates("file").set_index("file").reindex(images.rows["file"]).reset_index(drop=True)
    return by_id[["group", "split", "position"]].fillna(by_file)


def _leaks(stored: StoredRun, images: ImageSet, groups: Groups) -> list[str]:
    if stored.identity["kept_together"] == "nothing":
        return []
    return crossing_groups(_stored_rows(stored, images).assign(group=groups.names))


def _keep(stored: StoredRun, images: ImageSet, groups: Groups) -> RunSplit:
    notices = ["The run keeps its stored images, labels and split, which a new run would read or divide differently."]
    if leaks := _leaks(stored, images, groups):
        notices.append(
            Concern(
                f"That split has {len(leaks)} patients or images in more than one split ({some_of(leaks, 3)}), "
                "so its figures are too high. A new run, with another --out, keeps them together."
            )
        )
    rows, identity = _stored_rows(stored, images), stored.identity
    kept = images.assign(group=rows["group"], split=rows["split"])
    kept = replace(kept, rows=kept.rows.iloc[rows["position"].argsort(kind="stable")].reset_index(drop=True))
    split = Split(
        kept,
        identity["kept_together"],
        identity["given"],
        notices,
        identity["settings"]["split.nested"],
        identity["scheme"],
    )
    return RunSplit(split, identity["data"], _samples_as_in(stored, images))


def _as_it_was_read(
    own: StoredRun, data: Data, table: SampleTable | None, config: RunConfig, snapshot: Snapshot
) -> RunSplit | None:
    """Restore the files and labels in splits.csv, which an older chestlab read differently. None if they changed."""
    if not is_one_plain_set(data):
        return None
    path, files = as_paths(data)[0], own.rows.drop_duplicates("file").set_index("file")
    if not own.is_older or not path.exists() or (table and _has_changed(files["label"], table, path)):
        return None
    today = {sample.path: sample for sample in table.samples} if table else {}
    samples = [today.get(file, Sample(file))._replace(label=label) for file, label in files["label"].items()]
    root, layout = (path.parent, "manifest") if path.is_file() else (path, "class folders")
    as_stored = SampleTable(root, table.layout if table else layout, samples, patient_ids=config.data.patient_ids)
    table = snapshot.table(["as stored", str(path), samples], lambda: as_stored, config.data.cache, masks=True)
    images = load_images(table, config.preprocessing, config.data.cache, allow_unreadable=True)
    then = images.rows["file"].map(files["id"])
    if images.unreadable or (images.rows["id"].str[:_CONTENT] != then.str[:_CONTENT]).any():
        return None
    if not own.is_finished and set(images.rows["id"]) != set(own.rows["id"]):
        raise ChestlabError(
            f"{own.path} was begun by chestlab {own.version}, which took wrong images from this data, such as a "
            "scanner's localizers. It cannot be finished on them. Choose another --out."
        )
    return _keep(own, images, snapshot.groups(images))


def _has_changed(stored_labels: pd.Series, table: SampleTable, path: Path) -> bool:
    """Return whether the data itself has changed, as opposed to how it is read.

    A newer version may leave files out and rename classes, but adds files only from the further sheets of a workbook.
    """
    now = pd.DataFrame(table.samples)
    before = now["path"].map(stored_labels)
    added = before.isna().any() and path.suffix.lower() != ".xlsx"
    return bool(added or (now["label"].groupby(before).nunique() > 1).any())
