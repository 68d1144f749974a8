"""Faster linear layers for transformers on a CPU, in the same float32."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class TokenProducts(TorchFunctionMode):
    """Within it, and in this thread, oneDNN multiplies tokens. torch takes MKL, which is half as fast on AMD's CPUs."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and len(args) == 3 and _is_for_onednn(*args):
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return function(*args, **kwargs or {})


def _is_for_onednn(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_plain = tokens.is_cpu and tokens.dtype == weight.dtype == torch.float32 and weight.is_contiguous()
    return tokens.ndim > 2 and is_plain and not torch.is_grad_enabled() and torch.backends.mkldnn.is_available()
