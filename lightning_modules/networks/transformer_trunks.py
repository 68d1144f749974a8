"""Vision models of Hugging Face transformers, which is an extra. No code from a hub is ever run."""

import inspect
import json
from typing import Any

from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.sources import Architecture

# The weights that are put before the patches.
_PREFIX_TOKENS = ("cls_token", "class_embedding", "distillation_token", "register_tokens")


class TransformersTrunk(nn.Module):
    """Normalised images (B, 3, H, W) -> the model's last hidden state."""

    def __init__(self, model: Any, statistics: dict[str, Any]) -> None:
        super().__init__()
        if model.main_input_name != "pixel_values":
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
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images, **self._options).last_hidden_state


def from_hub(name: str, pretrained: bool) -> tuple[TransformersTrunk, Architecture]:
    """`name` is a repository or a folder."""
    library = _transformers()
    config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = Architecture(library="transformers", name=config.model_type, config=_public(config))
    if not pretrained:
        return from_architecture(architecture), architecture
    model, loaded = library.AutoModel.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True, dtype="float32"
    )
    if missing := sorted(key for key in loaded["missing_keys"] if "pooler" not in key and "mask_token" not in key):
        raise ChestlabError(f"The weights of {name} are incomplete: {missing[0]} is missing.")
    try:
        processor = library.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except OSError:  # it has none, so ImageNet's statistics apply
        processor = {}
    statistics = {key: processor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in processor}
    return TransformersTrunk(_vision_part(model), statistics), architecture


def from_architecture(architecture: Architecture) -> TransformersTrunk:
    library = _transformers()
    config = library.CONFIG_MAPPING[architecture.name].from_dict(_without_code(architecture.config))
    return TransformersTrunk(_vision_part(library.AutoModel.from_config(config, trust_remote_code=False)), {})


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
