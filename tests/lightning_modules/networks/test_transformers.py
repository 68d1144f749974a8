"""Blocks of any vision transformer, and weights that outlast their library's renaming."""

import pytest
import torch
from safetensors.torch import load_file

from chestlab.lightning_modules import Classifier, Network, create_backbone
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.transfer import load_backbone, load_weights, read_weights, save_weights
from tests.lightning_modules.families_of_transformers import FAMILIES, VISION_TRANSFORMERS, publish

IMAGES = torch.rand(2, 1, 32, 32, generator=torch.Generator().manual_seed(0))


def outputs_of(blocks, backbone):
    seen = []
    for block in blocks:
        block.register_forward_hook(lambda block, inputs, tokens: seen.append(tokens))
    backbone(IMAGES)
    return [one[0] if isinstance(one, tuple) else one for one in seen]


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_are_stored_under_their_published_names_and_load_from_them(family, tmp_path):
    network = Network([create_backbone(publish(family, tmp_path), image_size=32)], 2).eval()
    save_weights(tmp_path / "stored", network)
    stored, published = read_weights(tmp_path / "stored"), load_file(tmp_path / "model.safetensors")
    names = {key.removeprefix("backbones.0.trunk.model.") for key in stored if ".trunk." in key}
    assert names <= {key.removeprefix("vision_model.") for key in published}
    from_stored, from_published = (Blueprint.of(network).network().eval() for _ in range(2))
    load_weights(from_stored, stored)
    load_backbone(from_published.backbones[0], published, "the file")
    torch.testing.assert_close(from_stored(IMAGES), network(IMAGES))
    torch.testing.assert_close(from_published.features(IMAGES), network.features(IMAGES))


@pytest.mark.parametrize("family", VISION_TRANSFORMERS)
def test_blocks_of_transformers_give_the_features(family, tmp_path):
    name = publish(family, tmp_path)
    whole, cut = (create_backbone(name, image_size=32, blocks=blocks).eval() for blocks in ([], [1, 2]))
    model = whole.trunk.model
    norm = next(getattr(model, name) for name in ("layernorm", "norm", "post_layernorm") if hasattr(model, name))
    first, second, _ = outputs_of(whole.trunk.get_submodule(cut.blocks_path), whole)
    patches = torch.cat([norm(first), norm(second)], dim=2)[:, -16:]
    torch.testing.assert_close(cut(IMAGES), patches.transpose(1, 2).unflatten(2, (4, 4)))
    assert len(cut.trunk.get_submodule(cut.blocks_path)) == 2
    again = Blueprint.of(cut).network().backbones[0].eval()
    load_backbone(again, load_file(tmp_path / "model.safetensors"), "the file")
    torch.testing.assert_close(again(IMAGES), cut(IMAGES))


@pytest.mark.parametrize("name", ["vit_small_patch16_dinov3", "eva02_tiny_patch14_224"])
def test_blocks_of_timms_other_transformers_give_the_features(name):
    whole, cut = (create_backbone(name, pretrained=False, image_size=32, blocks=blocks).eval() for blocks in ([], [2]))
    load_backbone(cut, whole.trunk.state_dict(), "the file")
    (tokens,) = outputs_of(whole.trunk.blocks[1:2], whole)
    patches = whole.trunk.norm(tokens)[:, whole.trunk.num_prefix_tokens :]
    torch.testing.assert_close(cut(IMAGES), patches.transpose(1, 2).unflatten(2, (2, 2)))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "swin"])
def test_a_network_with_stages_is_used_whole(name, tmp_path):
    name = publish(name, tmp_path) if name in FAMILIES else name
    assert not create_backbone(name, pretrained=False, image_size=32, blocks=[1]).reads_blocks


def test_a_checkpoint_from_before_other_transformers_had_blocks_uses_them_whole(tmp_path):
    backbone = create_backbone(publish("vit", tmp_path), image_size=32, blocks=[1, 2])
    described = Classifier(Network([backbone], 2)).hparams["network"]
    assert Classifier(described).network.num_features == 32
    del described["timm_vit_only"]
    assert Classifier(described).network.num_features == 16


def test_stored_weights_load_under_any_names_that_timm_translates():
    """Here, those of ConvNeXt's original code."""
    backbone = create_backbone("test_convnext", pretrained=False, image_size=32).eval()
    older = {
        key.replace("trunk.head.norm.", "trunk.norm.").replace("trunk.stem.", "trunk.downsample_layers.0."): value
        for key, value in backbone.state_dict().items()
    }
    again = create_backbone("test_convnext", pretrained=False, image_size=32).eval()
    load_weights(again, older)
    torch.testing.assert_close(again(IMAGES), backbone(IMAGES))
