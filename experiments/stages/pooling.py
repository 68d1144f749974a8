"""The step that learns to pool a frozen network's features of all slices, which a head stage adds before itself."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.datamodules.loading.balance import equalising_weights
from chestlab.datamodules.loading.batches import labels_of
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import view_of
from chestlab.experiments.stages.weights import starting_network
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules import Network
from chestlab.lightning_modules.losses import findings_cross_entropy
from chestlab.lightning_modules.networks.transfer import save_weights
from chestlab.terminal import say

_MOST_STEPS, _SCANS_A_STEP, _CHECKS = 600, 8, 20


class PoolingStage(Stage):
    kind: str = "pooling"
    mirror: bool

    frames_itself = True
    learns_labels = True
    leaves_network = True
    unkeyed = {"kind"}

    def run(self, step: Step, context: Context) -> dict[str, Any]:
        network, bags = starting_network(step, context, with_output=True), {}
        for part, scans in step.parts.items():
            features = context.features.of_pictures(network, self.mirror, scans.pictures()[0], view_of(step, context))
            bags[part] = torch.from_numpy(features).split(scans.rows["count"].tolist())

        def fit() -> dict[str, Any]:
            loss = _fit(network.cpu(), bags, step)
            say(f"  val/loss {loss:.3f}")
            save_weights(context.folder.stage(step.name) / WEIGHTS, network)
            return {"val/loss": loss}

        return context.cluster.on_leader(fit)


def _fit(network: Network, bags: dict[str, tuple[Tensor, ...]], step: Step) -> float:
    """Trains the pooling and the output, and leaves them as they were at their best validation loss."""
    pooling: Any = network.pooling
    output, labels = network.output[-1], {part: labels_of(one, step.classes) for part, one in step.parts.items()}  # type: ignore[index]
    everything = torch.cat(bags["train"])
    mean, spread = everything.mean(dim=0), everything.std(dim=0)
    spread = spread + 0.3 * spread.mean() + 1e-6
    del everything
    nn.init.zeros_(output.weight)
    layers = nn.ModuleList([pooling, output])
    optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-3 * min(1, (512 / len(mean)) ** 0.5), weight_decay=0.05)
    criterion = F.cross_entropy if labels["train"].ndim == 1 else findings_cross_entropy

    def loss_on(part: str, scans: np.ndarray) -> Tensor:
        pooled = torch.stack([pooling((bags[part][scan] - mean) / spread) for scan in scans])
        return criterion(output(pooled), labels[part][scans])

    random, best = np.random.default_rng(step.seed), (np.inf, layers.state_dict())
    chance = equalising_weights(step.parts["train"].rows["label"]) if step.balances else np.ones(len(bags["train"]))
    if step.balances_sites and step.strata:
        chance = equalising_weights(*step.strata)
    steps = min(_MOST_STEPS, 8 * len(chance))
    for number in range(1, steps + 1):
        optimizer.zero_grad()
        loss_on("train", random.choice(len(chance), _SCANS_A_STEP, p=chance / chance.sum())).backward()
        optimizer.step()
        if number % max(1, steps // _CHECKS) == 0:
            with torch.no_grad():
                loss = loss_on("val", np.arange(len(bags["val"]))).item()
            best = (loss, deepcopy(layers.state_dict())) if loss < best[0] else best
    layers.load_state_dict(best[1])
    with torch.no_grad():  # the weights add up to 1, so standardising folds into both linear layers
        for linear in (pooling.project, output):
            linear.weight /= spread
            linear.bias -= linear.weight @ mean
    return float(best[0])
