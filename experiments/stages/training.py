"""The steps that train a network: MoCo, supervised pretraining, and a node's classifier."""

from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import nn

from chestlab.datamodules.batches import BatchDataModule
from chestlab.experiments.networks import WEIGHTS, save_weights
from chestlab.experiments.run.folder import CHECKPOINT
from chestlab.experiments.run.plan import Step
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.weights import starting_network
from chestlab.experiments.training.callbacks import (
    DieOnSigterm,
    EpochRecord,
    KeepAverage,
    KeepBest,
    Reseed,
    StopOnNonFiniteLoss,
)
from chestlab.experiments.training.trainer import create_trainer, quiet_lightning
from chestlab.lightning_modules import Classifier, MoCo, Network, Optimization, penalized_cross_entropy
from chestlab.terminal import say


def train(step: Step, context: Context) -> dict[str, Any]:
    """Train from the stage's checkpoint if it has one, and leave the network's weights in its folder."""
    cluster, settings, folder = context.cluster, step.settings, context.folder.stage(step.name)
    total_batch = settings.batch_size * cluster.size
    optimization = settings.optimizer.scaled_to(total_batch)
    precision = cluster.precision(step.config.hardware.precision)
    resumes = cluster.on_leader((folder / CHECKPOINT).is_file)
    say(
        f"  {len(step.parts['train'])} images, effective batch size {total_batch}, "
        f"learning rate {optimization.lr:.3g}, {precision} on {cluster.size} x {cluster.device.type}"
        f"{', resuming' if resumes else ''}"
    )

    network = starting_network(step, context)
    module = _lightning_module(step, network, optimization)
    data = BatchDataModule(
        step.parts, step.classes, batch_size=settings.batch_size, augmentation=settings.augment, seed=step.seed
    )
    callbacks: list[Callback] = [
        Reseed(step.seed),
        DieOnSigterm(),
        StopOnNonFiniteLoss(step.name, cluster),
        EpochRecord(folder),
    ]
    keep, keep_best, keep_average = getattr(settings, "keep", "last"), KeepBest(), KeepAverage(settings.epochs)
    if keep != "last":
        callbacks.append(keep_best if keep == "best" else keep_average)
    with quiet_lightning():
        trainer = create_trainer(
            cluster, folder, settings.epochs, precision, callbacks, context.tracker.logger(step.name)
        )
        try:
            trainer.fit(module, datamodule=data, ckpt_path=folder / CHECKPOINT if resumes else None)
        except SIGTERMException:  # it came before DieOnSigterm took over, and would exit with 0
            raise SystemExit(143) from None
    cluster.on_leader(lambda: save_weights(folder / WEIGHTS, network))
    return {
        "effective_batch_size": total_batch,
        "effective_lr": optimization.lr,
        "precision": precision,
        "kept_epoch": keep_best.best.get("epoch", settings.epochs),
        "averaged_from": keep_average.first_epoch if keep == "average" else None,
    }


def _lightning_module(step: Step, network: Network, optimization: Optimization) -> LightningModule:
    module: LightningModule
    compiled: list[nn.Module]
    if step.kind == "moco":
        torch.manual_seed(step.seed)  # the projector's weights
        module = MoCo(network.backbones[0], step.settings, optimization)  # type: ignore[arg-type]
        compiled = [module.query_encoder, module.key_encoder]
    else:
        module = Classifier(network, optimization, partial(penalized_cross_entropy, penalty=step.settings.penalty))
        compiled = [network]
    for part in compiled if step.config.hardware.compile else []:
        part.compile()
    return module.to(memory_format=torch.channels_last)
