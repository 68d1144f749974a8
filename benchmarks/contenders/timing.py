"""Clocks for contenders that train with Lightning 1 or 2, or only load batches."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from benchmarks.workload import INPUT_BATCHES, Workload

_WARM_UP_BATCHES = 6  # more than the workers prefetch


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def loading_rate(batches: Iterator[Any], workload: Workload) -> dict[str, float]:
    for _ in range(_WARM_UP_BATCHES):
        next(batches)
    started = now()
    for _ in range(INPUT_BATCHES):
        next(batches)
    return {"images_per_second": INPUT_BATCHES * workload.batch_size / (now() - started)}


class StepClock(Callback):
    def __init__(self, steps: int) -> None:
        self._steps, self.readings = steps, list[float]()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step % self._steps == 0:
            self.readings.append(now())


def training_rate(module: LightningModule, workload: Workload, precision: Any, **data: Any) -> dict[str, float]:
    clock = StepClock(workload.steps)
    Trainer(
        accelerator=workload.accelerator,
        devices=1,
        precision=precision,
        benchmark=workload.accelerator == "cuda",
        max_epochs=100,
        max_steps=2 * workload.steps,
        limit_val_batches=0,
        callbacks=[clock],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, **data)
    started, ended = clock.readings
    return {"images_per_second": workload.steps * workload.batch_size / (ended - started)}
