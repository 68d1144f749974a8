"""Defaults that depend on the backbone. They override a built-in recipe, and the user's settings override them."""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from chestlab.experiments.config.nesting import flatten, nest
from chestlab.lightning_modules.networks.chest_models import CHEST_MODELS
from chestlab.lightning_modules.networks.trunks import suits_sgd
from chestlab.lightning_modules.optimization import TransformerContrastiveOptimization
from chestlab.settings import as_list


def backbone_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that suit the backbones of a run.

    Args:
        settings: The recipe with the user's changes, nested and not yet validated.

    Returns:
        Nested settings: a chest model's image size and blocks, and MoCo's optimizer for a transformer.
    """
    flat = flatten(settings)
    return nest(_of_chest_models(flat) | _of_moco_stages(flat))


def _of_chest_models(flat: Mapping[str, Any]) -> dict[str, Any]:
    named = [name for key in flat if key.endswith("network.backbones") for name in _names(flat[key])]
    models = [CHEST_MODELS[name] for name in named if name in CHEST_MODELS]
    if not models:
        return {}
    defaults: dict[str, Any] = {"data.image_size": models[0].image_size}
    if flat.get("network.blocks"):  # all backbones share them, so they must exist in the shallowest
        defaults["network.blocks"] = list(min((model.blocks for model in models), key=max))
    return defaults


def _of_moco_stages(flat: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {}
    for stage in (key.removesuffix(".kind") for key in flat if fnmatch(key, "stages.*.kind") and flat[key] == "moco"):
        keys = (f"{stage}.backbone", f"{stage}.network.backbones", "network.backbones")
        backbones = [name for key in keys for name in _names(flat.get(key))]
        suitable = "sgd" if not backbones or suits_sgd(backbones[0]) else "adamw"
        if flat.get(f"{stage}.optimizer.name", suitable) == "adamw":
            optimizer = TransformerContrastiveOptimization().model_dump(include={"name", "lr", "weight_decay"})
            defaults[f"{stage}.optimizer"] = optimizer
    return defaults


def _names(backbones: Any) -> list[str]:
    """The backbones that are given by name. Values of a wrong type are left for validation to refuse."""
    listed = as_list(backbones)
    return [name for name in listed if isinstance(name, str)] if isinstance(listed, list | tuple) else []
