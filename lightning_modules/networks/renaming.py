"""Keeping stored weights usable when timm or transformers renames the weights of a network.

Both libraries go on reading the names under which a network was published. So chestlab stores those names, and lets
the installed library translate them.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.transformer_trunks import TransformersTrunk, current_names, published_names

Weights = dict[str, Tensor]


def with_current_names(module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> Weights:
    """Rename the stored weights of each backbone in `module` as the installed libraries name them.

    Args:
        module: The module that the weights are for.
        weights: Stored weights. Those whose names already fit, or cannot be translated, are returned as they are.
        prefix: What precedes the names of `module` in `weights`.
    """
    weights = dict(weights)
    for start, model in _library_models(module, prefix):
        if any(start + name not in weights for name in model.state_dict()):
            weights = _renamed(weights, start, model, translated)
    return weights


def with_published_names(module: nn.Module) -> Weights:
    """Return the state dict of `module`, under the names that other versions of transformers read too."""
    weights = dict(module.state_dict())
    for start, model in _library_models(module):
        if _is_of_transformers(model):
            weights = _renamed(weights, start, model, published_names)
    return weights


def translated(model: nn.Module, weights: Weights) -> Weights:
    """Return `weights` renamed for `model` by its own library. timm also resizes a position embedding."""
    if _is_of_transformers(model):
        return current_names(model, weights)
    if timm_filter := getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None):
        with suppress(KeyError, RuntimeError, AssertionError, ValueError):  # loading names the weights that do not fit
            return timm_filter(dict(weights), model)
    return weights


def _library_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The network inside each backbone, with the prefix of its weights. One that is shared comes for each owner."""
    for name, part in module.named_modules(remove_duplicate=False):
        if isinstance(part, Backbone):
            start = f"{prefix}{name}." if name else prefix
            if isinstance(part.trunk, TransformersTrunk):
                yield f"{start}trunk.model.", part.trunk.model
            else:
                yield f"{start}trunk.", part.trunk


def _renamed(weights: Weights, start: str, model: nn.Module, rename: Callable[[Any, Weights], Weights]) -> Weights:
    own = {key.removeprefix(start): value for key, value in weights.items() if key.startswith(start)}
    if not own:
        return weights
    others = {key: value for key, value in weights.items() if not key.startswith(start)}
    return others | {start + key: value for key, value in rename(model, own).items()}


def _is_of_transformers(model: nn.Module) -> bool:
    return type(model).__module__.startswith("transformers.") and hasattr(model, "from_pretrained")
