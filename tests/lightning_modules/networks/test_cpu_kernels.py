import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from chestlab.lightning_modules.networks.backbones import create_backbone
from chestlab.lightning_modules.networks.cpu_kernels import LinearAsConvolution, unfused_attention


def operations_of(compute):
    with profile() as profiler:
        compute()
    return " ".join(event.key for event in profiler.key_averages())


@pytest.mark.parametrize("shape", [(5,), (3, 5), (200, 5), (4, 50, 5), (2, 9, 9, 5), (0, 5)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_linear_layer_gives_the_same_values_as_a_convolution(shape, has_bias):
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(5, 7, bias=has_bias), torch.randn(shape[::-1]).permute(*range(len(shape))[::-1])
    with LinearAsConvolution():
        output = layer(rows)
    torch.testing.assert_close(output, layer(rows))
    assert output.is_contiguous()  # callers view it as heads


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="torch has no MKL here")
def test_only_large_float32_layers_go_to_onednn_even_on_one_thread():
    def operations(rows, dtype=torch.float32):
        with LinearAsConvolution():
            return operations_of(lambda: F.linear(torch.ones(rows, 384, dtype=dtype), torch.ones(8, 384, dtype=dtype)))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert "mkldnn_convolution" in operations(145)
        assert "conv" not in operations(4) + operations(145, torch.float64)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(("size", "stays_fused"), [(32, False), (96, True)])
def test_attention_is_unfused_only_for_few_patches_and_only_within_the_block(size, stays_fused):
    backbone, images = create_backbone("tiny_vit", pretrained=False, image_size=size), torch.rand(2, 1, size, size)
    with unfused_attention(backbone):
        assert ("scaled_dot_product" in operations_of(lambda: backbone(images))) == stays_fused
        within = backbone(images)
    assert "scaled_dot_product" in operations_of(lambda: backbone(images))
    torch.testing.assert_close(within, backbone(images), atol=1e-4, rtol=1e-4)
