"""The callbacks of every training stage, for seeding, validation intervals, failures, history and checkpoints."""

import math
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, Timer
from torch import Tensor

from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.store.folder import CHECKPOINT, HISTORY
from chestlab.experiments.store.tables import write_csv
from chestlab.experiments.training.checkpoints import Checkpoints
from chestlab.experiments.training.pace import PACE_FIGURES, is_logging_step
from chestlab.storage import fingerprint
from chestlab.terminal import say, time_left

STEP_LOSS = "train/step_loss"  # of the last step alone, which says nothing about the epoch


class Reseed(Callback):
    """Seeds torch from `seed`, the epoch and the rank before each epoch, so resuming needs no saved random state."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        torch.manual_seed(int(fingerprint([self._seed, trainer.current_epoch, trainer.global_rank]), 16))


class ValidateEvery(Callback):
    """Validates once in every `epochs` epochs, counted back from the last. The others log no `val/` metrics."""

    def __init__(self, epochs: int) -> None:
        self._epochs = epochs

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        is_due = ((trainer.max_epochs or 0) - 1 - trainer.current_epoch) % self._epochs == 0
        trainer.check_val_every_n_epoch = 1 if is_due else trainer.current_epoch + 2
        for name in [name for name in trainer.callback_metrics if name.startswith("val/")]:
            del trainer.callback_metrics[name]


class DieOnSigterm(Callback):
    """Restores the default action for SIGTERM, which is safe because checkpoints are written atomically.

    Lightning's own handler exits with code 0, and deadlocks if only one rank gets the signal.
    """

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class TimeLimit(Timer):
    """Ends training after `seconds`, which count across resumes.

    Several ranks must agree on the time, which makes each wait for its GPU. So they do that only at logging steps.
    """

    state_key = "Timer"  # the name under which checkpoints hold the time so far

    def __init__(self, seconds: float) -> None:
        super().__init__(timedelta(seconds=seconds))

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if trainer.world_size == 1 or is_logging_step(trainer) or trainer.is_last_batch:
            super().on_train_batch_end(trainer, *args, **kwargs)


class StopOnNonFiniteLoss(Callback):
    """Stops all ranks of `cluster` with an error that names the `stage` if the loss becomes NaN or infinite.

    It checks only every few steps, because reading the loss waits for the GPU, and always before a checkpoint.
    """

    def __init__(self, stage: str, cluster: Cluster) -> None:
        self._stage, self._cluster = stage, cluster
        self._sum: Any = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, step: int
    ) -> None:
        self._sum = self._sum + outputs["loss"].detach().float()
        if is_logging_step(trainer) or trainer.is_last_batch:
            self._check(
                trainer, f"loss by step {step + 1}", trainer.strategy.reduce(self._sum.clone(), reduce_op="sum")
            )
            self._sum = 0.0

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._check(trainer, "loss", trainer.callback_metrics.get("train/loss", 0.0))  # of an epoch that was cut short
        self._check(trainer, "validation loss", trainer.callback_metrics.get("val/loss", 0.0))

    def _check(self, trainer: Trainer, what: str, value: Tensor | float) -> None:
        if math.isfinite(value):
            return
        other_cause = ", or try --hardware.precision 32" if trainer.precision != "32-true" else ""
        message = (
            f"Stage {self._stage} diverged: the {what} of epoch {trainer.current_epoch + 1} is {float(value)}, with a "
            f"learning rate of {trainer.optimizers[0].defaults['lr']:.3g}. Lower it{other_cause}."
        )
        self._cluster.fail(ChestlabError(message))


class EpochRecord(Checkpoint):
    """After each epoch, adds a row to history.csv in `folder`, prints a line, and saves a checkpoint if one is due.

    The history and the best weights are inside the checkpoint, so a kill cannot leave them out of step with it.
    """

    def __init__(self, folder: Path, checkpoints: Checkpoints) -> None:
        self._folder, self._checkpoints = folder, checkpoints
        self.rows: list[dict[str, float]] = []
        self._started, self._has_stopped = 0.0, False

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop = trainer.should_stop or self._has_stopped  # Lightning would train on after an early stop
        self._started = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        scores = {name: float(value) for name, value in sorted(trainer.callback_metrics.items()) if name != STEP_LOSS}
        started, self._started = self._started, time.perf_counter()
        seconds = self._started - started
        place = {"epoch": trainer.current_epoch + 1, "step": trainer.global_step, "seconds": seconds}
        self.rows.append(place | scores | place)
        self._has_stopped = trainer.should_stop
        self._checkpoints.save_if_due(trainer, self._folder / CHECKPOINT)
        self._write_history(trainer)
        rate, data_wait, _ = map(scores.pop, PACE_FIGURES)
        pace = f"{rate:.0f} images/s, {data_wait:.0%} data wait"
        if (remaining := (trainer.max_epochs or 0) - trainer.current_epoch - 1) > 0 and not trainer.should_stop:
            recent = [row["seconds"] for row in self.rows[-5:]]  # the first epoch also warms up
            pace += f", {time_left(sum(recent), len(recent), remaining)}"
        listed = "  ".join(f"{name} {value:.3f}" for name, value in scores.items())
        say(f"  epoch {trainer.current_epoch + 1}/{trainer.max_epochs}  {listed}  {seconds:.0f} s, {pace}")

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._write_history(trainer)  # a kill may have left it ahead of the checkpoint, or behind

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "has_stopped": self._has_stopped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self._has_stopped = state["rows"], state.get("has_stopped", False)

    def _write_history(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            write_csv(self._folder / HISTORY, pd.DataFrame(self.rows))
