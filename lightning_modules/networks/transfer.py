"""Moving weights into a backbone. Every weight must arrive."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chestlab.errors import ChestlabError, some_of
from chestlab.lightning_modules.networks.backbones import Backbone

# Where the query encoder lies in checkpoints of lightning-bolts and of the original MoCo code
_QUERY_ENCODER_PREFIXES = ("encoder_q.", "module.encoder_q.")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> None:
    """Fill all of `module` from the `weights` whose names start with `prefix`."""
    wanted = module.state_dict()
    unfit = [key for key, value in wanted.items() if getattr(weights.get(prefix + key), "shape", None) != value.shape]
    if unfit:
        raise ChestlabError(f"The weights do not fit the network. Missing or of another shape: {some_of(unfit, 3)}.")
    module.load_state_dict({key: weights[prefix + key] for key in wanted})


def load_moco_checkpoint(backbone: Backbone, path: Path) -> None:
    """Take the query encoder of a lightning-bolts or original MoCo checkpoint. None of the file's code is run."""
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if _is_zip(path) else []
        with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        weights = checkpoint.get("state_dict", checkpoint)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, AttributeError, IndexError, KeyError) as error:
        raise ChestlabError(f"{path} is not a checkpoint that can be read without running code from it.") from error
    prefix = next((p for p in _QUERY_ENCODER_PREFIXES if any(key.startswith(p) for key in weights)), None)
    if prefix is None:
        raise ChestlabError(f"{path} has no MoCo query encoder (encoder_q). It holds {some_of(weights, 3)}.")
    own = {prefix + key for key in backbone.trunk.state_dict()}
    if extra := [key for key in weights if key.startswith(prefix + "layer") and key not in own]:
        raise ChestlabError(f"{path} is of a larger network than the backbone, which lacks {some_of(extra, 3)}.")
    load_weights(backbone.trunk, weights, prefix)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


class _Inert:
    """Stands in for the objects that old checkpoints keep among their hyperparameters."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass
