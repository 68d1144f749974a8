"""How far each weight lies from the output, for layer-wise learning-rate decay."""

from timm.models import group_parameters
from torch import nn

from chestlab.lightning_modules.networks.backbones import Backbone


def layer_depths(module: nn.Module) -> dict[nn.Parameter, int]:
    """1 for the last block of each backbone's trunk, 2 for the one before, and so on. Other weights are left out."""
    depths: dict[nn.Parameter, int] = {}
    for trunk in (part.trunk for part in module.modules() if isinstance(part, Backbone)):
        layers = _layers(trunk)
        trained = {name: weight for name, weight in trunk.named_parameters() if weight.requires_grad}
        from_top = sorted({layers[name] for name in trained}, reverse=True)
        depths |= {weight: from_top.index(layers[name]) + 1 for name, weight in trained.items()}
    return depths


def _layers(trunk: nn.Module) -> dict[str, int]:
    if matcher := getattr(trunk, "group_matcher", None):
        return dict(group_parameters(trunk, matcher(coarse=False), reverse=True))
    # Elsewhere a layer is the first numbered module on a weight's path, or else the module that holds it.
    numbers: dict[str, int] = {}
    return {name: numbers.setdefault(_block(name), len(numbers)) for name, _ in trunk.named_parameters()}


def _block(name: str) -> str:
    path = name.split(".")[:-1]
    return ".".join(path[: next((i + 1 for i, part in enumerate(path) if part.isdigit()), len(path))])
