"""Keeping the test set out of a W&B sweep, whose trials are runs that an agent starts."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chestlab.experiments.config.documents import read_document
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.hubs.wandb_session import in_sweep


def sweep_defaults(config: RunConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested settings that make a sweep's trial leave its test set unused. Outside a sweep they are empty.

    Args:
        config: The trial's settings as they would be otherwise.
        overrides: The options that it was given, nested. `split.nested: false` among them turns this off.
    """
    if not in_sweep() or config.product != "classifier" or flatten(overrides).get("split.nested") is False:
        return {}
    chosen = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    swept = read_document(Path(chosen)) if chosen and Path(chosen).is_file() else {}
    # A trial's seed also draws its test set, and all trials must leave out the same one.
    varies_split = {"seed", "split.seed"} & set(swept) and config.split.test_seed is None
    return {"split": {"nested": True} | ({"test_seed": 0} if varies_split else {})}


def sweep_notice(config: RunConfig, folder: Path) -> str | None:
    """Return how to go on from the sweep's trial with `config` in `folder`, or None if this is no such trial."""
    if not (in_sweep() and config.split.nested):
        return None
    words = ["chestlab", "run", str(folder / "config.yaml"), "--split.nested", "false"]
    if config.split.test_seed is not None:
        words += ["--split.seed", str(config.split.test_seed)]
    for option, value in (("--folds", config.folds), ("--leave-out", config.leave_out)):
        words += [option, "null"] if value else []  # they would test on the images that the sweep chose on
    return (
        "This is a sweep's trial, so the test set was left unused, and the figures above are those of an inner split. "
        f"If it wins, score it once with: {shlex.join(words)}"
    )
