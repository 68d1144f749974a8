"""Vision models of Hugging Face transformers, which is an extra. No code from a hub is ever run."""

import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.chest_models import CHEST_MODELS, short_name_of
from chestlab.lightning_modules.networks.feature_maps import UnusableOutputError
from chestlab.lightning_modules.networks.sources import Architecture

# The weights that are put before the patches.
_PREFIX_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
_FINAL_NORMS = ("layernorm", "norm", "post_layernorm")


class TransformersTrunk(nn.Module):
    """Wraps a model of transformers: normalised images (B, 3, H, W) -> its last hidden state.

    Args:
        model: A vision model without a classifier.
        statistics: The `mean` and `std` of its training images, or {} for ImageNet's.

    Raises:
        ChestlabError: If the model takes no images, or shuffles its patches.
    """

    def __init__(self, model: Any, statistics: dict[str, Any]) -> None:
        super().__init__()
        arguments = inspect.signature(model.forward).parameters
        if "pixel_values" not in arguments or "input_ids" in arguments:
            raise ChestlabError(f"The {model.config.model_type} model of transformers does not take images.")
        if model.config.model_type == "vit_mae":
            raise ChestlabError(
                "The vit_mae model of transformers hides and shuffles its patches. "
                "Use timm's copy of its weights, such as vit_base_patch16_224.mae."
            )
        self.model, self.pretrained_cfg = model, statistics
        self.num_prefix_tokens = sum(
            weight.shape[:-1].numel() for name, weight in model.named_parameters() if name.endswith(_PREFIX_TOKENS)
        )
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images, **self._options).last_hidden_state

    def blocks_path(self) -> str | None:
        """Return the name of the list of blocks, or None unless all blocks give maps of one size."""
        config = self.model.config
        if any(hasattr(config, stages) for stages in ("depths", "hidden_sizes")) or not hasattr(config, "patch_size"):
            return None
        count = getattr(config, "num_hidden_layers", None)
        lists = (name for name, part in self.named_modules() if isinstance(part, nn.ModuleList) and len(part) == count)
        return next(lists, None)

    def block_outputs(self, images: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        """Return the tokens (B, N, C) after each of `blocks`, counted from 1, through the final norm as in timm.

        Raises:
            UnusableOutputError: If the model does not give its hidden states.
        """
        states = self.model(pixel_values=images, output_hidden_states=True, **self._options).hidden_states
        if states is None:
            raise UnusableOutputError(
                "does not give its blocks' outputs. Upgrade transformers, or set no network.blocks."
            )
        norm = next((getattr(self.model, name) for name in _FINAL_NORMS if hasattr(self.model, name)), nn.Identity())
        return [norm(states[block]) for block in blocks]


def from_hub(name: str, pretrained: bool) -> tuple[TransformersTrunk, Architecture]:
    """Build the vision part of a model of transformers.

    Args:
        name: A repository of the hub, or a folder.
        pretrained: Whether to load its weights and normalisation too, and not only its configuration.

    Returns:
        The trunk, and the architecture that builds it again without a download.

    Raises:
        ChestlabError: If the model takes no images, or if some of its weights are missing.
    """
    library = _transformers()
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = Architecture(library="transformers", name=config.model_type, config=_public(config))
    if not pretrained:
        return from_architecture(architecture), architecture
    architecture = architecture.model_copy(update={"known_as": short_name_of(name)})
    model, loaded = library.AutoModel.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True, dtype="float32"
    )
    if missing := sorted(key for key in loaded["missing_keys"] if "pooler" not in key and "mask_token" not in key):
        raise ChestlabError(f"The weights of {name} are incomplete: {missing[0]} is missing.")
    return TransformersTrunk(_vision_part(model), published_statistics(name)), architecture


def from_short_name(name: str, pretrained: bool) -> tuple[TransformersTrunk, Architecture]:
    """Like `from_hub`, for a key of `CHEST_MODELS`. Without `pretrained`, nothing is downloaded."""
    known = CHEST_MODELS[name]
    if pretrained:
        trunk, _ = from_hub(known.repository, pretrained=True)
    else:
        trunk = from_architecture(
            Architecture(library="transformers", name=known.config["model_type"], config=known.config)
        )
    trunk.pretrained_cfg = {"mean": [known.mean], "std": [known.std]}
    config = trunk.model.config  # of the image encoder alone, so that loading builds no text encoder
    return trunk, Architecture(library="transformers", name=config.model_type, config=_public(config), known_as=name)


def published_statistics(name: str) -> dict[str, Any]:
    """Return the `mean` and `std` of the image processor in a repository or folder, or {} if it has none."""
    try:
        processor = _transformers().ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:
        return {}
    return {key: processor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in processor}


def from_architecture(architecture: Architecture) -> TransformersTrunk:
    """Return a trunk with random weights, built without a download."""
    library = _transformers()
    config = library.CONFIG_MAPPING[architecture.name].from_dict(_without_code(architecture.config))
    return TransformersTrunk(_vision_part(library.AutoModel.from_config(config, trust_remote_code=False)), {})


def current_names(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Translate published `weights` for `model`, as loading them from a hub would.

    A weight that is missing or has another shape is left out. One for which `model` has no place is an empty tensor.
    """
    with _quiet(), torch.random.fork_rng(devices=[]):  # it draws the weights that are missing
        twin, report = type(model).from_pretrained(
            None,
            config=deepcopy(model.config),
            state_dict=dict(weights),
            dtype="float32",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    drawn = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    loaded = {name: value for name, value in twin.state_dict().items() if name not in drawn}
    # Tables of indices follow from the architecture, and only some versions store them.
    indices = {name: value for name, value in model.named_buffers() if name in drawn and not value.is_floating_point()}
    return dict.fromkeys(report["unexpected_keys"], torch.empty(0)) | indices | loaded


def published_names(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` under their published names, as the inverse of `current_names`.

    If transformers would not read the result back exactly, the names stay.
    """
    from transformers.core_model_loading import revert_weight_conversion

    weights = {name: value.cpu() for name, value in weights.items()}
    published = revert_weight_conversion(model, weights)
    if published.keys() == weights.keys():
        return weights
    read_back = current_names(model, published)
    is_exact = all(name in read_back and torch.equal(value, read_back[name]) for name, value in weights.items())
    return published if is_exact else weights


@contextmanager
def _quiet() -> Iterator[None]:
    """Without the progress bar and the table of missing weights that transformers prints."""
    logging = _transformers().logging
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()


def _vision_part(model: Any) -> Any:
    return getattr(model, "vision_model", model)  # CLIP and its kin have a text tower too


def _public(config: Any) -> dict[str, Any]:
    return _without_code(json.loads(config.to_json_string(use_diff=False)))


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the entries that hold a local path, or that can make transformers fetch a kernel or another model."""
    fetching = ("implementation", "auto_map", "pretrained_backbone", "timm_backbone", "dtype")
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and not key.endswith(fetching) and key != "backbone"
    }


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ChestlabError('This backbone needs transformers. Install chestlab with it: ".[transformers]"') from error
    return transformers
