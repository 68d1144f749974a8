"""Turning TF32 off, so that GPU scores match CPU scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    """Compute in full float32 within the block, and restore the previous settings afterwards.

    By default cuDNN convolves in TF32, which has 10 bits of mantissa, so a GPU would give other probabilities than a
    CPU.
    """
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    before = {operation: operation.fp32_precision for operation in (cudnn.conv, cudnn.rnn, matmul)}
    # torch has an old and a new switch for each, and raises an error where it finds the two in disagreement.
    cudnn.allow_tf32 = False
    if before[matmul] == "tf32":
        matmul.allow_tf32 = False
    for operation in before:
        operation.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[cudnn.conv] == "tf32"
        if before[matmul] == "tf32":
            matmul.allow_tf32 = True
        for operation, precision in before.items():
            operation.fp32_precision = precision
