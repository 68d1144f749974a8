"""When training stops, and which epochs' weights it ends with."""

import math
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from chestlab.lightning_modules.networks.renaming import with_current_names

Keep = Literal["best", "last", "average"]

_MONITOR = "val/balanced_accuracy"


class Keeper:
    """Provides the `callbacks` for early stopping and for choosing the final weights.

    Args:
        keep: Which weights to end with. `"average"` covers the second half of the epochs, and falls back on the best
            epoch if training stops before that.
        epochs: The planned number of epochs.
        patience: Stop after this many epochs without improvement. None never stops early.
        monitor: The logged metric that says which epoch is best.
        mode: `"max"` if a higher value is better, and otherwise `"min"`.
    """

    def __init__(
        self, keep: Keep, epochs: int, patience: int | None = None, monitor: str = _MONITOR, mode: str = "max"
    ) -> None:
        self._first_averaged = epochs // 2 + 1 if keep == "average" else None
        self._best = KeepBest(self._first_averaged, monitor, mode)
        self.callbacks: list[Callback] = [] if keep == "last" else [self._best]
        if self._first_averaged:
            self.callbacks.append(KeepAverage(self._first_averaged))
        if patience:
            self.callbacks.append(EarlyStopping(monitor, patience=patience, mode=mode, check_on_train_epoch_end=True))

    def facts(self, last_epoch: int) -> dict[str, Any]:
        """Return which epochs' weights were kept, for done.json, given the `last_epoch` that was trained."""
        best = self._best.best.get("epoch")
        return {"kept_epoch": best or last_epoch, "averaged_from": None if best else self._first_averaged}


class KeepBest(Callback):
    """Ends training with the weights of the best validation epoch. Of equally good epochs, the latest is kept.

    Args:
        until: Once this epoch is reached, nothing is restored, because averaging takes over.
        monitor: The logged metric that says which epoch is best.
        mode: `"max"` if a higher value is better, and otherwise `"min"`.
    """

    def __init__(self, until: int | None = None, monitor: str = _MONITOR, mode: str = "max") -> None:
        self._until, self._monitor, self._sign = until or math.inf, monitor, 1 if mode == "max" else -1
        self.best: dict[str, Any] = {}

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._module = module

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        score = self._sign * float(trainer.callback_metrics.get(self._monitor, math.nan))
        epoch = trainer.current_epoch + 1
        if epoch >= self._until:
            self.best = {}
        elif score >= self.best.get("score", -math.inf):
            state = module.state_dict()
            weights = self.best.get("weights") or {key: torch.empty_like(state[key], device="cpu") for key in state}
            for key, value in state.items():
                weights[key].copy_(value)  # new memory for every better epoch would cost more than the copy
            self.best = {"score": score, "epoch": epoch, "weights": weights}

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.best:
            module.load_state_dict(self.best["weights"])

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state
        if state:
            self.best["weights"] = with_current_names(self._module, state["weights"])


class KeepAverage(Callback):
    """Ends training with the network's mean weights, BatchNorm statistics included, from `first_epoch` on."""

    def __init__(self, first_epoch: int) -> None:
        self._first_epoch, self._has_begun = first_epoch, False

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        # Still on the CPU here, so the copy takes no memory of the GPU.
        self._average = AveragedModel(nn.ModuleDict({"network": module.network}), avg_fn=_mean, use_buffers=True)  # type: ignore[dict-item]

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if (earlier := trainer.current_epoch + 1 - self._first_epoch) >= 0:
            self._average.n_averaged.fill_(earlier)
            self._average.update_parameters(module.network)  # type: ignore[arg-type]
            self._has_begun = True

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._has_begun:
            module.load_state_dict(self._average.module.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"mean": self._average.module.state_dict() if self._has_begun else {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_begun = bool(state["mean"])
        if self._has_begun:
            self._average.module.load_state_dict(with_current_names(self._average.module, state["mean"]))


def _mean(mean: Tensor, now: Tensor, earlier: Tensor | int) -> Tensor:
    return mean.lerp(now, 1 / (int(earlier) + 1)) if now.is_floating_point() else now
