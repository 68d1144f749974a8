"""Saving a backbone in the form of the library that it came from, so that it can be used without chestlab."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import timm

from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.sources import Architecture
from chestlab.lightning_modules.networks.transformer_trunks import TransformersTrunk
from chestlab.storage import write_file


def publish_backbone(backbone: Backbone, folder: Path) -> str | None:
    """Write `config.json` and `model.safetensors`, with the image size and normalisation that the backbone uses.

    Returns:
        The library that loads the folder, `timm` or `transformers`. It is None, and nothing is written, for RANet
        and for a class that neither library has.
    """
    mean, std = backbone.mean.flatten().tolist(), backbone.std.flatten().tolist()
    size = backbone.image_size - 2 * backbone.view.margin_pixels(backbone.image_size)
    if isinstance(backbone.trunk, TransformersTrunk):
        backbone.trunk.model.save_pretrained(folder)
        _write_json(folder / "preprocessor_config.json", {"image_mean": mean, "image_std": std, "size": size})
        return "transformers"
    source = backbone.source
    name = source.name if isinstance(source, Architecture) else str(source)
    if ":" in str(source) or not timm.is_model(name) or not hasattr(backbone.trunk, "pretrained_cfg"):
        return None

    published = backbone.trunk.pretrained_cfg
    arguments: dict[str, Any] = dict(source.config) if isinstance(source, Architecture) else {}
    if published.get("fixed_input_size"):
        arguments["img_size"] = size
    if backbone.blocks_path:  # the later blocks were dropped
        arguments["depth"] = backbone.blocks[-1]
    described = {"input_size": [len(mean), size, size], "mean": mean, "std": std, "crop_pct": 1.0, "num_classes": 0}
    kept = {key: published[key] for key in ("fixed_input_size", "first_conv", "classifier") if key in published}
    config = {"architecture": name.split(".")[0], "num_classes": 0, "model_args": arguments}
    _write_json(folder / "config.json", config | {"pretrained_cfg": kept | described})
    weights = {key: value.detach().cpu().contiguous().clone() for key, value in backbone.trunk.state_dict().items()}
    write_file(folder / "model.safetensors", safetensors.torch.save(weights))
    return "timm"


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_file(path, json.dumps(content, indent=2))
