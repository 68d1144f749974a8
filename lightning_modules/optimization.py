"""The optimizer and its schedule."""

import math
from typing import Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRSchedulerConfig
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from chestlab.lightning_modules.networks.depths import layer_depths
from chestlab.settings import Settings


class Optimization(Settings):
    """The settings of an optimizer, and of a learning rate that warms up and then follows `schedule`."""

    name: Literal["adamw", "sgd"] = Field(default="adamw", description="The optimizer")
    lr: PositiveFloat = Field(default=1e-4, description="The learning rate at `reference_batch`")
    reference_batch: PositiveInt = Field(default=32, description="The total batch size that `lr` is meant for")
    weight_decay: NonNegativeFloat = Field(default=1e-4, description="Not applied to biases and norm scales")
    momentum: float = Field(default=0.9, ge=0, lt=1, description="Of SGD")
    schedule: Literal["cosine", "constant"] = Field(default="cosine", description="Of the rate, after the warm-up")
    warmup: float = Field(default=0.05, ge=0, lt=1, description="The share of all steps in which the rate rises")
    layer_decay: float | None = Field(
        default=None, gt=0, le=1, description="Each block of a backbone learns at this share of the next one's rate"
    )
    backbone_share: float | None = Field(
        default=None, gt=0, le=1, description="The backbones learn at this share of the rate of the layers after them"
    )

    def scaled_to(self, total_batch: int) -> Self:
        """Return these settings for `total_batch` samples in each optimizer step.

        SGD's learning rate grows with the batch size, and AdamW's with its square root.
        """
        factor = (total_batch / self.reference_batch) ** (1 if self.name == "sgd" else 0.5)
        return self.model_copy(update={"lr": self.lr * factor, "reference_batch": total_batch})

    def configure(self, module: LightningModule) -> OptimizerLRSchedulerConfig:
        """Return what `configure_optimizers` must, for the trainable weights of `module`, which is in a Trainer."""
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        depths = layer_depths(module) if self.layer_decay or self.backbone_share else {}
        groups = [
            {
                "params": [p for p in trained if depths.get(p, 0) == depth and (p.ndim > 1) == decays],
                "weight_decay": self.weight_decay * decays,
                "lr": self.lr * (self.layer_decay or 1) ** depth * ((self.backbone_share or 1) if depth else 1),
            }
            for depth in sorted({0, *depths.values()})
            for decays in (True, False)
        ]
        # A fused optimizer is one kernel, and skips a float16 overflow without asking the host.
        # Lightning cannot clip its gradients.
        fuses = not module.trainer.gradient_clip_val
        optimizer: Optimizer
        if self.name == "adamw":
            optimizer = AdamW(groups, self.lr, fused=fuses)
        elif fuses and module.device.type == "cuda":
            optimizer = SGD(groups, self.lr, self.momentum, fused=True)
            for weight in trained if self.momentum else []:  # torch leaves them unset if the first step overflows
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        else:
            optimizer = SGD(groups, self.lr, self.momentum)
        total_steps = module.trainer.estimated_stepping_batches
        scheduler = LambdaLR(optimizer, lambda step: self._rate_factor(step, total_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _rate_factor(self, step: int, total_steps: float) -> float:
        if not 0 < total_steps < math.inf:  # a Trainer without an end
            return 1.0
        warmup_steps = int(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / (warmup_steps + 1)
        if self.schedule == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


class ContrastiveOptimization(Optimization):
    """MoCo v2's optimizer, for convolutional networks."""

    name: Literal["adamw", "sgd"] = "sgd"
    lr: PositiveFloat = 0.03
    reference_batch: PositiveInt = 256


class TransformerContrastiveOptimization(ContrastiveOptimization):
    """MoCo v3's optimizer, for vision transformers."""

    name: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 1.5e-4
    weight_decay: NonNegativeFloat = 0.1
