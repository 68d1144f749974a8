"""Learning to pool the features that a frozen network gives for the slices of each scan."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from chestlab.lightning_modules.networks.pooling import ScanPooling


class ScanFeatures(NamedTuple):
    """A batch of scans, which may differ in their numbers of slices."""

    features: Sequence[Tensor]  # (slices, F) for each scan
    label: Tensor


class ScanPooler(LightningModule):
    """Trains a scan pooling and a linear output layer, in place, on batches of `ScanFeatures`.

    It trains on standardised features. When `fit` ends, both layers get the weights of the lowest `val/loss`, with the
    standardisation folded into them, so that they take the network's features as they are.

    Args:
        pooling: Of the kind `attention` or `top_k`.
        output: Maps a scan's pooled features to logits. Its weights start from zero.
        training_features: The features (N, F) of all training slices, for their mean and standard deviation.
        loss: A function of a batch's logits and labels.

    Attributes:
        best_loss: The lowest validation loss so far.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        pooling: ScanPooling,
        output: nn.Linear,
        training_features: Tensor,
        loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    ) -> None:
        super().__init__()
        self.pooling, self.output, self.loss = pooling, output, loss
        std = training_features.std(dim=0)
        self.register_buffer("mean", training_features.mean(dim=0))
        self.register_buffer("std", std + 0.3 * std.mean() + 1e-6)  # or nearly constant features would become noise
        nn.init.zeros_(output.weight)
        self.best_loss, self._best_weights = torch.inf, dict[str, Any]()

    def forward(self, scans: Sequence[Tensor]) -> Tensor:
        """Return the logits (scans, outputs), from the features (slices, F) of each scan."""
        return self.output(torch.stack([self.pooling((slices - self.mean) / self.std) for slices in scans]))

    def training_step(self, batch: ScanFeatures, batch_idx: int) -> Tensor:
        return self.loss(self(batch.features), batch.label)

    def validation_step(self, batch: ScanFeatures, batch_idx: int) -> None:
        self.log("val/loss", self.loss(self(batch.features), batch.label), batch_size=len(batch.label))

    def on_validation_end(self) -> None:
        loss = float(self.trainer.callback_metrics["val/loss"])
        if loss < self.best_loss and not self.trainer.sanity_checking:
            self.best_loss, self._best_weights = loss, deepcopy(self.state_dict())

    @torch.no_grad()
    def on_fit_end(self) -> None:
        if self._best_weights:
            self.load_state_dict(self._best_weights)
        # The slices' shares add up to 1, so standardising commutes with pooling and folds into both linear layers.
        for linear in (self.pooling.project, self.output):
            linear.weight.div_(self.std)
            linear.bias.sub_(linear.weight @ self.mean)
        self.mean.zero_()
        self.std.fill_(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # With more features, a step of the same size moves the logits further.
        lr = 1e-3 * min(1, (512 / len(self.mean)) ** 0.5)
        return torch.optim.AdamW(self.parameters(), lr=lr, weight_decay=0.05)
