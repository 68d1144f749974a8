"""Supervised training of any network."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.datamodules.batch import AnyBatch, Batch, as_batch
from chestlab.lightning_modules.gathering import SampleOutputs
from chestlab.lightning_modules.losses import (
    describe_loss,
    finding_weights,
    findings_cross_entropy,
    is_binary,
    loss_from_description,
)
from chestlab.lightning_modules.metrics import Metrics, score
from chestlab.lightning_modules.optimization import Optimization
from chestlab.lightning_modules.restorable import (
    OptimizerMaker,
    RestorableModule,
    SchedulerMaker,
    describe,
    given,
    rebuild,
)

Loss = Callable[[Tensor, Tensor], Tensor]


class Classifier(RestorableModule):
    """Trains a network on labels. Its batches are a `Batch`, or `(images, labels)` from any loader.

    Labels are class numbers (B,), soft labels (B, classes) of floats, or findings (B, findings) of integers. For
    findings, cross-entropy becomes binary cross-entropy. Soft labels are scored by their most probable class.
    It logs `train/loss` and, for `val/` and `test/`: `loss`, `accuracy`, `balanced_accuracy`, `auc` and `metrics`.

    Args:
        network: Maps images (B, 1, H, W) to logits (B, classes). A dict is its form in `hparams`.
        optimization: The optimizer and its schedule; by default AdamW.
        loss: A function of logits and labels. A dict is its form in `hparams`.
        metrics: Further torchmetrics by name. Each gets the whole epoch's log-probabilities and labels.
        optimizer: A function from the trainable parameters to an optimizer. It replaces `optimization`.
        lr_scheduler: A function from that optimizer to a scheduler.

    Raises:
        ChestlabError: If `lr_scheduler` is given without `optimizer`.
    """

    def __init__(
        self,
        network: nn.Module | dict[str, Any],
        optimization: Optimization | dict[str, Any] | None = None,
        loss: Loss | dict[str, Any] | None = F.cross_entropy,
        *,
        metrics: Metrics | None = None,
        optimizer: OptimizerMaker | None = None,
        lr_scheduler: SchedulerMaker | None = None,
    ) -> None:
        super().__init__(optimization or Optimization(), optimizer, lr_scheduler)
        self.network = rebuild(network) if isinstance(network, dict) else given("network", network)
        self.loss = loss_from_description(loss) if isinstance(loss, dict) else loss
        # As a buffer they move to the device once. A list would be copied there in every step, which waits for it.
        self.register_buffer("_finding_weights", finding_weights(self.loss), persistent=False)
        self._metrics = dict((metrics or {}).items())  # a plain dict keeps them out of DDP and of the checkpoint
        self._outputs = SampleOutputs()
        self.save_arguments(network=describe(self.network), loss=describe_loss(self.loss))

    def forward(self, images: Tensor) -> Tensor:
        """Return the network's logits (B, classes) for images (B, 1, H, W) in [0, 1]."""
        return self.network(images)

    def training_step(self, batch: AnyBatch, batch_idx: int) -> dict[str, Tensor]:
        batch = as_batch(batch)
        loss, outputs = self._train_on(batch)
        self.log(
            "train/loss", loss, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True, batch_size=len(batch.image)
        )
        self.log("train/step_loss", loss)  # on the progress bar, it would make every step wait for the GPU
        return {"loss": loss, **outputs}

    def validation_step(self, batch: AnyBatch, batch_idx: int) -> dict[str, Tensor]:
        batch = as_batch(batch)
        logits = self(batch.image).float()
        self._outputs.add(batch.sample, logits, batch.label)
        return self._for_callbacks(logits, batch)

    test_step = validation_step

    def predict_step(self, batch: AnyBatch, batch_idx: int) -> Tensor:
        batch = as_batch(batch)
        return self._for_callbacks(self(batch.image), batch)["probabilities"]

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if not isinstance(self.loss, nn.Module):  # it may have been one, with weights, when it was saved
            checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if not k.startswith("loss.")}

    def _train_on(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        logits = self(batch.image)
        return self._loss(logits, batch.label), self._for_callbacks(logits, batch)

    def _are_findings(self, label: Tensor) -> bool:
        """Floats are soft labels of one class, unless the loss is a binary one."""
        return label.ndim == 2 and (not label.is_floating_point() or is_binary(self.loss))

    def _loss(self, logits: Tensor, label: Tensor) -> Tensor:
        if getattr(self.loss, "func", self.loss) is F.cross_entropy and self._are_findings(label):
            return findings_cross_entropy(logits, label)
        weights = {} if self._finding_weights is None else {"weights": self._finding_weights}
        return given("loss", self.loss)(logits, label, **weights)

    def _log_scores(self, part: str) -> None:
        logits, label = self._outputs.collect()
        are_soft = label.ndim == 2 and not self._are_findings(label)
        scores = score(logits, label.argmax(dim=1) if are_soft else label, self._metrics)
        if callable(self.loss):
            scores["loss"] = self._loss(logits.to(self.device), label.to(self.device)).item()
        self.log_dict({f"{part}/{name}": value for name, value in scores.items()}, sync_dist=True)

    def _for_callbacks(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        logits = logits.detach().float()
        probabilities = logits.sigmoid() if self._are_findings(batch.label) else logits.softmax(dim=1)
        return {"logits": logits, "probabilities": probabilities, "label": batch.label, "sample": batch.sample}
