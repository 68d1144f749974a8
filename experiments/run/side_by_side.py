"""Assigning runs to workers, so that a stage that several of them share is trained only once."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.distributed.workers import Started, Workers
from chestlab.experiments.run.preparation import Prepared
from chestlab.experiments.run.repair import missing_results
from chestlab.experiments.store.folder import RunFolder
from chestlab.terminal import say


class RunsFailed(ChestlabError):
    """Some of the runs on workers have failed. `causes` has the cause for each of them, by its name."""

    def __init__(self, message: str, causes: dict[str, str]) -> None:
        super().__init__(message)
        self.causes = causes


class _Stage(NamedTuple):
    key: str
    folder: RunFolder
    name: str


@dataclass(frozen=True, eq=False)
class Job:
    """One run for a worker.

    Attributes:
        name: Its name in messages and logs.
        work: Carries it out. It is pickled, and called in another process.
        stages: The steps that it has.
        is_needed: Whether any of its results, or its W&B log, is still missing.
    """

    name: str
    work: Callable[[], None]
    stages: list[_Stage]
    is_needed: bool

    @classmethod
    def of(cls, name: str, run: Prepared, work: Callable[[], None]) -> Self:
        """Return the job called `name` that carries out the prepared `run` by calling `work`."""
        stages = [_Stage(step.key, one.folder, step.name) for one in run.folds or [run] for step in one.plan.steps]
        is_logged = run.plan.config.wandb.project is None or (run.folder / "wandb").is_dir()
        return cls(name, work, stages, not is_logged or bool(missing_results(run.folder)))

    def keys_to_come(self) -> set[str]:
        """Return the keys of its steps that are not done yet."""
        return {stage.key for stage in self.stages if not stage.folder.done(stage.name)}


def run_side_by_side(jobs: Sequence[Job], workers: Workers, root: Path) -> None:
    """Run `jobs` on `workers`, and write their output to logs under `root`.

    A job waits while an earlier one has yet to finish a stage that both need. A failure ends only its own job.

    Raises:
        RunsFailed: If any job failed, once all the others have ended.
    """
    unfinished, logs = [job for job in jobs if job.is_needed], root / "workers"
    running, failures = dict[int, tuple[Job, Started, float]](), dict[str, str]()
    say(f"{len(unfinished)} of {len(jobs)} runs to do, {workers.count} at a time. Their output is in {logs}.")
    logs.mkdir(parents=True, exist_ok=True)
    while unfinished:
        for place, (job, started, since) in list(running.items()):
            if started.done():
                cause = _cause_of_failure(started)
                say(f"{job.name}: {'failed' if cause else 'done'} after {time.monotonic() - since:.0f} s")
                if cause:
                    failures[job.name] = f"{cause} See {_log_of(job, logs)}."
                unfinished.remove(job)
                del running[place]
        if free := [place for place in range(workers.count) if place not in running]:
            ready = _ready(unfinished, [job for job, _, _ in running.values()])
            for place, job in zip(free, ready, strict=False):
                say(f"{job.name}: started")
                work = partial(_with_log, job.work, _log_of(job, logs).absolute())
                running[place] = job, workers.start(work, place, logs), time.monotonic()
        if running:
            time.sleep(0.2)
    if failures:
        listed = bullet_list(f"{name}: {cause}" for name, cause in failures.items())
        raise RunsFailed(
            f"{len(failures)} of {len(jobs)} runs failed. The others are kept, and the same command goes on from "
            f"here.{listed}",
            failures,
        )


def _ready(unfinished: list[Job], running: list[Job]) -> list[Job]:
    ready, to_come = list[Job](), set[str]()
    for job in unfinished:
        if job not in running and to_come.isdisjoint(stage.key for stage in job.stages):
            ready.append(job)
        to_come |= job.keys_to_come()
    return ready


def _log_of(job: Job, logs: Path) -> Path:
    return logs / f"{job.name.replace('/', '.').replace(' ', '-')}.log"


def _with_log(work: Callable[[], None], log: Path) -> str | None:
    with log.open("a", buffering=1, encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
        try:
            work()
        except (ChestlabError, OSError) as error:
            print(f"Error: {error}")
            return str(error)
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}"
    return None


def _cause_of_failure(started: Started) -> str | None:
    try:
        return started.result()
    except Exception as error:  # loky and submitit each have their own, for a process that was killed
        return f"Its process ended without a result ({type(error).__name__})."
