"""Measuring training throughput, and how much of the time is spent waiting for data."""

import time
from itertools import pairwise
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

PACE_FIGURES = ("train/images_per_second", "train/data_wait", "train/overhead")


def is_logging_step(trainer: Trainer) -> bool:
    """Return whether `trainer` logs at this step. Only then may values be read, because reading waits for the GPU."""
    return (trainer.fit_loop.total_batch_idx + 1) % trainer.log_every_n_steps == 0  # type: ignore[attr-defined]


class Pace(Callback):
    """Logs the `PACE_FIGURES` after each epoch.

    `images_per_second` counts all ranks, by wall-clock time from the end of one epoch to the end of the next.
    `data_wait` is the fraction of the steps' time spent on reading, transfer and augmentation. On CUDA it is timed on
    the GPU, because the host runs ahead. `overhead` is the fraction of the time spent outside the steps, on validation
    and checkpoints.
    """

    def __init__(self) -> None:
        self._marks: list[Any] = []  # a step's end, the next one's start, its end, ...
        self._waiting = self._working = 0.0
        self._images, self._lap_begun = 0, 0.0

    @property
    def data_wait(self) -> float | None:
        """The fraction of this epoch's step time spent waiting for data, or None before the first measurement."""
        return self._waiting / (self._waiting + self._working) if self._working else None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._lap_begun = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._marks, self._waiting, self._working, self._images = [_now(module.device)], 0.0, 0.0, 0

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, step: int) -> None:
        self._marks.append(_now(module.device))
        self._images += len(batch[0]) * trainer.world_size

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, step: int
    ) -> None:
        self._marks.append(_now(module.device))
        if is_logging_step(trainer):
            self._read()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._read()
        begun, self._lap_begun = self._lap_begun, time.perf_counter()
        if self.data_wait is not None:
            lap = self._lap_begun - begun
            figures = self._images / lap, self.data_wait, max(0.0, 1 - (self._waiting + self._working) / lap)
            module.log_dict(dict(zip(PACE_FIGURES, figures, strict=True)), sync_dist=True)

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
