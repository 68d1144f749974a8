import torch
from pytorch_lightning import Trainer

from chestlab.datamodules import ImageDataModule, Preprocessing
from chestlab.lightning_modules import create_backbone


def plain_trainer(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**quiet | {"devices": 1, "max_epochs": 1} | options)


def tiny(name="tiny_resnet"):
    torch.manual_seed(0)
    return create_backbone(name, pretrained=False, image_size=32)


def small_batches(path, batch_size=8, kind=ImageDataModule):
    return kind(path, batch_size=batch_size, preprocessing=Preprocessing(image_size=32))


def snapshot(module):
    return {key: value.detach().cpu().clone() for key, value in module.state_dict().items()}


def changed(before, after):
    return [key for key in before if not torch.equal(before[key], after[key].cpu())]
