"""Logging to Weights & Biases, with one W&B run for each run folder.

wandb is imported only if a project is set, and no failure of it ends a run.
"""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
from pytorch_lightning.loggers import Logger, WandbLogger

from chestlab.environment import environment
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.schema import WandbSettings
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import RunFolder
from chestlab.storage import write_file
from chestlab.terminal import notify

# Left to itself, wandb records the host, arguments, paths, git remote and console, any of which can name a patient.
_PRIVATE: dict[str, Any] = {
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "console": "off",
    "host": "chestlab",
    "program": "chestlab",
    "quiet": True,
}
_PATIENCE_SECONDS: dict[str, Any] = {"init_timeout": 30, "login_timeout": 60, "finish_timeout": 300}


class Tracker:
    """Logs the run with this `plan` and `folder` to W&B. It sends nothing outside `session`, or without a project."""

    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder = plan, folder
        self._run: Any = None  # set on the leader alone

    @contextmanager
    def session(self) -> Iterator[None]:
        """Start or resume the W&B run for the duration of the block. Only the leader calls this."""
        plan, settings = self._plan, self._plan.config.wandb
        split, run_id = plan.data.split, self._folder.record()["wandb_id"]
        facts = {
            "tree": str(plan.target.tree.to_list()),
            "data.fingerprint": plan.data.fingerprint,
            "data.layout": split.images.table.layout,
            "data.synthetic": split.images.table.synthetic,
            "split.kept_together": split.kept_together,
        }
        name = settings.name or f"{plan.config.recipe}-{split.kind}-{run_id[:6]}"
        config = flatten(plan.config.shareable() | facts)
        with _wandb_run(settings, self._folder.path, id=run_id, name=name, config=config) as self._run:
            steps = plan.steps if self._run else []
            for step in steps:
                with _shielded():
                    self._run.define_metric(stage_key(step.name, "*"), step_metric=stage_key(step.name, "step"))
                # Offline, wandb cannot resume, and a later sync replaces an earlier one. So each start resends all.
                if not self._run.resumed:
                    self.replay(step)
            yield

    def loggers(self, stage: str) -> list[Logger]:
        """Return the Lightning loggers for `stage`: that of W&B, and then a new instance of each of the user's."""
        config = self._plan.config
        own = [logger.build(must_be=Logger, name=stage, save_dir=self._folder / "logs") for logger in config.loggers]
        return own if config.wandb.project is None else [_StageLogger(self, stage, self._run), *own]

    def log(self, stage: str, metrics: Mapping[str, float], step: int | None) -> None:
        """Send `metrics` under the name of `stage`, at that stage's own `step`."""
        if self._run:
            with _shielded():
                self._run.log({stage_key(stage, name): value for name, value in {**metrics, "step": step}.items()})

    def replay(self, step: Step) -> None:
        """Send the epochs that are already in the history.csv of `step`."""
        if not self._run:
            return
        for row in self._folder.history(step.name).to_dict("records"):
            known = {name: value for name, value in row.items() if name != "seconds" and pd.notna(value)}
            self.log(step.name, known, row["step"])

    def log_results(self) -> None:
        """Send the results of the finished run."""
        if self._run:
            with _shielded():
                from chestlab.experiments.reporting.tracking_results import log_results

                log_results(self._run, self._plan, self._folder)


def log_study_table(settings: WandbSettings, name: str, table: pd.DataFrame, folder: Path) -> None:
    """Send a study's table to a W&B run of its own, which stays the same when the study is resumed.

    Args:
        settings: The W&B settings. Without a project, nothing is sent.
        name: The study's name.
        table: The rows of results.csv.
        folder: The study's folder, which keeps the id of the W&B run.
    """
    if settings.project is None:
        return
    id_file = folder / ".wandb_id"
    if not id_file.is_file():
        write_file(id_file, secrets.token_hex(5))
    with _wandb_run(settings, folder, id=id_file.read_text(), name=f"{name}, table", job_type="study") as run:
        if run:
            with _shielded():
                import wandb

                run.log({"study/results": wandb.Table(dataframe=table)})


def stage_key(stage: str, name: str) -> str:
    """Return the W&B key of the metric `name` of `stage`. Dots become slashes, because W&B reads dots as nesting."""
    return f"{stage}/{name}".replace(".", "/")


def is_offline(settings: WandbSettings) -> bool:
    """Return whether `settings` or `WANDB_MODE` ask for offline logging."""
    return settings.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")


def check_login(seconds: float) -> str | None:
    """Return why W&B cannot be used online, or None if the login works within `seconds`.

    The check runs in a separate process, because the client would retry forever.
    """
    script = "import sys, wandb; sys.exit(0 if wandb.login(verify=True, prompt=False) else 'there is no login')"
    options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "text": True}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Path(scratch, "log").open("w+") as log:
        env = {"WANDB_ERROR_REPORTING": "false", "WANDB_DIR": scratch, "WANDB_CACHE_DIR": scratch, **os.environ}
        try:
            if not subprocess.call([sys.executable, "-c", script], stderr=log, env=env, timeout=seconds, **options):
                return None
        except subprocess.TimeoutExpired:
            return f"the server did not accept the login within {seconds:g} s"
        log.seek(0)
        return log.read().strip().rpartition("\n")[2]


@contextmanager
def _wandb_run(settings: WandbSettings, folder: Path, **options: Any) -> Iterator[Any]:
    """Yields None if W&B is off, or does not start even offline."""
    if settings.project is None:
        yield None
        return
    run, exit_code, own = None, 1, folder.absolute() / "wandb"
    # By default tables and artifacts wait under the user's home, which may be read-only and is not copied with the run.
    places = {"WANDB_DATA_DIR": str(own), "WANDB_CACHE_DIR": os.environ.get("WANDB_CACHE_DIR") or str(own / "cache")}
    with environment(places):
        with _shielded():
            run = _start(settings, folder, options)
        try:
            yield run
            exit_code = 0
        finally:
            if run:
                with _shielded():
                    run.finish(exit_code)


def _start(settings: WandbSettings, folder: Path, options: dict[str, Any]) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    timeouts: dict[str, Any] = {
        name: os.environ.get(f"WANDB_{name.upper()}", limit) for name, limit in _PATIENCE_SECONDS.items()
    }
    options = options | settings.model_dump(include={"project", "entity", "group"})
    options |= {"tags": settings.tags or None, "dir": folder, "settings": wandb.Settings(**_PRIVATE, **timeouts)}
    if not is_offline(settings):
        try:
            return wandb.init(**options, resume="allow")
        except Exception as error:
            notify(f"W&B cannot be used online ({error}). Logging to {folder / 'wandb'}, for `wandb sync` later.")
            wandb.teardown()  # wandb's service still holds the id of the failed start
    return wandb.init(**options, mode="offline")


@contextmanager
def _shielded() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _report_once(str(error))


@cache
def _report_once(cause: str) -> None:
    notify(f"W&B failed ({cause}). The run goes on, and its local logs are complete.")


class _StageLogger(WandbLogger):
    """Logs into the run folder's one W&B run, under the stage's name and on the stage's own step axis."""

    def __init__(self, tracker: Tracker, stage: str, run: Any) -> None:
        super().__init__(experiment=run)
        self._tracker, self._stage, self._run = tracker, stage, run

    @property
    def experiment(self) -> Any:
        return self._run  # never start a run of its own, as the base class would

    def log_hyperparams(self, params: Any) -> None:
        pass  # the run's config has them all, flat and without paths

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning counts epochs and steps from 0, and history.csv from 1.
        epoch = {"epoch": metrics["epoch"] + 1} if "epoch" in metrics else {}
        self._tracker.log(self._stage, {**metrics, **epoch}, (step or 0) + 1)
