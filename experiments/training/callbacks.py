"""Everything around a training step: randomness, safety, logs and checkpoints."""

import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor

from chestlab.errors import ChestlabError
from chestlab.experiments.run.folder import CHECKPOINT, HISTORY
from chestlab.experiments.tables import write_csv
from chestlab.experiments.training.cluster import Cluster
from chestlab.storage import fingerprint
from chestlab.terminal import say


class Reseed(Callback):
    """Randomness derives from (seed, epoch, rank), so a resumed run needs no saved random state."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        torch.manual_seed(int(fingerprint([self._seed, trainer.current_epoch, trainer.global_rank]), 16))


class DieOnSigterm(Callback):
    """Lightning's handler exits with 0, and deadlocks if one rank alone gets the signal. Dying at once is safe here."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class StopOnNonFiniteLoss(Callback):
    """Looks every few steps, because looking waits for the GPU, and always before a checkpoint."""

    def __init__(self, stage: str, cluster: Cluster) -> None:
        self._stage, self._cluster = stage, cluster
        self._sum: Any = 0.0

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, step: int
    ) -> None:
        self._sum = self._sum + outputs["loss"].detach().float()
        if step % 20 == 19 or trainer.is_last_batch:
            self._check(
                trainer, f"loss by step {step + 1}", trainer.strategy.reduce(self._sum.clone(), reduce_op="sum")
            )
            self._sum = 0.0

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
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


class KeepBest(Callback):
    """Ends training with the weights of the best validation epoch; of equals, the latest."""

    def __init__(self, monitor: str = "val/balanced_accuracy") -> None:
        self._monitor = monitor
        self.best: dict[str, Any] = {"score": -math.inf}

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        score = float(trainer.callback_metrics[self._monitor])
        if score >= self.best["score"]:
            weights = {key: value.detach().to("cpu", copy=True) for key, value in module.state_dict().items()}
            self.best = {"score": score, "epoch": trainer.current_epoch + 1, "weights": weights}

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        module.load_state_dict(self.best["weights"])

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state


class KeepAverage(Callback):
    """Ends training with the mean weights, BatchNorm statistics included, over the epochs of its second half."""

    def __init__(self, epochs: int) -> None:
        self.first_epoch = epochs // 2 + 1
        self._mean: dict[str, Tensor] = {}

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        count = trainer.current_epoch + 2 - self.first_epoch  # of averaged epochs, with this one
        if count < 1:
            return
        for key, value in module.state_dict().items():
            now = value.detach().to("cpu", copy=True)
            self._mean[key] = self._mean.get(key, now).lerp(now, 1 / count) if now.is_floating_point() else now

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        module.load_state_dict(self._mean)

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self._mean}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._mean = state["mean"]


class EpochRecord(Checkpoint):
    """After each epoch: one checkpoint that replaces the last, a row in history.csv and a line in the terminal.

    The history and the best weights are inside the checkpoint, so a kill cannot leave them out of step with it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.rows: list[dict[str, float]] = []
        self._started = 0.0

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._started = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        scores = {name: float(value) for name, value in sorted(trainer.callback_metrics.items()) if "step" not in name}
        seconds = time.perf_counter() - self._started
        self.rows.append({"epoch": trainer.current_epoch + 1, "step": trainer.global_step, "seconds": seconds} | scores)
        trainer.save_checkpoint(self._folder / CHECKPOINT, weights_only=False)  # that is, with the optimizer's state
        self._write_history(trainer)
        pace = f"{scores.pop('train/images_per_second'):.0f} images/s, {scores.pop('train/data_wait'):.0%} data wait"
        listed = "  ".join(f"{name} {value:.3f}" for name, value in scores.items())
        say(f"  epoch {trainer.current_epoch + 1}/{trainer.max_epochs}  {listed}  {seconds:.0f} s, {pace}")

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._write_history(trainer)  # a kill may have come between the last checkpoint and its row

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]

    def _write_history(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            write_csv(self._folder / HISTORY, pd.DataFrame(self.rows))
