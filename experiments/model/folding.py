"""A copy of a network that infers faster on a CPU, in float32 and with no wait for a compiler or an export."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

M = TypeVar("M", bound=nn.Module)

_TOLERANCE = 1e-4  # of the largest output


@torch.no_grad()
def folded(module: M, trial: Callable[[M], Sequence[Tensor]]) -> M:
    """Each BatchNorm is folded into the convolution before it, and the weights are laid out for oneDNN once.

    The result is `module` itself if that changes what `trial` gives: a user's network may use a feature map twice.
    """
    expected = trial(module)
    try:
        copy = _fold(deepcopy(module), trial)
        outputs = list(zip(trial(copy), expected, strict=True))
    except (AttributeError, RuntimeError, TypeError):  # it cannot be copied, or looks into its own layers
        return module
    return copy if all((new - old).abs().max() <= _TOLERANCE * old.abs().max() for new, old in outputs) else module


def _fold(module: M, trial: Callable[[M], Sequence[Tensor]]) -> M:
    shapes, pairs = _watch(module, trial)
    for name, (convolution, norm) in pairs.items():
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        module.set_submodule(name, norm.act if isinstance(norm, BatchNormAct2d) else nn.Identity())
    for convolution, shape in shapes.items() if torch.backends.mkldnn.is_available() else ():
        if convolution.padding_mode == "zeros" and not isinstance(convolution.padding, str):
            convolution.forward = _with_packed_weights(convolution, shape)
    return module


def _with_packed_weights(convolution: nn.Conv2d, shape: list[int]) -> Callable[[Tensor], Tensor]:
    """torch lays them out anew in every call, which costs most in the small batches that fit a core's cache."""
    geometry = convolution.padding, convolution.stride, convolution.dilation, convolution.groups
    weight, bias = torch.ops.mkldnn._reorder_convolution_weight(convolution.weight, *geometry, shape), convolution.bias
    return lambda maps: torch.ops.mkldnn._convolution_pointwise(maps, weight, bias, *geometry, "none", [], "")


def _watch(
    module: M, trial: Callable[[M], Sequence[Tensor]]
) -> tuple[dict[Any, list[int]], dict[str, tuple[Any, Any]]]:
    """Each convolution's input shape, and by name each BatchNorm that follows one. Layers' names would not tell."""
    names = {layer: name for name, layer in module.named_modules()}
    latest: list[Any] = [None, None]  # a convolution and its output
    shapes, pairs = {}, {}

    def note(convolution: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        latest[:], shapes[convolution] = (convolution, output), list(inputs[0].shape)

    def match(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0] is latest[1] and norm.running_mean is not None:
            pairs[names[norm]] = latest[0], norm

    hooks = [layer.register_forward_hook(note) for layer in names if type(layer) is nn.Conv2d]
    hooks += [one.register_forward_pre_hook(match) for one in names if type(one) in (nn.BatchNorm2d, BatchNormAct2d)]
    trial(module)
    for hook in hooks:
        hook.remove()
    return shapes, pairs
