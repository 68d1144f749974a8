"""Whole commands, through no more than version 0.1.0 has too, so that it can be the peer."""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Callback, Trainer
from safetensors.torch import load_file, save_file

from benchmarks.contenders.timing import StepClock
from benchmarks.workload import INPUT_SIZE, Workload
from chestlab import Predictor, __version__
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.experiments.cli import main

_PREDICTED_FILES = 160
_SHORT_EPOCHS = 50  # a stage's default
_FOLDS = 4


def _training(workload: Workload, recipe: str, stage: str, compiled: str = "false") -> None:
    """Time the steps of the recipe's first stage, with ResNet-50, for as many rounds as are asked for."""
    fit = Trainer.fit

    def fit_with_clock(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        trainer.callbacks.append(StepClock(workload))
        fit(trainer, *args, **kwargs)

    Trainer.fit = fit_with_clock
    options = {
        "data": workload.data,
        "out": tempfile.mkdtemp(dir=workload.scratch),
        "data.cache": Path(workload.scratch, f"cache-{__version__}"),
        "data.image_size": workload.image_size,
        "network.backbones": "resnet50",
        "network.pretrained": "false",
        "hardware.accelerator": workload.accelerator,
        "hardware.precision": workload.precision,
        "hardware.compile": compiled,
        f"stages.{stage}.epochs": 1000,
        f"stages.{stage}.batch_size": workload.batch_size,
    }
    raise SystemExit(main(["run", recipe, *(f"--{key}={value}" for key, value in options.items())]))


moco = partial(_training, recipe="tsrnet", stage="moco_target")
finetuning = partial(_training, recipe="finetune", stage="finetune")
moco_compiled, finetuning_compiled = (partial(one, compiled="true") for one in (moco, finetuning))
moco_in_cuda_graphs, finetuning_in_cuda_graphs = (partial(one, compiled="cuda-graphs") for one in (moco, finetuning))


def make_model(workload: Workload) -> dict[str, float]:
    """RANet on ResNet-50 after a few steps. Version 0.1.0 makes it, since both versions read its format."""
    options = {"network.backbones": "ranet:resnet50", "data.image_size": INPUT_SIZE, "stages.finetune.epochs": 1}
    _finetune(workload, Path(workload.scratch, "trained"), patients=5, slices=2, options=options)
    # So few steps leave the residual blocks shut and the calibration flat, and then any code gives equal probabilities.
    weights = load_file(file := Path(workload.scratch, "trained/model/weights.safetensors"))
    opened = {"bn3.weight": 0.2, "logit_scale": 1.0}
    for name, tensor in weights.items():
        weights[name] = next((torch.full_like(tensor, to) for end, to in opened.items() if name.endswith(end)), tensor)
    save_file(weights, file)
    return {}


def predicting(workload: Workload) -> dict[str, float]:
    """From a stored model and files to a table. The first contender's probabilities are the others' reference."""
    files = sorted(Path(workload.data).rglob("*.png"))[:_PREDICTED_FILES]
    started, on_cpu = workload.now(), time.process_time()
    table = Predictor(Path(workload.scratch, "trained"), workload.accelerator).predict(*files)
    rates = {"images_per_second": workload.now() - started, "images_per_cpu_second": time.process_time() - on_cpu}
    probabilities, reference = table.filter(regex="^p_").to_numpy(), Path(workload.scratch, "probabilities.npy")
    if not reference.exists():
        np.save(reference, probabilities)
    agreement = {
        "probability_difference": float(np.abs(probabilities - np.load(reference)).max()),
        "probability_range": float(np.ptp(probabilities[:, 0])),
    }
    return {name: len(table) / seconds for name, seconds in rates.items()} | agreement


class _StageClock(Callback):
    """Of the training steps: their time, their images, and in how many the host reads a tensor's value."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self.seconds, self.images, self.steps, self.steps_with_reads = 0.0, 0, 0, set[int]()
        self.in_steps = False

    def on_train_start(self, *_: Any) -> None:
        self.started_at = time.time()

    def on_train_epoch_start(self, *_: Any) -> None:
        self._epoch_begun, self.in_steps = self._now(), True

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, step: int) -> None:
        self.images, self.steps = self.images + len(batch.image), self.steps + 1

    def on_validation_start(self, *_: Any) -> None:
        self.seconds, self.in_steps = self.seconds + (self._now() - self._epoch_begun) * self.in_steps, False

    on_train_epoch_end = on_validation_start  # of an epoch that is not validated

    def watch(self, method: str) -> None:
        read = getattr(torch.Tensor, method)

        def watched(tensor: torch.Tensor) -> Any:
            self.steps_with_reads |= {self.steps} if self.in_steps else set()
            return read(tensor)

        setattr(torch.Tensor, method, watched)


def short_epochs(workload: Workload) -> dict[str, float]:
    """ResNet-50 on so few pictures that an epoch takes about a second: from the first step until the stage is done."""
    clock, fit = (
        _StageClock(replace(workload, cores=0).now),
        Trainer.fit,
    )  # always by the wall clock, as is the file below
    for method in ("item", "__float__"):
        clock.watch(method)

    def fit_with_clock(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        trainer.callbacks.insert(0, clock)
        fit(trainer, *args, **kwargs)

    Trainer.fit = fit_with_clock
    size, slices = (INPUT_SIZE, 30) if workload.accelerator == "cuda" else (32, 3)
    options = {"network.backbones": "resnet50", "data.image_size": size, "stages.finetune.epochs": _SHORT_EPOCHS}
    with tempfile.TemporaryDirectory(dir=workload.scratch) as out:
        _finetune(workload, Path(out), patients=25, slices=slices, options=options | {"stages.finetune.batch_size": 20})
        seconds = Path(out, "stages/finetune/done.json").stat().st_mtime - clock.started_at
        size_mb = Path(out, "stages/finetune/last.ckpt").stat().st_size / 1e6
    return {
        "images_per_second": clock.images / seconds,
        "outside_steps": 1 - clock.seconds / seconds,
        "epoch_seconds": clock.seconds / _SHORT_EPOCHS,
        "steps_with_reads": len(clock.steps_with_reads) / clock.steps,
        "checkpoint_mb": size_mb,
    }


def one_worker(workload: Workload) -> dict[str, float]:
    return _folds(workload, 1)


def two_workers(workload: Workload) -> dict[str, float]:
    return _folds(workload, 2)


def _folds(workload: Workload, workers: int) -> dict[str, float]:
    """The whole run, with planning, the workers' start and scoring the ensemble. Each worker has one thread."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    epochs = 10 * workload.steps
    options = {"folds": _FOLDS, "workers": workers, "data.image_size": 64, "stages.finetune.epochs": epochs}
    with tempfile.TemporaryDirectory(dir=workload.scratch) as out:
        seconds = _finetune(workload, Path(out), patients=24, slices=4, options=options)
        images = sum((pd.read_csv(file)["split"] == "train").sum() for file in Path(out).glob("folds/*/splits.csv"))
    return {"images_per_second": float(epochs * images / seconds), "seconds": seconds}


def _finetune(workload: Workload, out: Path, patients: int, slices: int, options: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory(dir=workload.scratch) as scratch, contextlib.redirect_stdout(io.StringIO()):
        data = write_ct_phantoms(Path(scratch, "data"), patients=patients, slices=slices, size=64)
        shared = {"data": data, "out": out, "data.cache": Path(scratch, "cache"), "profile": "smoke"}
        shared |= {"hardware.precision": workload.precision, "stages.finetune.optimizer.lr": 1e-4}
        started = time.perf_counter()
        if code := main(["run", "finetune", *(f"--{key}={value}" for key, value in (shared | options).items())]):
            raise SystemExit(code)
        return time.perf_counter() - started
