import os

import pytest
import torch

from chestlab.errors import ChestlabError
from chestlab.lightning_modules import Network, create_backbone
from chestlab.lightning_modules.networks.transfer import load_backbone, load_weights, read_checkpoint
from chestlab.lightning_modules.networks.view import View
from tests.lightning_modules.training import tiny

IMAGES = torch.rand(2, 1, 32, 32, generator=torch.Generator().manual_seed(0))


def load_file(backbone, path):
    load_backbone(backbone, read_checkpoint(path), path)


def test_added_blocks_start_close_to_the_identity():
    plain, ranet = tiny().eval(), tiny("ranet:tiny_resnet").eval()
    load_weights(ranet.trunk, plain.trunk.state_dict())
    torch.testing.assert_close(ranet(IMAGES), plain(IMAGES), rtol=0.05, atol=1e-6)
    torch.testing.assert_close(Network([plain], 0, squeeze_excite=True)(IMAGES), plain(IMAGES).mean(dim=(2, 3)))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("ranet:resnet18", 64),
        ("mobilenetv3_small_050", 64),
        ("convnext_atto", 64),
        ("test_vit", 64),
        ("swin_tiny_patch4_window7_224", 64),
    ],
)
def test_a_timm_network_trains_with_no_unused_parameter(name, size):
    network = Network(
        [create_backbone(name, pretrained=False, image_size=size), tiny()], 3, squeeze_excite=True, hidden=[16, 10]
    )
    images = torch.rand(2, 1, size, size)
    assert network.features(images).shape == (2, 10)
    assert network.feature_maps(images)[0].shape[2:] in [(2, 2), (4, 4)]
    network(images).sum().backward()
    assert [name for name, p in network.named_parameters() if p.requires_grad and p.grad is None] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet05", "Did you mean"),
        ("resnet50.nope", "no weights named"),
        ("ranet:tiny_densenet", "built on a ResNet"),
        ("nowhere.nets:resnet50", "nowhere.nets:resnet50 cannot be imported"),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(ChestlabError, match=message):
        create_backbone(name, pretrained=False)


def test_a_missing_key_is_an_error_not_a_partial_load():
    weights = {f"encoder.{key}": value for key, value in tiny().state_dict().items()}
    with pytest.raises(ChestlabError, match="do not fit"):
        load_weights(tiny(), weights, "backbone.")
    del weights["encoder.trunk.bn1.weight"]
    with pytest.raises(ChestlabError, match=r"trunk\.bn1\.weight"):
        load_weights(tiny(), weights, "encoder.")


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


@pytest.mark.parametrize(("prefix", "zipped"), [("encoder_q.", True), ("module.encoder_q.", False)])
def test_outputs_match_after_loading_another_programs_moco_checkpoint(tmp_path, prefix, zipped):
    import torchvision

    source = torchvision.models.resnet18(num_classes=128).eval()
    weights = {prefix + key: value for key, value in source.state_dict().items()}
    weights |= {key.replace("_q", "_k"): torch.zeros_like(value) for key, value in weights.items()}
    extras = {"hyper_parameters": {"datamodule": torchvision.transforms.ToTensor()}} if zipped else {"arch": "resnet18"}
    torch.save({"state_dict": weights, **extras}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=zipped)

    backbone = tiny("resnet18").eval()
    load_file(backbone, tmp_path / "a.ckpt")
    source.fc = torch.nn.Identity()
    torch.testing.assert_close(backbone(IMAGES).mean(dim=(2, 3)), source(backbone.normalise(IMAGES)))
    with pytest.raises(ChestlabError, match="do not fit"):
        load_file(tiny("resnet34"), tmp_path / "a.ckpt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoints_code_is_never_run(tmp_path, zipped):
    torch.save(
        {"state_dict": {}, "x": MakesAFolder(tmp_path / "ran")},
        tmp_path / "a.ckpt",
        _use_new_zipfile_serialization=zipped,
    )
    with pytest.raises(ChestlabError):
        load_file(tiny(), tmp_path / "a.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["ranet:tiny_resnet", "test_vit"])
def test_a_view_hides_the_margin_and_the_exposure(name):
    backbone = create_backbone(name, pretrained=False, image_size=40, view=View(margin=0.1, standardise=True)).eval()
    framed, other_frame = (torch.nn.functional.pad(IMAGES, [4] * 4, value=grey) for grey in (0, 1))
    assert torch.equal(backbone(framed), backbone(other_frame))
    torch.testing.assert_close(backbone(0.5 * framed + 0.3), backbone(framed), atol=1e-4, rtol=1e-3)
    assert not torch.equal(backbone(framed), backbone(framed.flip(-1)))
    assert backbone(torch.zeros_like(framed)).isfinite().all()


@pytest.mark.parametrize("scale", [0, 1e-4, 1e3])
def test_the_spread_and_its_gradient_are_finite_in_float16(scale):
    torch.manual_seed(0)
    maps = (scale * torch.randn(2, 32, 4, 4)).half().requires_grad_()
    features = Network([tiny()], 0, spread=True).embed([maps], torch.ones(len(maps), 1, 32, 32))
    features.float().sum().backward()
    assert features.isfinite().all()
    assert maps.grad.isfinite().all()
