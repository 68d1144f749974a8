"""The identity of a run, and how a new command differs from the run that a folder holds."""

import json
from pathlib import Path
from typing import Any

from chestlab import __version__
from chestlab.experiments.config.documents import read_document
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.schema import OTHER_DATA, RunConfig
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.migrations import format_1_key
from chestlab.storage import fingerprint


def identity_of(plan: Plan) -> dict[str, Any]:
    """Return what identifies the run of `plan` in run.json: its settings, hashes of its data, and its steps' keys."""
    split = plan.data.split
    checkpoints = sorted({step.weights_hash for one in plan.folds or [plan] for step in one.steps if step.weights_hash})
    checkpoints += [
        one for each in plan.folds or [plan] for step in each.steps if (one := step.stage.inputs_hash(step))
    ]
    return {
        "settings": flatten(plan.config.shareable() | {"tree": plan.target.tree.to_list()}),
        "data": plan.data.fingerprint,
        "samples": plan.data.samples,
        "kept_together": split.kept_together,
        "given": split.given,
        "level": split.images.level,
        "scheme": split.scheme,
        "other_inputs": fingerprint([plan.data.other_sets, checkpoints]),
        "steps": {step.name: step.key for step in plan.steps},
    }


def short_hash(plan: Plan) -> str:
    """Return eight characters that identify `plan`, for the name of its folder.

    The steps' keys are left out, so that a job finds the folder again on hardware with another precision.
    """
    identity = identity_of(plan)
    return fingerprint(identity | {"steps": list(identity["steps"])})[:8]


def changed_settings(stored: dict[str, Any], config: RunConfig) -> list[str]:
    """Return the dotted keys in which `config` differs from the `stored` settings of a run.

    The class tree is not compared, because it depends on the data. A setting that is newer than the run counts only if
    it is switched on.
    """
    now, chosen = flatten(config.shareable()), flatten(config.model_dump(exclude_defaults=True))
    keys = dict.fromkeys([*stored, *(key for key in now if key in chosen and now[key] is not False)])
    return [key for key in keys if key.split(".")[0] != "tree" and stored.get(key) != now.get(key)]


def setting_changes(folder: RunFolder, config: RunConfig) -> list[str]:
    """Describe up to ten settings in which `config` differs from the run in `folder`."""
    before, now = folder.record()["identity"]["settings"], flatten(config.shareable())
    return [_change(key, before.get(key), now.get(key)) for key in changed_settings(before, config)[:10]]


def differences(folder: RunFolder, plan: Plan) -> list[str]:
    """Describe how `plan` differs from the run in `folder`. The list is empty if they are the same run.

    The steps' keys are not compared, so they may change between versions.
    """
    record, new = folder.record(), identity_of(plan)
    old = record["identity"]
    before, now = old["settings"]["tree"], new["settings"]["tree"]
    changes = setting_changes(folder, plan.config)
    if before != now:
        changes.append(_change("tree", before, now))
    if changes:
        return changes
    if old["data"] != new["data"]:
        return ["the images, their labels or their split have changed"]
    if list(old["steps"]) != list(new["steps"]):
        return [_change("the order of stages", list(old["steps"]), list(new["steps"]))]
    same_inputs = old.get("other_inputs") == new["other_inputs"]
    if same_inputs or (record["chestlab"] != __version__ and _may_have_the_same_inputs(folder, plan)):
        return []
    return ["the pretraining data, a checkpoint or the masks have changed"]


def _may_have_the_same_inputs(folder: RunFolder, plan: Plan) -> bool:
    """Another version may have read other images from the same sets, so equal paths are accepted too."""
    if folder.record()["identity"]["steps"] == {step.name: format_1_key(step) for step in plan.steps}:
        return True
    return _other_paths(read_document(folder / "config.yaml")) == _other_paths(plan.config.model_dump())


def _other_paths(settings: dict[str, Any]) -> dict[str, Path]:
    return {
        key: Path(str(value)).expanduser().resolve()
        for key, value in flatten(settings).items()
        if value and (key in [f"data.{name}" for name in OTHER_DATA] or key.endswith("network.checkpoint"))
    }


def _change(what: str, before: Any, now: Any) -> str:
    return f"{what} was {json.dumps(before)} and is now {json.dumps(now)}"
