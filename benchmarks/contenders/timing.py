"""Clocks for contenders that train with Lightning 1 or 2, or only load batches."""

from collections.abc import Iterator
from typing import Any, NoReturn

from pytorch_lightning import Callback, LightningModule, Trainer

from benchmarks.workload import INPUT_BATCHES, Workload, end_round


def time_loading(batches: Iterator[Any], workload: Workload, **others: float) -> NoReturn:
    for _ in range(2 * workload.cores + 2):  # more than the workers prefetch
        next(batches)
    while True:
        started, count = workload.now(), INPUT_BATCHES * (workload.cores + 1)
        for _ in range(count):
            next(batches)
        end_round({"images_per_second": count * workload.batch_size / (workload.now() - started)} | others)


class StepClock(Callback):
    """Ends a round after every `workload.steps` steps but the first. What lies between two epochs is not timed."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._steps, self._seconds, self._since = workload, 0, 0.0, 0.0

    def on_train_epoch_start(self, *_: Any) -> None:
        self._since = self._workload.now()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        workload, self._steps = self._workload, self._steps + 1
        is_due = self._steps % workload.steps == 0
        if is_due or trainer.is_last_batch:  # not in between, as reading the clock waits for a GPU
            self._seconds += workload.now() - self._since
        if is_due:
            if self._steps > workload.steps:
                end_round({"images_per_second": workload.steps * workload.batch_size / self._seconds})
            self._seconds, self._since = 0.0, workload.now()


def time_training(module: LightningModule, workload: Workload, precision: Any, **data: Any) -> None:
    Trainer(
        accelerator=workload.accelerator,
        devices=1,
        precision=precision,
        benchmark=workload.accelerator == "cuda",
        max_epochs=1000,
        limit_val_batches=0,
        callbacks=[StepClock(workload)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, **data)
