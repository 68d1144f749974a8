"""MoCo from lightly's parts: its transform, projection head, loss with a memory bank, and momentum update."""

from copy import deepcopy
from typing import Any

import torch
import torchvision
from lightly.loss import NTXentLoss
from lightly.models.modules import MoCoProjectionHead
from lightly.models.utils import update_momentum
from lightly.transforms import MoCoV2Transform
from pytorch_lightning import LightningModule

from benchmarks.contenders.plain_torch import image_folder
from benchmarks.contenders.timing import time_training
from benchmarks.workload import MOMENTUM, QUEUE_SIZE, TEMPERATURE, Workload


class _MoCo(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.query_encoder = torchvision.models.resnet50()
        self.query_encoder.fc = MoCoProjectionHead(2048, 2048, 128)
        self.key_encoder = deepcopy(self.query_encoder).requires_grad_(False)
        self.loss = NTXentLoss(TEMPERATURE, memory_bank_size=(QUEUE_SIZE, 128))

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        (first, second), _ = batch
        update_momentum(self.query_encoder, self.key_encoder, MOMENTUM)
        with torch.no_grad():
            keys = self.key_encoder(second)
        return self.loss(self.query_encoder(first), keys)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.query_encoder.parameters(), lr=0.004, momentum=0.9, weight_decay=1e-4)


def moco(workload: Workload) -> None:
    loader = image_folder(workload, MoCoV2Transform(workload.image_size))
    time_training(_MoCo(), workload, workload.precision, train_dataloaders=loader)
