"""Logging to Weights & Biases, with one W&B run for each run folder.

wandb is imported only if a project is set, and no failure of it ends a run.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from pytorch_lightning.loggers import Logger, WandbLogger

from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.schema import WandbSettings
from chestlab.experiments.reporting.gpu_monitor import gpus_of, monitoring
from chestlab.experiments.reporting.wandb_runs import lasting_id, shielded, wandb_run
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import RunFolder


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
        used = [*plan.config.checkpoints, *filter(None, [plan.config.data.masks])]
        job_type = "fold" if plan.config.split.member else "train"
        options = {"id": run_id, "name": name, "config": config, "job_type": job_type}
        with wandb_run(settings, self._folder.path, used, **options) as self._run:
            steps = plan.steps if self._run else []
            for step in steps:
                with shielded():
                    axis = stage_key(step.name, "step")
                    for counter in (axis, stage_key(step.name, "epoch")):  # their charts would be straight lines
                        self._run.define_metric(counter, hidden=True)
                    self._run.define_metric(stage_key(step.name, "*"), step_metric=axis)
                # Offline, wandb cannot resume, and a later sync replaces an earlier one. So each start resends all.
                if not self._run.resumed:
                    self.replay(step)
            with monitoring(self._run, gpus_of(plan.config.hardware) if steps else []):
                yield

    def loggers(self, stage: str) -> list[Logger]:
        """Return the Lightning loggers for `stage`: that of W&B, and then a new instance of each of the user's."""
        config = self._plan.config
        own = [logger.build(must_be=Logger, name=stage, save_dir=self._folder / "logs") for logger in config.loggers]
        return own if config.wandb.project is None else [_StageLogger(self, stage, self._run), *own]

    def log(self, stage: str, metrics: Mapping[str, float], step: int | None) -> None:
        """Send `metrics` under the name of `stage`, at that stage's own `step`."""
        if self._run:
            with shielded():
                self._run.log({stage_key(stage, name): value for name, value in {**metrics, "step": step}.items()})

    def replay(self, step: Step) -> None:
        """Send the epochs that are already in the history.csv of `step`."""
        if not self._run:
            return
        for row in self._folder.history(step.name).to_dict("records"):
            known = {name: value for name, value in row.items() if name != "seconds" and pd.notna(value)}
            self.log(step.name, known, row["step"])

    def log_summary(self, figures: Mapping[str, float | None]) -> None:
        """Put those of the `figures` that are defined into the summary, by key."""
        if self._run:
            with shielded():
                self._run.summary.update({key: value for key, value in figures.items() if value is not None})

    def log_results(self) -> None:
        """Send the results of the finished run."""
        if self._run:
            with shielded():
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
    with wandb_run(settings, folder, id=lasting_id(folder), name=f"{name}, table", job_type="study") as run:
        if run:
            with shielded():
                import wandb

                run.log({"study/results": wandb.Table(dataframe=table)})


def stage_key(stage: str, name: str) -> str:
    """Return the W&B key of the metric `name` of `stage`. Dots become slashes, because W&B reads dots as nesting."""
    return f"{stage}/{name}".replace(".", "/")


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
