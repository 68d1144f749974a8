"""Steering clear of a fault in oneDNN, which runs PyTorch's convolutions on a CPU.

For a strided 1x1 convolution of a channels-last input with fewer channels than a vector register holds, the gradient of
the weights is written past its buffer. The process crashes, hangs or learns from wrong gradients. FastViT, MobileOne
and RepVGG have one in their stems. See https://github.com/uxlfoundation/oneDNN/issues/6035.
"""

from functools import partial

from torch import Tensor, nn

_REGISTER_CHANNELS = 16  # with AVX-512; 8 with AVX2


def unstride_narrow_convolutions(network: nn.Module) -> None:
    """Change each such convolution in `network`, in place, to subsample first and then use a stride of 1.

    The weights and the results stay the same.
    """
    for module in network.modules():
        if isinstance(module, nn.Conv2d) and _is_affected(module):
            module.register_forward_pre_hook(partial(_skip_places, module.stride))
            module.stride = (1, 1)


def _is_affected(convolution: nn.Conv2d) -> bool:
    return (
        tuple(convolution.kernel_size) == (1, 1)
        and max(convolution.stride) > 1
        and convolution.padding in ((0, 0), "valid")
        and convolution.groups == 1
        and convolution.in_channels < _REGISTER_CHANNELS
    )


def _skip_places(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0][..., :: stride[0], :: stride[1]], *inputs[1:]
