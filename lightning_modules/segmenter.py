"""Training a network to mark the lungs."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from chestlab.datamodules.batch import Batch
from chestlab.lightning_modules.gathering import SampleOutputs
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.optimization import Optimization
from chestlab.lightning_modules.restorable import RestorableModule, given

_SMOOTHING = 0.003  # of the image's area, so that a slice without lungs has a loss too


class Segmenter(RestorableModule):
    """Trains a network to mark pixels, by binary cross-entropy plus Dice loss. A batch's `label` is the mask.

    Logs `train/loss`, `val/loss` and `val/dice`.

    Args:
        network: Maps images (B, 1, H, W) to log odds of the same shape. A dict is its form in `hparams`.
        optimization: The optimizer and its schedule; by default AdamW.
    """

    def __init__(
        self, network: nn.Module | dict[str, Any], optimization: Optimization | dict[str, Any] | None = None
    ) -> None:
        super().__init__(optimization or Optimization())
        self.network = LungFinder(**network) if isinstance(network, dict) else given("network", network)
        self._outputs = SampleOutputs()
        self.save_arguments(network={"size": self.network.size} if type(self.network) is LungFinder else None)

    def forward(self, images: Tensor) -> Tensor:
        """Return the log odds that each pixel of images (B, 1, H, W) belongs to the mask."""
        return self.network(images)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        loss = self._train_on(batch)
        self.log("train/loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch.image))
        self.log("train/step_loss", loss)
        return {"loss": loss}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        log_odds = self.network(batch.image)
        self._outputs.add(batch.sample, _losses(log_odds, batch.label), dice(log_odds > 0, batch.label > 0.5))

    def on_validation_epoch_end(self) -> None:
        losses, overlaps = self._outputs.collect()
        self.log_dict({"val/loss": losses.mean().item(), "val/dice": overlaps.mean().item()}, sync_dist=True)

    def _train_on(self, batch: Batch) -> Tensor:
        return _losses(self.network(batch.image), batch.label).mean()


def dice(first: Tensor, second: Tensor, smoothing: float = 1e-12) -> Tensor:
    """Return the Dice coefficient (B,) of each pair of masks (B, ...), which is 1 if both are empty.

    `smoothing`, a share of the image's area, is added to the numerator and the denominator.
    """
    first, second = first.flatten(1).float(), second.flatten(1).float()
    return (2 * (first * second).mean(dim=1) + smoothing) / ((first + second).mean(dim=1) + smoothing)


def _losses(log_odds: Tensor, masks: Tensor) -> Tensor:
    pixelwise = F.binary_cross_entropy_with_logits(log_odds, masks, reduction="none").mean(dim=(1, 2, 3))
    return pixelwise + 1 - dice(log_odds.sigmoid(), masks, _SMOOTHING)
