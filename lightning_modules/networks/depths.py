"""How far each weight lies from the output, for layer-wise learning-rate decay and for freezing early blocks."""

import re

from timm.models import group_parameters
from torch import nn

from chestlab.lightning_modules.networks.backbones import Backbone


def layer_depths(module: nn.Module) -> dict[nn.Parameter, int]:
    """Number the layers of every backbone in `module`, from the output back.

    Returns:
        For each trainable weight of a backbone's trunk: 1 in its last layer, 2 in the one before, and so on.
    """
    depths: dict[nn.Parameter, int] = {}
    for trunk in (part.trunk for part in module.modules() if isinstance(part, Backbone)):
        for depth, weights in enumerate(reversed(_weights_by_layer(trunk)), start=1):
            depths |= dict.fromkeys(weights, depth)
    return depths


def weights_by_block(trunk: nn.Module) -> list[list[nn.Parameter]]:
    """Return the trainable weights of `trunk`, block by block from the input on.

    The first entry is the stem or the embedding. A layer that only normalises belongs to the block before it.
    """
    blocks: list[list[nn.Parameter]] = []
    # transformers spreads its embedding over several modules.
    embedding = {weight for name, weight in trunk.named_parameters() if name.startswith("model.embeddings.")}
    for weights in _weights_by_layer(trunk):
        if not blocks or any(weight.ndim > 1 and weight not in embedding for weight in weights):
            blocks.append([])
        blocks[-1] += weights
    return blocks


def _weights_by_layer(trunk: nn.Module) -> list[list[nn.Parameter]]:
    numbers, layers = _layer_numbers(trunk), dict[int, list[nn.Parameter]]()
    for name, weight in trunk.named_parameters():
        if weight.requires_grad:
            layers.setdefault(numbers[name], []).append(weight)
    return [layers[number] for number in sorted(layers)]


def _layer_numbers(trunk: nn.Module) -> dict[str, int]:
    if matcher := getattr(trunk, "group_matcher", None):
        return dict(group_parameters(trunk, matcher(coarse=False), reverse=True))
    # Elsewhere a layer is the first numbered module on a weight's path, or else the module that holds it.
    numbers: dict[str, int] = {}
    return {name: numbers.setdefault(_layer_name(name), len(numbers)) for name, _ in trunk.named_parameters()}


def _layer_name(weight_name: str) -> str:
    # peft moves a layer's weights into submodules, which must not count as layers of their own.
    path = re.sub(r"\.(base_layer|lora_[AB]\.default)\.", ".", weight_name).split(".")[:-1]
    return ".".join(path[: next((i + 1 for i, part in enumerate(path) if part.isdigit()), len(path))])
