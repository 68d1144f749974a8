"""RAD-DINO's and MedSigLIP's architectures, with random weights."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModel

from chestlab.lightning_modules import Network, create_backbone
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.chest_models import CHEST_MODELS
from chestlab.lightning_modules.networks.transfer import load_weights
from chestlab.lightning_modules.networks.transformer_trunks import from_short_name

IMAGES = torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0))


def publish_narrow(name, folder, monkeypatch):
    """Put a narrow copy of the model in `folder`, laid out as on the hub, and let the short name stand for it."""
    narrow = CHEST_MODELS[name].config | {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    whole = {"model_type": "siglip", "vision_config": narrow, "text_config": text} if name == "medsiglip" else narrow
    model = AutoModel.from_config(AutoConfig.for_model(**whole))
    model.save_pretrained(folder)
    monkeypatch.setitem(CHEST_MODELS, name, replace(CHEST_MODELS[name], config=narrow, repository=str(folder)))
    return getattr(model, "vision_model", model).eval()


@pytest.mark.parametrize(("name", "millions", "side"), [("rad-dino", 87, 37), ("medsiglip", 429, 32)])
def test_the_configuration_gives_the_published_architecture(name, millions, side):
    size = CHEST_MODELS[name].image_size
    with torch.device("meta"):
        trunk, _ = from_short_name(name, pretrained=False)
        tokens = trunk(torch.zeros(1, 3, size, size))
    assert round(sum(weight.numel() for weight in trunk.parameters()) / 1e6) == millions
    assert tokens.shape[1] - trunk.num_prefix_tokens == side**2


@pytest.mark.parametrize(("name", "mean", "std"), [("rad-dino", 0.5307, 0.2583), ("medsiglip", 0.5, 0.5)])
def test_a_short_name_gives_the_published_weights_and_normalisation(name, mean, std, tmp_path, monkeypatch):
    published = publish_narrow(name, tmp_path, monkeypatch)
    network = Network([create_backbone(name, image_size=28)], 0).eval()
    tokens = published(((IMAGES - mean) / std).expand(-1, 3, -1, -1), interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(network(IMAGES), tokens[:, -4:].mean(dim=1))

    blueprint = Blueprint.of(network)
    again = blueprint.network().eval()
    load_weights(again, network.state_dict())
    torch.testing.assert_close(again(IMAGES), network(IMAGES))
    assert str(blueprint.backbones[0]) == name
    assert "text_config" not in blueprint.backbones[0].config
