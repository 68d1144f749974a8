"""Small vision models of transformers, with random weights."""

import torch

_VIT = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_WITH_MLP = _VIT | {"intermediate_size": 16}
_TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}

VISION_TRANSFORMERS = {
    "vit": _WITH_MLP,
    "deit": _WITH_MLP,
    "beit": _WITH_MLP | {"use_relative_position_bias": True},
    "dinov2": _VIT | {"use_swiglu_ffn": True},
    "dinov2_with_registers": _VIT,
    "dinov3_vit": _WITH_MLP | {"num_register_tokens": 2},
    "clip": {"vision_config": _WITH_MLP, "text_config": _TEXT},
    "siglip": {"vision_config": _WITH_MLP, "text_config": _TEXT},
    "siglip_vision_model": _WITH_MLP,
}
WITH_STAGES = {
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "image_size": 32, "window_size": 4},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 1], "layer_type": "basic"},
}
FAMILIES = VISION_TRANSFORMERS | WITH_STAGES


def publish(family, folder):
    """Write a model as a hub has it, and return its name as a backbone. No two of its weights are alike."""
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(family, **FAMILIES[family]))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return f"transformers:{folder}"
