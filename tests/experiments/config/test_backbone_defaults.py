"""A backbone's own defaults replace a shipped recipe's settings, and never the user's."""

import pytest

from chestlab.experiments.config.nesting import nest
from chestlab.experiments.config.recipes import dump_config, load_config


@pytest.mark.parametrize("profile", ["full", "cpu", "smoke"])
@pytest.mark.parametrize("recipe", ["robust", "probe", "finetune", "tsrnet", "hierarchical"])
def test_a_chest_model_has_its_own_size_in_every_recipe(recipe, profile):
    config = load_config(recipe, nest({"profile": profile, "network.backbones": "rad-dino"}))
    assert config.data.image_size == 518
    assert config.network.blocks == ([8, 10, 12] if recipe == "robust" else [])


def test_the_users_size_and_blocks_stay(tmp_path):
    config = load_config("robust", nest({"network.backbones": "medsiglip", "data.image_size": 224}))
    assert (config.data.image_size, config.network.blocks) == (224, [18, 23, 27])
    (tmp_path / "mine.yaml").write_text("{extends: robust, network: {blocks: [2]}}")
    config = load_config(str(tmp_path / "mine.yaml"), nest({"network.backbones": "medsiglip"}))
    assert (config.data.image_size, config.network.blocks) == (448, [2])
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(str(tmp_path / "config.yaml")) == config


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("adamw", 1.5e-4)),
        ({"network.backbones": "rad-dino"}, ("adamw", 1.5e-4)),
        ({"network.backbones": "transformers:facebook/dinov2-small"}, ("adamw", 1.5e-4)),
        ({"stages.moco.optimizer.lr": 1e-5}, ("adamw", 1e-5)),
        ({"stages.moco.optimizer.name": "sgd"}, ("sgd", 0.03)),
        ({"network.backbones": "resnet50.tv_in1k"}, ("sgd", 0.03)),
        ({"network.backbones": "hf-hub:timm/resnet18.a1_in1k"}, ("sgd", 0.03)),
        ({"network.backbones": "tiny_vit,tiny_densenet", "stages.moco.backbone": "tiny_densenet"}, ("sgd", 0.03)),
        ({"network.backbones": "tiny_resnet", "stages.moco.optimizer.name": "adamw"}, ("adamw", 1.5e-4)),
    ],
)
def test_mocos_optimizer_suits_the_backbone(changes, expected):
    optimizer = load_config("robust", nest({"stages.moco.kind": "moco"} | changes)).stages["moco"].optimizer
    assert (optimizer.name, optimizer.lr) == expected
