"""Doing a command's work in this process, or in one new process for each device."""

import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from chestlab.experiments.api.arguments import (
    Location,
    as_paths,
)
from chestlab.experiments.distributed.launch import launched_processes, relaunch

if TYPE_CHECKING:
    from chestlab.experiments.config.schema import HardwareSettings
    from chestlab.experiments.distributed.cluster import Cluster


T = TypeVar("T")
R = TypeVar("R")


def on_devices(
    hardware: "HardwareSettings",
    command: list[str],
    check: Callable[["Cluster"], T],
    work: Callable[["Cluster"], T],
    read: Callable[[T], R],
) -> R:
    """Do `work` in this process, or run `command` in one new process for each device. Then `read` the result."""
    from chestlab.experiments.distributed.cluster import Cluster, choose_device, join_cluster
    from chestlab.terminal import notify

    launched = launched_processes()
    if launched is None and hardware.devices > 1:
        # Bad input is reported once, and the cache is built once, before any other process starts.
        device = choose_device(hardware.accelerator, hardware.devices - 1, for_training=True)
        if device.type == "cpu" and hardware.accelerator == "auto":
            notify(f"No GPU was found, so the {hardware.devices} devices are processes on the CPU.")
        checked = check(Cluster(device))
        relaunch(hardware.devices, command)
        return read(checked)
    if launched and hardware.devices not in (1, launched):
        notify(f"The launcher started {launched} processes, which replaces the setting of {hardware.devices} devices.")
    with join_cluster(hardware.accelerator if hardware.slurm is None else "cpu") as cluster:  # a login node has no GPU
        done = work(cluster)
        return cluster.on_leader(lambda: read(done))


def command_line(
    name: str, subject: Location, overrides: dict[str, Any], out: Location | None, reuse: Any
) -> list[str]:
    """Return the command line that repeats this call in another process."""
    places = [f"--reuse={path}" for path in as_paths(reuse)]
    if out is not None:
        places.append(f"--out={out}")
    return [name, *places, f"--settings={json.dumps(overrides, default=os.fspath)}", os.fspath(subject)]
