"""Supervised training of any network."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from chestlab.datamodules.batch import Batch
from chestlab.lightning_modules.gathering import SampleOutputs
from chestlab.lightning_modules.optimization import Optimization


class Classifier(LightningModule):
    """Trains `network`, which maps images (B, 1, H, W) to logits (B, classes).

    Logs `train/loss` and, for `val/` and `test/`: `loss`, `accuracy`, `balanced_accuracy` and `auc`.
    """

    def __init__(
        self,
        network: nn.Module,
        optimization: Optimization | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy,
    ) -> None:
        super().__init__()
        self.network = network
        self.optimization = optimization or Optimization()
        self.loss = loss
        self._outputs = SampleOutputs()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(self(batch.image), batch.label)
        self.log("train/loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch.image))
        self.log("train/step_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._outputs.add(batch.sample, self(batch.image).float(), batch.label)

    test_step = validation_step

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self(batch.image).float().softmax(dim=1)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        return self.optimization.configure(self)

    def _log_scores(self, part: str) -> None:
        logits, label = self._outputs.collect()
        correct, present = (logits.argmax(dim=1) == label).double(), label.unique()
        scores = {
            "loss": self.loss(logits, label).item(),
            "accuracy": correct.mean().item(),
            "balanced_accuracy": torch.stack([correct[label == c].mean() for c in present]).mean().item(),
        }
        if len(present) > 1 and logits.isfinite().all():
            # Log odds, because probabilities of huge logits would all tie at 0 or 1.
            odds = [logits[:, c] - logits.index_fill(1, c, -torch.inf).logsumexp(dim=1) for c in present]
            areas = [roc_auc_score(label == c, score) for c, score in zip(present, odds, strict=True)]
            scores["auc"] = sum(areas) / len(areas)
        self.log_dict({f"{part}/{name}": value for name, value in scores.items()}, sync_dist=True)
