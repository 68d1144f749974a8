"""Planning a run with folds. Each fold is a run of its own, and the whole has no stages."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from chestlab.datamodules.splits.splitting import join_folds
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.stored import split_fingerprint


def fold_config(config: RunConfig, fold: int) -> RunConfig:
    """Return the settings of the single run that trains one `fold` of `config`."""
    split = config.split.model_dump() | {"folds": config.folds, "leave_out": config.leave_out, "fold": fold}
    member = config.split.model_validate(split | {"member": True})
    return config.model_copy(update={"folds": None, "leave_out": None, "split": member})


def repeated_fold(original: Path | None, number: int) -> Path | None:
    """Return the folder of fold `number` of the `original` run that is being repeated, or None if it never began."""
    fold = original and RunFolder(original).fold(number).path
    return fold if fold and (fold / "run.json").is_file() else None


def whole_plan(config: RunConfig, folds: Sequence[Plan]) -> Plan:
    """Return the plan of the whole run with the settings `config`, from the plans of its `folds`."""
    first, split = folds[0], join_folds([one.data.split for one in folds], config.leave_out)
    notices = list(dict.fromkeys(notice for one in folds for notice in one.data.notices))
    data = replace(first.data, split=split, fingerprint=split_fingerprint(split.images.rows), notices=notices)
    return Plan(config, data, first.target, [], {}, tuple(folds))
