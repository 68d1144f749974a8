"""Logging the load of a run's GPUs to W&B, whose own monitor is off because it would record the host's name."""

import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from chestlab.experiments.config.schema import HardwareSettings
from chestlab.experiments.reporting.wandb_runs import shielded

_EVERY_SECONDS = 15
_AXIS = "gpu/minutes"
# For each field of nvidia-smi, its key and the factor from percent or MiB.
_FIELDS = {"utilization.gpu": ("utilisation", 0.01), "memory.used": ("memory_gib", 1 / 1024)}


def gpus_of(hardware: HardwareSettings) -> list[str]:
    """Return the UUIDs of this machine's GPUs that a run on `hardware` uses. CUDA and nvidia-smi count differently."""
    count = 0 if hardware.accelerator == "cpu" or not torch.cuda.is_available() else torch.cuda.device_count()
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(min(count, hardware.devices))]


def gpu_figures(gpus: Sequence[str]) -> dict[str, float]:
    """Return the utilisation and the used memory of the `gpus` right now, by W&B key. What is unknown is left out."""
    command = ["nvidia-smi", f"--query-gpu=uuid,{','.join(_FIELDS)}", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    figures = {}
    for uuid, *cells in (line.split(", ") for line in listing.splitlines()):
        if uuid in gpus:
            for (name, factor), cell in zip(_FIELDS.values(), cells, strict=False):
                with suppress(ValueError):  # a partitioned GPU gives `[N/A]`
                    figures[f"gpu/{gpus.index(uuid)}/{name}"] = factor * float(cell)
    return figures


@contextmanager
def monitoring(run: Any, gpus: Sequence[str]) -> Iterator[None]:
    """Log the figures of the `gpus` to the W&B `run` at intervals, for the duration of the block.

    A thread does it, so that feature extraction and scoring are covered as well as training.
    """
    if not run or not gpus:
        yield
        return
    ended, begun = threading.Event(), time.monotonic()

    def watch() -> None:
        with shielded():
            run.define_metric("gpu/*", step_metric=_AXIS)
            while True:
                if figures := gpu_figures(gpus):
                    run.log(figures | {_AXIS: (time.monotonic() - begun) / 60})
                if ended.wait(_EVERY_SECONDS):
                    return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
