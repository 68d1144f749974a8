"""Networks of many makes give a true feature map, or are refused with the cause."""

import pytest
import torch
from torch import nn

from chestlab.component import Component
from chestlab.errors import ChestlabError
from chestlab.lightning_modules import create_backbone
from chestlab.lightning_modules.networks.depths import layer_depths
from chestlab.lightning_modules.networks.sources import Architecture

VIT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48, "patch_size": 16}


def of_transformers(name, **config):
    return Architecture(library="transformers", name=name, config=config)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def build(source, size):
    torch.manual_seed(0)
    return create_backbone(source, pretrained=False, image_size=size).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("source", "size", "width", "side"),
    [
        ("coat_tiny", 64, 152, 8),
        ("xcit_nano_12_p16_224", 64, 128, 4),
        (of_transformers("dinov2_with_registers", **VIT, num_register_tokens=4), 32, 24, 2),  # 9 tokens: a square
        (of_transformers("dinov2_with_registers", **VIT, num_register_tokens=4), 112, 24, 7),
        (of_transformers("clip_vision_model", **VIT), 112, 24, 7),
        (of_transformers("deit", **VIT), 112, 24, 7),
        (of_transformers("swin", embed_dim=8, depths=[1, 1], num_heads=[1, 2]), 112, 16, 14),
        (of_transformers("convnext", num_stages=2, hidden_sizes=[8, 14], depths=[1, 1]), 112, 14, 14),
        slow("cait_xxs24_224", 112, 192, 7),
        slow("coat_lite_tiny", 128, 320, 4),
        slow("crossvit_tiny_240", 240, 288, 20),
        slow("davit_tiny", 112, 768, 4),
        slow("deit_tiny_distilled_patch16_224", 112, 192, 7),
        slow("eva02_tiny_patch14_224", 112, 192, 8),
        slow("ghostnet_050", 224, 480, 7),
        slow("hiera_tiny_224", 224, 768, 7),
        slow("mambaout_femto", 112, 288, 4),
        slow("maxvit_pico_rw_256", 128, 256, 4),
        slow("mixer_s32_224", 128, 512, 4),
        slow("mobileone_s0", 224, 1024, 7),
        slow("mobilevit_xxs", 224, 320, 7),
        slow("nf_regnet_b0", 112, 960, 4),
        slow("poolformer_s12", 112, 512, 4),
        slow("pvt_v2_b0", 112, 256, 4),
        slow("sequencer2d_s", 112, 384, 8),
        slow("swinv2_tiny_window8_256", 112, 768, 4),
        slow("twins_pcpvt_small", 128, 512, 4),
        slow("vit_small_patch14_reg4_dinov2", 112, 384, 8),
        slow("volo_d1_224", 112, 384, 7),
    ],
    ids=str,
)
def test_a_family_gives_a_map_of_the_image_and_trains(source, size, width, side):
    backbone = build(source, size)
    images = torch.rand(2, 1, size, size)
    features = backbone(images)
    assert features.shape == (2, width, side, side)
    features.sum().backward()
    trained = {weight for weight in backbone.parameters() if weight.requires_grad}
    assert all(weight.grad is not None for weight in trained)
    depths = layer_depths(backbone)
    assert depths.keys() == trained
    assert max(depths.values()) > 2

    image = images[:1].requires_grad_()
    (influence,) = torch.autograd.grad(backbone.eval()(image)[0, :, 0, -1] @ torch.randn(width), image)
    quarters = nn.functional.adaptive_avg_pool2d(influence.double().square(), 2).flatten()
    assert quarters.argmax() == 1  # the map's top right corner depends most on the image's


def test_pit_gives_its_last_token():
    backbone, images = build("pit_ti_distilled_224", 64).eval(), torch.rand(2, 1, 64, 64)
    tokens = backbone.trunk.forward_features(backbone.normalise(images))
    assert torch.equal(backbone(images), tokens[:, -1, :, None, None])


@pytest.mark.parametrize(
    ("source", "size", "message"),
    [
        ("crossvit_tiny_240", 112, r"(?s)crossvit_tiny_240 cannot take 112-pixel images.*image_size 240"),
        (of_transformers("vit_mae", **VIT), 224, "vit_mae .* hides and shuffles"),
    ],
    ids=["crossvit", "vit_mae"],
)
def test_what_cannot_work_is_refused(source, size, message):
    with pytest.raises(ChestlabError, match=message):
        build(source, size)


def test_a_wrong_size_is_not_blamed_on_the_download(monkeypatch):
    def refuse_the_size(*_, **__):
        raise AssertionError("no whole number of blocks")

    monkeypatch.setattr("timm.create_model", refuse_the_size)
    with pytest.raises(ChestlabError, match="nest_tiny cannot be built for 100-pixel images: no whole"):
        create_backbone("nest_tiny", pretrained=True, image_size=100)


def tokens(grid, extra=0):
    patches = grid.flatten(2).transpose(1, 2)
    return torch.cat([patches.new_zeros(len(grid), extra, grid.shape[1]), patches], dim=1)


FORMS = {
    "map": lambda grid, _: grid,
    "channels last": lambda grid, _: grid.permute(0, 2, 3, 1),
    "tokens": lambda grid, _: tokens(grid),
    "three more tokens": lambda grid, _: tokens(grid, 3),
    "tuple": lambda grid, _: (grid, grid),
    "list": lambda grid, _: [grid, grid],
    "dict": lambda grid, _: {"features": grid},
    "nothing": lambda *_: None,
    "volume": lambda grid, _: grid[:, :, None],
    "batch second": lambda grid, _: tokens(grid).transpose(0, 1),
    "classes": lambda grid, _: grid.argmax(dim=1),
    "tuple in training": lambda grid, training: (grid, grid) if training else grid,
    "mistake": lambda grid, _: grid.no_such_thing,
}


class Own(nn.Module):
    def __init__(self, form, prefix=None):
        super().__init__()
        self.form, self.num_prefix_tokens = form, prefix
        self.layers = nn.Sequential(nn.Conv2d(3, 6, 8, stride=8), nn.BatchNorm2d(6), nn.Dropout())

    def forward(self, images):
        return FORMS[self.form](self.layers(images), self.training)


def own(form, **options):
    return build(Component(class_path=f"{__name__}.Own", init_args={"form": form, **options}), 32)


@pytest.mark.parametrize(
    ("form", "prefix"), [("map", None), ("channels last", None), ("tokens", None), ("three more tokens", 3)]
)
def test_every_usable_form_gives_the_same_map(form, prefix):
    backbone, images = own(form, prefix=prefix).eval(), torch.rand(2, 1, 32, 32)
    assert torch.equal(backbone(images), backbone.trunk.layers(backbone.normalise(images)))


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("tuple", "returns a tuple"),
        ("list", "returns a list"),
        ("dict", "returns a dict"),
        ("nothing", "returns a NoneType"),
        ("volume", r"returns the shape \(1, 6, 1, 4, 4\)"),
        ("batch second", r"returns the shape \(16, 1, 6\) for a batch of 1"),
        ("classes", "returns torch.int64"),
        ("three more tokens", "returns 19 tokens.*num_prefix_tokens"),
        ("tuple in training", "returns a tuple"),
        ("mistake", "cannot take 32-pixel images.*no_such_thing"),
    ],
)
def test_an_unusable_output_is_refused_by_name(form, message):
    with pytest.raises(ChestlabError, match=f"Own.* {message}"):
        own(form)


def test_probing_moves_neither_statistics_nor_the_seed():
    probed, next_number = own("map").trunk.state_dict(), torch.rand(1)
    torch.manual_seed(0)
    torch.testing.assert_close(probed, Own("map").state_dict(), rtol=0, atol=0)
    assert torch.rand(1) == next_number
