"""Networks from their settings, and their weights on disk."""

from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import NetworkSettings
from chestlab.lightning_modules.networks import Network, create_backbone
from chestlab.lightning_modules.networks.transfer import load_moco_checkpoint
from chestlab.storage import write_file

WEIGHTS = "weights.safetensors"


def save_weights(path: Path, module: nn.Module) -> None:
    tensors = {key: value.detach().cpu().contiguous() for key, value in module.state_dict().items()}
    write_file(path, safetensors.torch.save(tensors))


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ChestlabError(f"{path} is damaged: {error}") from error


def build_network(
    settings: NetworkSettings, image_size: int, num_classes: int, initialise: Iterable[str] = ()
) -> Network:
    """Backbones named in `initialise` get the pretrained weights that `settings` asks for; the rest stay random."""
    backbones = []
    for position, name in enumerate(settings.backbones):
        checkpoint = settings.checkpoint if position == 0 and name in initialise else None
        pretrained = settings.pretrained and name in initialise and not checkpoint
        backbones.append(create_backbone(name, pretrained=pretrained, image_size=image_size, view=settings.view))
        if checkpoint:
            load_moco_checkpoint(backbones[-1], checkpoint)
    options = settings.model_dump(include={"squeeze_excite", "hidden", "dropout", "frozen"})
    return Network(backbones, num_classes, **options)
