"""Reading and writing weights, and loading them into a network. A missing weight is always an error."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from chestlab.errors import ChestlabError, some_of
from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.renaming import translated, with_current_names, with_published_names
from chestlab.lightning_modules.networks.transformer_trunks import TransformersTrunk
from chestlab.storage import write_file

_KEY_ENCODERS = ("encoder_k.", "key_encoder.")  # a MoCo checkpoint's second copy of the network
_OUTPUT_LAYERS = ("fc", "head", "classifier")


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> None:
    """Load all of `module`'s weights from those in `weights` whose names start with `prefix`.

    Raises:
        ChestlabError: If one is missing or has another shape.
    """
    weights = with_current_names(module, weights, prefix)
    if unfit := _unfit(module, weights, prefix):
        raise ChestlabError(f"The weights do not fit the network. Missing or of another shape: {some_of(unfit, 3)}.")
    module.load_state_dict({key: weights[prefix + key] for key in module.state_dict()})


def save_weights(path: Path, module: nn.Module, leave_out: tuple[str, ...] = ()) -> None:
    """Write `module`'s weights to the safetensors file `path`, except those whose names start with a `leave_out`."""
    kept = {key: value for key, value in with_published_names(module).items() if not key.startswith(leave_out)}
    # Cloned, because safetensors refuses tied weights.
    tensors = {key: value.detach().cpu().contiguous().clone() for key, value in kept.items()}
    write_file(path, safetensors.torch.save(tensors))


def read_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors in a safetensors file, by name.

    Raises:
        ChestlabError: If the file is damaged.
    """
    try:
        return safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ChestlabError(f"{path} is damaged: {error}") from error


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Return the weights in a safetensors file, a state dict or a training checkpoint, by name.

    Raises:
        ChestlabError: If the file is none of these, or could only be read by running code from it.
    """
    with path.open("rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        return read_weights(path)
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if start[:2] == b"PK" else []
        with torch.serialization.safe_globals([(_Inert, name) for name in foreign]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        weights = next((content[key] for key in ("state_dict", "model") if key in content), content)
        return {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    except (
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        EOFError,
        AttributeError,
        LookupError,
        TypeError,
    ) as error:
        raise ChestlabError(f"{path} is not a checkpoint that can be read without running code from it.") from error


def load_backbone(backbone: Backbone, weights: Mapping[str, Tensor], origin: object) -> None:
    """Load a backbone, or the network inside it, from the first part of `weights` that fits, whatever its prefix.

    Args:
        backbone: Changed in place.
        weights: As `read_checkpoint` returns them.
        origin: Where they came from, for the error message.

    Raises:
        ChestlabError: If no part fits, or if the weights are of a larger network.
    """
    problems = []
    inner = backbone.trunk.model if isinstance(backbone.trunk, TransformersTrunk) else backbone.trunk
    for module in (backbone, inner):
        for prefix in _prefixes(module, weights):
            part = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
            part = _without_dropped_blocks(backbone, module, _as_named_in(module, part))
            try:
                return _load_exactly(module, part)
            except ChestlabError as error:
                problems.append((len(_unfit(module, part)), str(error)))
    problem = min(problems)[1] if problems else f"The weights do not fit the network. It holds {some_of(weights, 3)}."
    raise ChestlabError(f"{origin} cannot start the backbone {backbone.source}. {problem}")


def _as_named_in(module: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if isinstance(module, Backbone):
        return with_current_names(module, weights)
    if not _unfit(module, weights):
        return weights
    return min(weights, translated(module, weights), key=lambda one: len(_unfit(module, one)))


def _without_dropped_blocks(backbone: Backbone, module: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights` are those of `module`, which is the backbone or the network in it."""
    if backbone.blocks_path is None:
        return weights
    blocks = backbone.trunk.get_submodule(backbone.blocks_path)
    path = next(name for name, part in module.named_modules() if part is blocks)

    def is_dropped(key: str) -> bool:
        found = re.match(rf"{re.escape(path)}\.(\d+)\.", key)
        return found is not None and int(found[1]) >= len(blocks)

    return {key: value for key, value in weights.items() if not is_dropped(key)}


def _unfit(module: nn.Module, weights: Mapping[str, Tensor], prefix: str = "") -> list[str]:
    wanted = module.state_dict().items()
    return [key for key, value in wanted if getattr(weights.get(prefix + key), "shape", None) != value.shape]


def _prefixes(module: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    anchor = next((name for name, _ in module.named_parameters()), "")
    found = [key.removesuffix(anchor) for key in weights if key == anchor or key.endswith(f".{anchor}")]
    return sorted((prefix for prefix in found if not any(name in prefix for name in _KEY_ENCODERS)), key=len)


def _load_exactly(module: nn.Module, weights: dict[str, Tensor]) -> None:
    own = module.state_dict()
    counters = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}  # old files lack them
    parts = {key.split(".")[0] for key in own} - set(_OUTPUT_LAYERS)
    extra = [key for key in weights if key not in own and key.split(".")[0] in parts]
    if extra and own.keys() <= (counters | weights).keys():
        raise ChestlabError(f"They are of a larger network than the backbone, which lacks {some_of(extra, 3)}.")
    load_weights(module, counters | weights)


class _Inert:
    """Stands in for the objects that old checkpoints keep among their hyperparameters."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass
