"""The step that learns to pool the frozen features of a scan's slices. A head stage adds it before itself."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from chestlab.datamodules.loading.balance import equalising_weights
from chestlab.datamodules.loading.batches import labels_of
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import view_of
from chestlab.experiments.stages.weights import starting_network
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.experiments.training.callbacks import DieOnSigterm
from chestlab.experiments.training.trainer import create_trainer, quiet_lightning
from chestlab.lightning_modules.networks.transfer import save_weights
from chestlab.lightning_modules.scan_pooler import ScanFeatures, ScanPooler
from chestlab.terminal import say

_MOST_STEPS, _BATCH_SIZE, _VALIDATIONS = 600, 8, 20


class PoolingStage(Stage):
    """Computes the features of every slice once, and trains a `ScanPooler` on them."""

    kind: str = "pooling"
    mirror: bool

    frames_itself = True
    learns_labels = True
    leaves_network = True
    unkeyed = {"kind"}

    def run(self, step: Step, context: Context) -> dict[str, Any]:
        network, bags = starting_network(step, context, with_output=True), {}
        for part, scans in step.parts.items():
            features = context.features.of_images(
                network, self.mirror, scans.single_images()[0], view_of(step, context)
            )
            bags[part] = torch.from_numpy(features).split(scans.rows["count"].tolist())

        def fit() -> dict[str, Any]:
            folder = context.folder.stage(step.name)
            loss = _fit(network.cpu(), bags, step, folder)
            say(f"  val/loss {loss:.3f}")
            save_weights(folder / WEIGHTS, network)
            return {"val/loss": loss}

        return context.cluster.on_leader(fit)


def _fit(network: Any, features: dict[str, tuple[Tensor, ...]], step: Step, folder: Path) -> float:
    """Train the network's pooling and output layer on the CPU of one process. Returns the best validation loss."""
    labels = {part: labels_of(scans, step.classes) for part, scans in step.parts.items()}
    loss = step.target.loss(step.parts["train"])
    module = ScanPooler(network.pooling, network.output[-1], torch.cat(features["train"]), loss)

    def loader(part: str, batches: list[np.ndarray]) -> DataLoader[ScanFeatures]:
        scans: Any = [ScanFeatures([features[part][scan] for scan in rows], labels[part][rows]) for rows in batches]
        return DataLoader(scans, batch_size=None, collate_fn=lambda batch: batch)

    train, val = loader("train", _draw_batches(step)), loader("val", [np.arange(len(features["val"]))])
    with quiet_lightning():
        trainer = create_trainer(
            Cluster(torch.device("cpu")),
            folder,
            callbacks=[DieOnSigterm()],
            max_epochs=1,
            val_check_interval=max(1, len(train) // _VALIDATIONS),
            enable_checkpointing=False,
        )
        trainer.fit(module, train, val)
    return module.best_loss


def _draw_batches(step: Step) -> list[np.ndarray]:
    """Draw the scans of every training batch, with replacement, so that classes or sites can be balanced."""
    train, random = step.parts["train"], np.random.default_rng(step.seed)
    weights = equalising_weights(train.rows["label"]) if step.balances else np.ones(len(train))
    if step.balances_sites and step.strata:
        weights = equalising_weights(*step.strata)
    steps = min(_MOST_STEPS, 8 * len(train))
    return [random.choice(len(train), _BATCH_SIZE, p=weights / weights.sum()) for _ in range(steps)]
