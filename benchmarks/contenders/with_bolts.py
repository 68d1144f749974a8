"""lightning-bolts' Moco_v2 with its own transforms, on Lightning 1.9."""

from pathlib import Path
from typing import Any

import torch
from pl_bolts.models.self_supervised import Moco_v2
from pl_bolts.transforms.self_supervised.moco_transforms import MoCo2TrainImagenetTransforms
from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from benchmarks.contenders.plain_torch import image_folder
from benchmarks.contenders.timing import time_training
from benchmarks.workload import MOMENTUM, QUEUE_SIZE, TEMPERATURE, Workload


class _Data(LightningDataModule):
    name = "ct"  # Moco_v2 asks for it

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__()
        self._loader = loader

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader


def _moco(network: str) -> Moco_v2:
    return Moco_v2(
        network, num_negatives=QUEUE_SIZE, encoder_momentum=MOMENTUM, softmax_temperature=TEMPERATURE, use_mlp=True
    )


def moco(workload: Workload) -> None:
    loader = image_folder(workload, MoCo2TrainImagenetTransforms(workload.image_size))
    precision = {"32-true": 32, "bf16-mixed": "bf16", "16-mixed": 16}[workload.precision]
    time_training(_moco("resnet50"), workload, precision, datamodule=_Data(loader))


def reference_step(workload: Workload) -> dict[str, float]:
    """Train one step, and leave its start, its views and its checkpoint for `ours.parity`."""
    torch.manual_seed(0)
    module, grey = _moco("resnet18"), torch.rand(2, 8, 1, 64, 64)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    torch.save({"start": module.state_dict(), "views": grey}, Path(workload.scratch, "bolts-start.pt"))
    batch = (list((grey - mean) / std), torch.zeros(8))
    trainer = Trainer(max_epochs=1, limit_val_batches=0, logger=False, enable_checkpointing=False, accelerator="cpu")
    trainer.fit(module, datamodule=_Data(DataLoader([batch], batch_size=None)))
    trainer.save_checkpoint(Path(workload.scratch, "bolts-end.ckpt"))
    loss = trainer.callback_metrics["train_loss"]
    end = {"loss": loss, "queue": module.queue, "pointer": module.queue_ptr, "stem": module.encoder_q.conv1.weight.data}
    torch.save(end, Path(workload.scratch, "bolts-end.pt"))
    return {"loss": float(loss)}
