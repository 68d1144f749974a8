import copy

import pytest
import torch
from torch import nn

from chestlab.lightning_modules import create_backbone
from chestlab.lightning_modules.networks.narrow_convolutions import unstride_narrow_convolutions


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(("channels", "stride", "size"), [(3, 2, 224), (8, 2, 112), (15, 2, 112), (3, (3, 2), 37)])
def test_outputs_and_gradients_are_those_of_the_strided_convolution(threads, bfloat16, channels, stride, size):
    torch.manual_seed(0)
    ours, images = nn.Conv2d(channels, 48, 1, stride), torch.randn(2, channels, size, size)
    exact = copy.deepcopy(ours).double()  # oneDNN takes no doubles
    unstride_narrow_convolutions(ours)
    ours = copy.deepcopy(ours).to(memory_format=torch.channels_last)  # as MoCo copies its encoder
    assert ours.stride == (1, 1)  # or what follows may end the process

    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        found = ours(images.contiguous(memory_format=torch.channels_last))
    expected = exact(images.double())
    for output in (found, expected):
        output.double().square().sum().backward()
    for one, reference in [(found, expected), (ours.weight.grad, exact.weight.grad)]:
        assert (one - reference).norm() < (2e-2 if bfloat16 else 1e-4) * reference.norm()


@pytest.mark.parametrize("name", ["resnet18", "tiny_resnet", "tiny_densenet"])
def test_resnets_and_densenets_are_left_as_they_are(name):
    backbone = create_backbone(name, pretrained=False, image_size=32)
    assert not any(module._forward_pre_hooks for module in backbone.modules())


def test_fastvit_trains_on_channels_last_images():
    backbone = create_backbone("fastvit_t8", pretrained=False, image_size=112).to(memory_format=torch.channels_last)
    backbone(torch.rand(2, 1, 112, 112)).square().mean().backward()
    narrow = backbone.trunk.stem[0].conv_scale.conv
    assert narrow.stride == (1, 1)
    assert 0 < narrow.weight.grad.norm() < torch.inf
