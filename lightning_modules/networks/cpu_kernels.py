"""Faster ways than torch's own to compute a transformer's linear layers and attention on a CPU."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from chestlab.lightning_modules.networks.backbones import Backbone

_FEWEST_ROWS = 128  # with fewer, oneDNN spends more on rearranging the weights than it saves
_MOST_PATCHES = 256  # unfused attention holds a weight for each pair of patches


class LinearAsConvolution(TorchFunctionMode):
    """A context in which this thread computes large float32 linear layers on a CPU as 1x1 convolutions.

    torch multiplies matrices with MKL, which can run at half speed on AMD's processors. It convolves with oneDNN,
    which does not. The results differ only by rounding.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_linear if func is F.linear else func)(*args, **kwargs or {})


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    suits_onednn = input.device.type == "cpu" and input.dtype == torch.float32 and torch.backends.mkl.is_available()
    if not suits_onednn or weight.ndim != 2 or math.prod(input.shape[:-1]) < _FEWEST_ROWS:
        return F.linear(input, weight, bias)
    pixels = input.contiguous().view(1, -1, 1, input.shape[-1]).permute(0, 3, 1, 2)
    # Dilation means nothing to a 1x1 kernel, but without it torch would choose MKL again on one thread.
    output = F.conv2d(pixels, weight[..., None, None], bias, dilation=2)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


@contextmanager
def unfused_attention(network: nn.Module) -> Iterator[None]:
    """Within the block, timm's vision transformers in `network` compute attention by its formula, if they are small.

    That is for training in bfloat16 on a CPU, where torch's fused kernel takes over a third of a step.
    """
    vits = [one for one in network.modules() if isinstance(one, Backbone) and one.is_timm_vit]
    small = [one for one in vits if (one.image_size // one.trunk.patch_embed.patch_size[0]) ** 2 <= _MOST_PATCHES]
    layers: list[Any] = [layer for one in small for layer in one.modules() if getattr(layer, "fused_attn", False)]
    for layer in layers:
        layer.fused_attn = False
    try:
        yield
    finally:
        for layer in layers:
            layer.fused_attn = True
