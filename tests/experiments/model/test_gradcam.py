import pytest
import torch

from chestlab.experiments.model.gradcam import contributions
from chestlab.lightning_modules import Network, create_backbone


def test_the_places_of_robusts_map_add_up_to_its_answer_and_black_ones_add_nothing():
    torch.manual_seed(0)
    backbone = create_backbone("tiny_vit", pretrained=False, image_size=32, blocks=[1, 2])
    network, image = Network([backbone], 1, spread=True, ignore_black=True).eval(), torch.rand(1, 1, 32, 32)
    image[..., 16:] = 0
    maps = network.feature_maps(image)
    evidence = network.output(network.embed(maps, image)).sum()
    (shares,) = contributions(network, image, maps, torch.autograd.grad(evidence, maps), evidence)
    assert shares.sum().item() == pytest.approx(evidence.item(), abs=1e-5)
    assert shares[..., 4:].abs().max() < 1e-3 * shares[..., :4].abs().max()
