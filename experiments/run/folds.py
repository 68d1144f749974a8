"""Planning a run with folds. Each fold is a run of its own, and the whole has no stages."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from chestlab.datamodules.attributes import column_of
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.stored import split_fingerprint


def fold_config(config: RunConfig, fold: int) -> RunConfig:
    split = config.split.model_dump() | {"folds": config.folds, "leave_out": config.leave_out, "fold": fold}
    member = config.split.model_validate(split | {"member": True})
    return config.model_copy(update={"folds": None, "leave_out": None, "split": member})


def repeated_fold(original: Path | None, number: int) -> Path | None:
    """That fold of the run whose config.yaml is being repeated, if it was begun."""
    fold = original and RunFolder(original).fold(number).path
    return fold if fold and (fold / "run.json").is_file() else None


def count_folds(config: RunConfig, first: Plan) -> int:
    if config.folds:
        return config.folds
    images = first.data.split.images
    return len(set(column_of(images, str(config.leave_out), "--leave-out")) - {""})


def whole_plan(config: RunConfig, folds: Sequence[Plan]) -> Plan:
    """A picture is a test picture if some fold tests it, and otherwise a training picture if some fold uses it."""
    first, split = folds[0], folds[0].data.split
    ids = split.images.rows["id"]
    sides = np.array([one.data.split.images.rows.set_index("id")["split"][ids] for one in folds])
    side = np.select([(sides == "test").any(axis=0), (sides != "unused").any(axis=0)], ["test", "train"], "unused")
    if config.leave_out:
        scheme = f"each {config.leave_out} left out in turn"
    else:
        scheme = f"the ensemble of {len(folds)} folds of the rest" if split.given else f"out of {len(folds)} folds"
    split = replace(split, images=split.images.assign(split=side.astype(object)), scheme=scheme)
    notices = list(dict.fromkeys(notice for one in folds for notice in one.data.notices))
    data = replace(first.data, split=split, fingerprint=split_fingerprint(split.images.rows), notices=notices)
    return Plan(config, data, first.target, [], {}, tuple(folds))
