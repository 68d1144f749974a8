import pytest
import torch

from chestlab.experiments.model import kept_maps
from chestlab.experiments.model.kept_maps import KeptMaps, image_digest
from chestlab.lightning_modules import Network, create_backbone


@pytest.fixture
def network():
    torch.manual_seed(0)
    backbones = [create_backbone(name, pretrained=False, image_size=32) for name in ("tiny_vit", "tiny_resnet")]
    return Network(backbones, 2).eval().requires_grad_(False)


def images_run_by(network):
    counts = []
    network.backbones[0].register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts


@pytest.mark.parametrize("wanted", [[], [0], [1, 3], [0, 1, 2, 3, 4]])
def test_kept_maps_are_the_networks_own_and_only_the_others_are_computed(network, wanted):
    images, kept, order = torch.rand(5, 1, 32, 32), KeptMaps(), [3, 0, 4, 2, 1]
    framed = images.flip(-1)
    expected = network.feature_maps(framed)
    kept.keep("source", images, expected, {image_digest(images[place]) for place in wanted})
    counts = images_run_by(network)
    torch.testing.assert_close(
        kept.feature_maps("source", network, images[order], framed[order]), [one[order] for one in expected]
    )
    assert sum(counts) == 5 - len(wanted)


def test_another_sources_maps_are_not_used(network):
    images, kept = torch.rand(2, 1, 32, 32), KeptMaps()
    expected = network.feature_maps(images)
    kept.keep("other weights", images, [one + 1 for one in expected], set(map(image_digest, images)))
    torch.testing.assert_close(kept.feature_maps("source", network, images, images), expected)


def test_no_maps_are_kept_past_the_limit_of_memory(network, monkeypatch):
    images, kept = torch.rand(5, 1, 32, 32), KeptMaps()
    maps = network.feature_maps(images)
    monkeypatch.setattr(kept_maps, "_MOST_BYTES", 2 * sum(one[0].nbytes for one in maps))
    kept.keep("source", images, maps, set(map(image_digest, images)))
    assert len(kept) == 2
