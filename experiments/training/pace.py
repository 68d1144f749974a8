"""How fast training goes, and how much of it is spent on data."""

import time
from itertools import pairwise
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

PACE_FIGURES = ("train/images_per_second", "train/data_wait")
_STEPS_BETWEEN_READINGS = 20  # a reading waits for the GPU


class Pace(Callback):
    """Logs `train/images_per_second` of all ranks, and `train/data_wait`, the share of time between steps.

    That share covers reading, transfer and augmentation. On CUDA it is timed on the GPU, as the host runs ahead.
    """

    def __init__(self) -> None:
        self._marks: list[Any] = []  # a step's end, the next one's start, its end, ...
        self._waiting = self._working = 0.0
        self._images = 0

    @property
    def data_wait(self) -> float | None:
        return self._waiting / (self._waiting + self._working) if self._working else None

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._marks, self._waiting, self._working, self._images = [_now(module.device)], 0.0, 0.0, 0

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, step: int) -> None:
        self._marks.append(_now(module.device))
        self._images += len(batch.image) * trainer.world_size

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, step: int
    ) -> None:
        self._marks.append(_now(module.device))
        if (step + 1) % _STEPS_BETWEEN_READINGS == 0 or trainer.is_last_batch:
            self._read()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._read()  # a time limit can end an epoch at any step
        if self.data_wait is not None:
            rate = self._images / (self._waiting + self._working)
            module.log_dict({"train/images_per_second": rate, "train/data_wait": self.data_wait}, sync_dist=True)

    def _read(self) -> None:
        spans = [_seconds(*pair) for pair in pairwise(self._marks)]
        self._waiting += sum(spans[::2])
        self._working += sum(spans[1::2])
        del self._marks[:-1]


def _now(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: Any, end: Any) -> float:
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
