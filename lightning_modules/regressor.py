"""Training any network to predict a number."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.datamodules.batch import AnyBatch, Batch, as_batch
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.gathering import SampleOutputs
from chestlab.lightning_modules.optimization import Optimization
from chestlab.lightning_modules.restorable import (
    OptimizerMaker,
    RestorableModule,
    SchedulerMaker,
    describe,
    given,
    rebuild,
)


class Regressor(RestorableModule):
    """Trains `network`, which maps images (B, 1, H, W) to one output (B, 1), on labels (B,).

    The network learns `(label - centre) / spread`, so that one learning rate suits any unit. The module itself returns
    numbers (B,) in the labels' unit. Its batches are a `Batch`, or `(images, labels)` from any loader.
    It logs `train/loss` and, for `val/` and `test/`: `loss`, `mae` and `rmse`.

    Args:
        network: Such as a `Network` with `num_classes=1`. A dict is its form in `hparams`.
        optimization: The optimizer and its schedule.
        loss: A function of the network's outputs (B,) and the standardised labels (B,). By default it is Huber's,
            which a few wrong labels cannot dominate.
        centre: The mean of the training labels, as `ImageDataModule.label_scale` gives it.
        spread: Their standard deviation.
        optimizer: A function from the parameters to an optimizer. It replaces `optimization`.
        lr_scheduler: A function from that optimizer to a scheduler.

    Raises:
        ChestlabError: If `spread` is not positive.
    """

    def __init__(
        self,
        network: nn.Module | dict[str, Any],
        optimization: Optimization | dict[str, Any] | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | str | None = "huber",
        *,
        centre: float = 0.0,
        spread: float = 1.0,
        optimizer: OptimizerMaker | None = None,
        lr_scheduler: SchedulerMaker | None = None,
    ) -> None:
        super().__init__(optimization or Optimization(), optimizer, lr_scheduler)
        if not spread > 0:
            raise ChestlabError(f"spread is the labels' standard deviation, so it must be above 0, and not {spread}.")
        self.network = rebuild(network) if isinstance(network, dict) else given("network", network)
        self.loss = F.huber_loss if loss == "huber" else loss
        self.centre, self.spread = float(centre), float(spread)
        self._outputs = SampleOutputs()
        stored_loss = "huber" if self.loss is F.huber_loss else None
        self.save_arguments(network=describe(self.network), loss=stored_loss, centre=self.centre, spread=self.spread)

    def forward(self, images: Tensor) -> Tensor:
        return self._standardised(images) * self.spread + self.centre

    def training_step(self, batch: AnyBatch, batch_idx: int) -> dict[str, Tensor]:
        batch = as_batch(batch)
        loss, predicted = self._train_on(batch)
        self.log(
            "train/loss", loss, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True, batch_size=len(batch.image)
        )
        self.log("train/step_loss", loss)  # on the progress bar, it would make every step wait for the GPU
        return {"loss": loss, "predicted": predicted, "label": batch.label, "sample": batch.sample}

    def validation_step(self, batch: AnyBatch, batch_idx: int) -> dict[str, Tensor]:
        batch = as_batch(batch)
        predicted = self(batch.image)
        self._outputs.add(batch.sample, predicted, batch.label.flatten())
        return {"predicted": predicted, "label": batch.label, "sample": batch.sample}

    test_step = validation_step

    def predict_step(self, batch: AnyBatch, batch_idx: int) -> Tensor:
        return self(as_batch(batch).image)

    def on_validation_epoch_end(self) -> None:
        self._log_scores("val")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def _train_on(self, batch: Batch) -> tuple[Tensor, Tensor]:
        outputs = self._standardised(batch.image)
        return self._loss(outputs, batch.label), outputs.detach() * self.spread + self.centre

    def _standardised(self, images: Tensor) -> Tensor:
        outputs = self.network(images).float()
        if outputs.numel() != len(outputs):
            raise ChestlabError(f"A Regressor's network needs one output, and this has {outputs[0].numel()}.")
        return outputs.flatten()

    def _loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        return given("loss", self.loss)(outputs, (label.flatten().float() - self.centre) / self.spread)

    def _log_scores(self, part: str) -> None:
        predicted, label = self._outputs.collect()
        errors = (predicted - label).double()
        scores = {"mae": errors.abs().mean().item(), "rmse": errors.square().mean().sqrt().item()}
        if callable(self.loss):
            outputs = (predicted - self.centre) / self.spread
            scores["loss"] = self._loss(outputs.to(self.device), label.to(self.device)).item()
        self.log_dict({f"{part}/{name}": value for name, value in scores.items()}, sync_dist=True)
