"""Reading what a trunk returns as a feature map (B, C, h, w)."""

import math

import torch
import torch.nn.functional as F
from timm.models.pit import PoolingVisionTransformer
from torch import Tensor, nn

from chestlab.errors import ChestlabError

_USABLE = "a feature map (B, C, h, w), tokens (B, N, C) or a vector (B, C)"


class UnusableOutputError(ChestlabError):
    """A trunk's output is no feature map. The message continues a sentence that starts with the network's name."""


def as_feature_map(output: object, trunk: nn.Module, batch_size: int) -> Tensor:
    """Return a trunk's output as a feature map (B, C, h, w), without class or register tokens.

    Args:
        output: A map with channels first or last, tokens (B, N, C), a vector (B, C), or tokens of several scales.
        trunk: The network that gave it, whose attributes tell these forms apart.
        batch_size: The number of images that it was given.

    Raises:
        UnusableOutputError: If the output has none of these forms.
    """
    if isinstance(output, list) and _are_scales(output, trunk):
        return _join_scales([as_feature_map(scale, trunk, batch_size) for scale in output], trunk)
    if not isinstance(output, Tensor):
        raise UnusableOutputError(f"returns a {type(output).__name__}. It must return one tensor: {_USABLE}.")
    if output.ndim not in (2, 3, 4) or output.shape[0] != batch_size or 0 in output.shape[1:]:
        raise UnusableOutputError(
            f"returns the shape {tuple(output.shape)} for a batch of {batch_size}. It must return {_USABLE}."
        )
    if not output.is_floating_point():
        raise UnusableOutputError(f"returns {output.dtype}. It must return floating-point features.")
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        return _lay_out_patches(output, trunk)
    return output.permute(0, 3, 1, 2) if _has_channels_last(output, trunk) else output


def _has_channels_last(output: Tensor, trunk: nn.Module) -> bool:
    if declared := getattr(trunk, "output_fmt", None):
        return declared == "NHWC"
    _, first, second, third = output.shape  # the two equal ones are the sides of a square image's map
    return first == second != third and first != getattr(trunk, "num_features", None)


def _lay_out_patches(tokens: Tensor, trunk: nn.Module) -> Tensor:
    count = tokens.shape[1]
    prefix = _count_prefix_tokens(count, trunk)
    if not _is_square(count - prefix):
        raise UnusableOutputError(
            f"returns {count} tokens, of which {prefix} are known to be class or register tokens, and the rest make no "
            "square of patches. A class of your own can say how many come first in `num_prefix_tokens`, "
            "or return a feature map (B, C, h, w) or a vector (B, C)."
        )
    side = math.isqrt(count - prefix)
    return tokens[:, prefix:].transpose(1, 2).unflatten(2, (side, side))


def _count_prefix_tokens(count: int, trunk: nn.Module) -> int:
    if isinstance(trunk, PoolingVisionTransformer):  # it returns no patches, so its last token stands for the image
        return count - 1
    if (declared := getattr(trunk, "num_prefix_tokens", None)) is not None:
        return declared
    return int(not _is_square(count) and any("cls_token" in name for name, _ in trunk.named_parameters()))


def _is_square(count: int) -> bool:
    return count > 0 and math.isqrt(count) ** 2 == count


def _are_scales(outputs: list[object], trunk: nn.Module) -> bool:
    """Whether they are the tokens of a timm network's branches, which make up its width each or together."""
    widths = [one.shape[2] for one in outputs if isinstance(one, Tensor) and one.ndim == 3]
    if not hasattr(trunk, "forward_head") or len(widths) < len(outputs):
        return False
    width = getattr(trunk, "num_features", None)
    return set(widths) == {width} or sum(widths) == width


def _join_scales(maps: list[Tensor], trunk: nn.Module) -> Tensor:
    """On the finest grid: averaged if each has the network's width (CoaT), and else side by side (CrossViT)."""
    side = max(one.shape[-1] for one in maps)
    maps = [F.interpolate(one, (side, side), mode="nearest") for one in maps]
    if all(one.shape[1] == getattr(trunk, "num_features", None) for one in maps):
        return torch.stack(maps).mean(dim=0)
    return torch.cat(maps, dim=1)
