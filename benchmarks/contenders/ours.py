"""chestlab with its defaults. Training goes through the very stage that `chestlab run` calls."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from benchmarks.contenders.timing import time_loading
from benchmarks.workload import INPUT_SIZE, QUEUE_SIZE, TEMPERATURE, Workload
from chestlab.datamodules import Batch, LunaDataModule, Preprocessing
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.augment import ContrastiveAugmentation
from chestlab.experiments.config.nesting import nest
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.distributed.cluster import join_cluster
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.reporting.tracking import Tracker
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.store.folder import HISTORY, RunFolder
from chestlab.lightning_modules import MoCo, MoCoSettings, create_backbone
from chestlab.lightning_modules.networks.transfer import load_backbone, load_weights, read_checkpoint


def loading(workload: Workload) -> None:
    with tempfile.TemporaryDirectory(dir=workload.scratch) as cache:
        started = workload.now()
        options = {"batch_size": workload.batch_size, "preprocessing": Preprocessing(image_size=INPUT_SIZE)}
        data = LunaDataModule(workload.data, cache=Path(cache), **options)
        data.setup()
        decoding = {"decoded_per_second": len(data.parts["train"]) / (workload.now() - started)}

        def views() -> Iterator[Any]:
            augment = ContrastiveAugmentation()
            while True:
                for batch in data.train_dataloader():
                    images = batch.image.to(workload.accelerator, non_blocking=True).float().div_(255)
                    yield augment(images), augment(images)

        time_loading(views(), workload, **decoding)


def finetuning(workload: Workload) -> dict[str, float]:
    """On any number of ranks: two epochs of `workload.steps` steps, of which the second is reported."""
    name = "finetune"
    settings = {
        "data.path": workload.data,
        "data.cache": str(Path(workload.scratch, "cache")),
        "data.image_size": workload.image_size,
        "network.backbones": ["resnet50"],
        "network.pretrained": False,
        "hardware.precision": workload.precision,
        "stages.moco_target": None,
        f"stages.{name}.epochs": 2,
        f"stages.{name}.batch_size": workload.batch_size,
    }
    plan = make_plan(load_config("tsrnet", nest(settings)))
    step = next(step for step in plan.steps if step.name == name)
    with join_cluster(workload.accelerator) as cluster, tempfile.TemporaryDirectory(dir=workload.scratch) as scratch:
        counts = {"train": workload.steps * workload.batch_size * cluster.size, "val": 8}
        parts = {part: _draw(step.parts[part], count) for part, count in counts.items()}
        step = replace(step, parts=parts, precision=cluster.precision(workload.precision))
        folder = RunFolder(Path(scratch))
        step.stage.run(step, context := Context(folder, cluster, Tracker(plan, folder), FeatureStore(cluster)))
        for wait in context.under_way:
            wait()
        epoch = cluster.on_leader(lambda: pd.read_csv(folder.stage(name) / HISTORY).iloc[-1])
    steps_alone = epoch["train/images_per_second"] / (1 - epoch["train/overhead"])  # as the peers are timed
    return {"images_per_second": steps_alone, "data_wait": epoch["train/data_wait"]}


def _draw(images: ImageSet, count: int) -> ImageSet:
    positions = np.resize(np.random.default_rng(0).permutation(len(images)), count)
    return replace(images, rows=images.rows.iloc[positions].reset_index(drop=True))


def parity(workload: Workload) -> dict[str, float]:
    """The largest differences from `with_bolts.reference_step`: one BatchNorm group, and no own key in the queue."""
    given, expected = (torch.load(Path(workload.scratch, f"bolts-{name}.pt")) for name in ("start", "end"))
    backbone = create_backbone("resnet18", pretrained=False, image_size=64)
    module = MoCo(backbone, MoCoSettings(queue_size=QUEUE_SIZE, temperature=TEMPERATURE, hidden=512, bn_groups=1))
    for encoder, prefix in [(module.query_encoder, "encoder_q."), (module.key_encoder, "encoder_k.")]:
        load_weights(encoder.backbone.trunk, given["start"], prefix)
        load_weights(encoder.projector, given["start"], prefix + "fc.")
    module.queue.push(given["start"]["queue"].T, torch.arange(QUEUE_SIZE) + 1000)
    (first, second), samples = given["views"], torch.arange(given["views"].shape[1])
    trainer = Trainer(max_epochs=1, limit_val_batches=0, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(module, DataLoader([Batch(first, samples, samples, samples, second)], batch_size=None))
    load_backbone(backbone, read_checkpoint(Path(workload.scratch, "bolts-end.ckpt")), "bolts")
    pairs = {
        "loss": trainer.callback_metrics["train/loss"],
        "queue": module.queue.keys.T,
        "pointer": module.queue.pointer,
        "stem": backbone.trunk.conv1.weight.data,
    }
    return {f"{name}_difference": float((value - expected[name]).abs().max()) for name, value in pairs.items()}
