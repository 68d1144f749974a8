"""Pretraining a backbone on the labels of several sets at once."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from chestlab.datamodules.batch import Batch, Task
from chestlab.lightning_modules.gathering import SampleOutputs
from chestlab.lightning_modules.networks import Backbone, Network
from chestlab.lightning_modules.networks.patch_dropping import without_black_patches
from chestlab.lightning_modules.optimization import Optimization
from chestlab.lightning_modules.restorable import RestorableModule, describe, given, rebuild
from chestlab.lightning_modules.segmenter import dice


class MultiTask(RestorableModule):
    """Trains one network with outputs for each task. An image counts only in the tasks that have a label for it.

    Logs `train/loss`, `val/loss`, `val/auc` (the mean over tasks), each task's `val/<task>/auc` or `val/<task>/mae`,
    and with lesion masks `val/peak_in_lesion`.

    Args:
        network: With one backbone, and the output layer of `task_outputs`. If the backbone has a lesion output, the
            batches must have `lesions`. A dict is its form in `hparams`.
        tasks: In the order of the outputs and of the columns of `Batch.label`.
        optimization: The optimizer and its schedule.
        keep_patches: The share of a vision transformer's patches that a training step keeps. Black ones go first.
    """

    def __init__(
        self,
        network: Network | dict[str, Any],
        tasks: Sequence[Task | dict[str, Any]],
        optimization: Optimization | dict[str, Any] | None = None,
        keep_patches: float = 1,
    ) -> None:
        super().__init__(optimization or Optimization())
        self.tasks, self.keep_patches = [Task.model_validate(task) for task in tasks], keep_patches
        if isinstance(network, dict):
            network = rebuild(network)
            network.output = task_outputs(network.num_features, self.tasks)
        self.network: Network = given("network", network)
        described = [task.model_dump() for task in self.tasks]
        self.save_arguments(network=describe(self.network), tasks=described, keep_patches=keep_patches)
        weights = [weight for task in self.tasks for weight in task.weights or [1.0] * len(task.outputs)]
        self.weights = nn.Buffer(torch.tensor(weights), persistent=False)
        self._outputs = SampleOutputs()

    def forward(self, images: Tensor) -> Tensor:
        """Return the outputs of all tasks (B, outputs), for images (B, 1, H, W) in [0, 1]."""
        return self.network(images)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        loss = self._train_on(batch)
        self.log("train/loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch.image))
        self.log("train/step_loss", loss)
        return {"loss": loss}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        losses, outputs, peak_in_lesion = self._step(batch, keep_patches=1)
        self._outputs.add(batch.sample, losses, outputs, batch.label, peak_in_lesion)

    def on_validation_epoch_end(self) -> None:
        losses, outputs, labels, peak_in_lesion = self._outputs.collect()
        scores = {"loss": losses.mean().item(), "peak_in_lesion": peak_in_lesion.nanmean().item()}
        if outputs.isfinite().all():  # otherwise the loss says that training has diverged
            for task, own_outputs, own_labels in by_task(self.tasks, outputs, labels):
                scores[f"{task.name}/{task.metric}"] = score_task(task, own_outputs.numpy(), own_labels.numpy())
        scores["auc"] = torch.tensor([one for name, one in scores.items() if name.endswith("/auc")]).nanmean().item()
        known = {f"val/{name}": one for name, one in scores.items() if name == "loss" or not np.isnan(one)}
        self.log_dict(known, sync_dist=True)

    def _train_on(self, batch: Batch) -> Tensor:
        return self._step(batch, self.keep_patches)[0].mean()

    def _step(self, batch: Batch, keep_patches: float) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's loss, its outputs, and whether its lesion map peaks in a lesion (NaN if it has none)."""
        backbone = cast(Backbone, self.network.backbones[0])
        maps, kept = without_black_patches(backbone, batch.image, keep_patches)
        outputs = self.network.output(self.network.embed([maps], batch.image, kept)).float()
        losses = torch.zeros_like(outputs[:, 0])
        for task, own_outputs, labels, weights in by_task(self.tasks, outputs, batch.label, self.weights):
            losses = losses + _LOSSES[task.kind](own_outputs, labels.nan_to_num(), weights * ~labels.isnan())
        if backbone.lesion_output is None or batch.lesions is None:
            return losses, outputs, torch.full_like(losses, torch.nan)

        log_odds = backbone.lesion_output(maps).float()
        masks = F.adaptive_avg_pool2d(backbone.view.without_margin(batch.lesions), log_odds.shape[-1])
        counts = self.network.pooling_weights(batch.image, backbone, log_odds.shape[-1], kept) * ~masks.isnan()
        masks = masks.nan_to_num()
        per_patch = F.binary_cross_entropy_with_logits(log_odds, masks, reduction="none")
        peak = log_odds.masked_fill(counts < 0.5, -torch.inf).flatten(1).argmax(dim=1, keepdim=True)
        hit = (masks.flatten(1).gather(1, peak)[:, 0] > 0.5).float()
        has_lesion = masks.amax(dim=(1, 2, 3)) > 0.5
        # A small lesion is a tiny share of the patches, so cross-entropy alone would hardly notice it.
        missed = (1 - dice(log_odds.sigmoid() * (counts > 0.5), masks)) * has_lesion
        return losses + (per_patch * counts).mean(dim=(1, 2, 3)) + missed, outputs, hit.where(has_lesion, torch.nan)


def task_outputs(num_features: int, tasks: Sequence[Task]) -> nn.Module:
    """Return the output layer for `tasks`. Features are standardised first, as for the heads that later use them."""
    linear = nn.Linear(num_features, sum(len(task.outputs) for task in tasks))
    # Random outputs would pull a good backbone in random directions during the first steps.
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(nn.BatchNorm1d(num_features, affine=False), linear)


def by_task(tasks: Sequence[Task], *tensors: Tensor) -> Iterator[tuple]:
    """Yield each task with its own columns of each of `tensors`, whose last dimension has the outputs of all."""
    widths = [len(task.outputs) for task in tasks]
    return zip(tasks, *(tensor.split(widths, dim=-1) for tensor in tensors), strict=True)


def score_task(task: Task, outputs: np.ndarray, labels: np.ndarray) -> float:
    """Return the task's `metric` over the images whose label is not NaN, or NaN if it is undefined.

    The AUC is the mean over the classes or findings that some images have and others lack.
    """
    known = ~np.isnan(labels)
    if task.metric == "mae":
        return float(np.abs(outputs - labels)[known].mean() * task.deviation) if known.any() else np.nan
    scores = torch.from_numpy(outputs).log_softmax(dim=1).numpy() if task.kind == "classes" else outputs
    columns = [(truth[rows], score[rows]) for truth, score, rows in zip(labels.T, scores.T, known.T, strict=True)]
    aucs = [roc_auc_score(truth, score) for truth, score in columns if len(set(truth)) > 1]
    return float(np.mean(aucs)) if aucs else np.nan


# Each loss takes outputs, labels and weights, all (B, outputs of the task), and gives (B,). An unknown label has the
# weight 0, so no loss needs to select rows, which would make a GPU wait.
def _classes_loss(logits: Tensor, one_hot: Tensor, weights: Tensor) -> Tensor:
    return -(logits.log_softmax(dim=1) * one_hot * weights).sum(dim=1)


def _findings_loss(logits: Tensor, present: Tensor, odds: Tensor) -> Tensor:
    weights = odds.where(present > 0, (odds > 0).float()) * (1 + odds) / (2 * odds).clamp(min=1e-6)  # 1 on average
    each = F.binary_cross_entropy_with_logits(logits, present, weights, reduction="none")
    return each.sum(dim=1) / logits.shape[1] ** 0.5  # so that its gradient is as long as that of one class


def _number_loss(predicted: Tensor, true: Tensor, weights: Tensor) -> Tensor:
    return (F.smooth_l1_loss(predicted, true, reduction="none") * weights).sum(dim=1)


_LOSSES = {"classes": _classes_loss, "findings": _findings_loss, "number": _number_loss}
