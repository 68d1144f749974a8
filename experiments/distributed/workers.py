"""Workers that train whole runs at the same time: one process for each local device, or SLURM jobs."""

import math
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import torch
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from tqdm import tqdm

from chestlab.cores import threads_for_each
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import HardwareSettings
from chestlab.experiments.distributed.cluster import choose_device
from chestlab.experiments.distributed.launch import end_with_parent

Work = Callable[[], str | None]  # returns the error message if it failed, and otherwise None


class Started(Protocol):
    """Work that has been handed to a worker, such as a `Future` or a submitit job."""

    def done(self) -> bool:
        """Return whether the work has ended."""

    def result(self) -> str | None:
        """Return the work's error message, or None if it succeeded."""


class Workers(Protocol):
    """A fixed number of workers, each of which trains one run at a time."""

    count: int

    def start(self, work: Work, place: int, folder: Path) -> Started:
        """Start `work` on the idle worker with the index `place`. A scheduler writes its own logs under `folder`."""

    def close(self) -> None:
        """Stop all work that is still running, and free the devices. A later `start` takes them again."""


@contextmanager
def open_workers(hardware: HardwareSettings) -> Iterator[Workers | None]:
    """Yield the workers that `hardware` asks for, or None if runs are to go one after another in this process.

    Raises:
        ChestlabError: If there are too few GPUs, or SLURM is asked for and cannot be used.
    """
    if not hardware.has_workers:
        yield None
        return
    workers = _LocalWorkers(hardware) if hardware.slurm is None else _SlurmWorkers(hardware)
    try:
        yield workers
    finally:
        workers.close()


def worker_environments(count: int, accelerator: str) -> list[dict[str, str]]:
    """Return the environment variables for each of `count` workers on the `accelerator`.

    Each worker gets an equal share of the cores, and one of the GPUs that this process sees.

    Raises:
        ChestlabError: If there are fewer usable GPUs than workers.
    """
    threads = {"OMP_NUM_THREADS": threads_for_each(count)}
    if choose_device(accelerator, count - 1, for_training=True).type != "cuda":
        return [threads] * count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    return [threads | {"CUDA_VISIBLE_DEVICES": gpu.strip()} for gpu in gpus[:count]]


class _LocalWorkers:
    """A separate one-process pool for each worker, so that a crash does not affect the other runs.

    loky's processes, unlike those of multiprocessing, do not run the user's script again.
    """

    def __init__(self, hardware: HardwareSettings) -> None:
        self.count = hardware.workers
        self._environments = worker_environments(self.count, hardware.accelerator)
        self._pools = {place: self._pool(place) for place in range(self.count)}

    def start(self, work: Work, place: int, folder: Path) -> Future[str | None]:
        if place in self._pools:
            with suppress(BrokenProcessPool):
                return self._pools[place].submit(work)
        self._pools[place] = self._pool(place)
        return self._pools[place].submit(work)

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].shutdown(kill_workers=True)

    def _pool(self, place: int) -> Any:
        pool = ProcessPoolExecutor(1, initializer=_get_ready, initargs=(os.getpid(),), env=self._environments[place])
        pool.submit(int)  # starts the process, which then does its imports while this one plans
        return pool


def _get_ready(parent: int) -> None:
    end_with_parent(parent)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leave behind
    import_module("chestlab.experiments.run.runner")


def slurm_options(hardware: HardwareSettings) -> dict[str, Any]:
    """Return `hardware.slurm` with its defaults filled in, as the options of submitit.

    Raises:
        ChestlabError: If `time` or `max_num_timeout` cannot be read.
    """
    given = hardware.slurm or {}
    options = {"job_name": "chestlab", "time": 240, "cpus_per_task": 4, "max_num_timeout": 20} | given
    if hardware.accelerator != "cpu" and not any(key.startswith(("gpus", "gres")) for key in given):
        options["gpus_per_node"] = 1
    timeouts = options["max_num_timeout"]
    if not isinstance(timeouts, int) or timeouts < 1:
        raise ChestlabError(f"--hardware.slurm.max_num_timeout must be a whole number of at least 1, not {timeouts}.")
    return options | {"time": _minutes(str(options["time"]))}


def _minutes(time: str) -> int:
    """Convert a time limit in any format of sbatch to minutes, which submitit needs when the job is about to end."""
    forms = (r"(?P<m>\d+)(:(?P<s>\d+))?", r"(?P<h>\d+):(?P<m>\d+):(?P<s>\d+)")
    with_days = r"(?P<d>\d+)-(?P<h>\d+)(:(?P<m>\d+)(:(?P<s>\d+))?)?"
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return 0  # which sbatch reads as no limit
    for form in (*forms, with_days):
        if found := re.fullmatch(form, time):
            seconds = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
            return math.ceil(sum(seconds[unit] * int(count) for unit, count in found.groupdict("0").items()) / 60)
    raise ChestlabError(f"--hardware.slurm.time is minutes, HH:MM:SS or DAYS-HH:MM:SS, and not '{time}'.")


class _SlurmWorkers:
    def __init__(self, hardware: HardwareSettings) -> None:
        try:
            import submitit
        except ModuleNotFoundError:
            raise ChestlabError("--hardware.slurm needs submitit: pip install '.[slurm]'") from None
        if not shutil.which("sbatch"):
            raise ChestlabError("--hardware.slurm submits jobs, but this machine has no sbatch. Use a login node.")
        self.count, self._submitit, self._options = hardware.workers, submitit, slurm_options(hardware)
        self._timeouts = self._options.pop("max_num_timeout")
        self._jobs: list[Any] = []

    def start(self, work: Work, place: int, folder: Path) -> Started:
        executor = self._submitit.SlurmExecutor(folder / "slurm", max_num_timeout=self._timeouts)
        try:
            executor.update_parameters(**self._options)
            self._jobs.append(executor.submit(_Requeued(work)))
        except (ValueError, self._submitit.core.utils.FailedJobError) as error:
            raise ChestlabError(f"The job was not submitted. Check --hardware.slurm: {error}") from None
        return self._jobs[-1]

    def close(self) -> None:
        for job in self._jobs:
            if not job.done():
                job.cancel(check=False)


class _Requeued:
    """Work that submitit resubmits when its job runs out of time or is preempted. The run then resumes."""

    def __init__(self, work: Work) -> None:
        self._work = work

    def __call__(self) -> str | None:
        return self._work()

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)
