import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from chestlab.errors import ChestlabError
from chestlab.lightning_modules import Network, create_backbone
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.lung_finder import LungFinder, area_and_doubt
from chestlab.lightning_modules.networks.lung_view import Framing, LungView
from chestlab.lightning_modules.networks.transfer import load_backbone


class Known(nn.Module):
    """A segmenter that answers with two lungs in the given box."""

    def __init__(self, top=30, left=20, height=60, width=80):
        super().__init__()
        self.lungs = torch.zeros(1, 1, 128, 128)
        self.lungs[..., top : top + height, left : left + width] = 1
        self.lungs[..., left + width // 3 : left + 2 * width // 3] = 0

    def forward(self, images):
        return 40 * self.lungs - 20


def view_of(finder, mode="mask", standardise=False):
    return LungView(finder, Framing(mode=mode, standardise=standardise, size=64))


@given(st.integers(0, 40), st.integers(0, 40), st.integers(40, 88), st.integers(45, 88))
def test_the_lungs_fill_the_frame_wherever_they_lie_and_a_map_goes_back_to_them(top, left, height, width):
    finder = Known(top, left, height, width)
    pictures, log_odds = (view := view_of(finder, "crop"))(finder.lungs)
    assert (pictures[0, 0, 4:-4, 4:20] > 0.9).all()
    assert (pictures[0, 0, 4:-4, -20:-4] > 0.9).all()
    assert ((view.put_back(pictures, log_odds, 128) > 0.5) == finder.lungs).float().mean() > 0.97


@pytest.mark.parametrize(("mode", "shows"), [("mask", False), ("crop", True)])
def test_what_lies_between_the_lungs_is_shown_only_by_crop_and_what_lies_around_them_never(mode, shows):
    view, images = view_of(Known(), mode), torch.rand(1, 1, 128, 128)
    around, between = images.clone(), images.clone()
    around[..., :20, :], between[..., 52:68] = 1, 1
    assert torch.equal(view(around)[0], view(images)[0])
    assert torch.allclose(view(between)[0], view(images)[0], atol=1e-6) != shows


@pytest.mark.parametrize(("mode", "shows"), [("mask", False), ("crop", True)])
def test_a_map_is_put_back_only_where_the_network_saw_something(mode, shows):
    view = view_of(finder := Known(), mode)
    heat = view.put_back(torch.ones(1, 1, 8, 8), finder(None), 128)
    assert heat[finder.lungs > 0].min() > 0.5
    assert heat[..., 52:68].any() == shows


def test_standardised_lungs_do_not_depend_on_brightness_and_contrast():
    view, images = view_of(Known(), standardise=True), torch.rand(1, 1, 128, 128)
    torch.testing.assert_close(view(0.3 + images / 2)[0], view(images)[0])


def test_without_lungs_the_whole_picture_is_framed():
    images = torch.linspace(0, 1, 128).expand(1, 1, 128, 128)
    pictures, _ = view_of(Known(height=0), "crop")(images)
    assert (pictures.min().item(), pictures.max().item()) == pytest.approx((0, 1))


def test_a_mask_is_implausible_if_far_smaller_larger_or_vaguer_than_the_known_ones():
    finder, usual = LungFinder(128), 0.3 * torch.cat([Known(height=height)(None) for height in (50, 60, 70)])
    finder.learn_limits(*area_and_doubt(usual))
    odd = torch.cat([0.3 * Known(height=10)(None), torch.full_like(usual[:1], 6), usual[:1] / 3])
    assert finder.is_implausible(torch.cat([usual, odd])).tolist() == [False] * 3 + [True] * 3


def test_middle_blocks_give_the_features_and_load_from_the_whole_networks_weights():
    whole, cut = (create_backbone("tiny_vit", pretrained=False, image_size=32, blocks=b).eval() for b in ([], [2, 1]))
    load_backbone(cut, whole.trunk.state_dict(), "the file")
    images, seen = torch.rand(2, 1, 32, 32), []
    for block in whole.trunk.blocks[:2]:
        block.register_forward_hook(lambda block, inputs, tokens: seen.append(whole.trunk.norm(tokens)[:, 1:]))
    whole(images)
    tokens, network = torch.cat(seen, dim=2), Network([cut], 0, spread=True)
    expected = torch.cat([tokens.mean(dim=1), tokens.std(dim=1, correction=0)], dim=1)
    torch.testing.assert_close(network.features(images), expected)
    assert len(cut.trunk.blocks) == 2
    assert Blueprint.of(network).network().num_features == network.num_features == 128


def test_features_can_be_pooled_over_what_is_not_black_alone():
    backbone = create_backbone("tiny_vit", pretrained=False, image_size=32).eval()
    network, images = Network([backbone], 0, spread=True, ignore_black=True), 0.1 + 0.9 * torch.rand(2, 1, 32, 32)
    images[..., 16:] = 0
    left = backbone(images).chunk(2, dim=3)[0].flatten(2)
    expected = torch.cat([left.mean(dim=2), left.std(dim=2, correction=0)], dim=1)
    torch.testing.assert_close(network.features(images), expected, atol=1e-4, rtol=1e-3)
    assert network.features(0 * images).isfinite().all()
    assert Blueprint.of(network).network().options["ignore_black"]


def test_a_block_that_the_transformer_lacks_is_refused():
    with pytest.raises(ChestlabError, match="names block 4, but tiny_vit has 3"):
        create_backbone("tiny_vit", pretrained=False, image_size=32, blocks=[4])
