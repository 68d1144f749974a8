"""Collecting tensors from all ranks. With one process, these change nothing."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from chestlab.datamodules.batch import UNNUMBERED


def world() -> tuple[int, int]:
    """Return this process's rank and the number of ranks, or (0, 1) outside a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def concatenate_ranks(tensor: Tensor) -> Tensor:
    """Return every rank's `tensor`, concatenated in rank order. All must have one shape, and no gradient flows back."""
    _, size = world()
    if size == 1:
        return tensor
    parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(size)]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


class SampleOutputs:
    """Collects the outputs of an evaluation epoch from all ranks, without the repeats that a sampler pads with."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, ...]] = []

    def add(self, samples: Tensor, *outputs: Tensor) -> None:
        """Keep one batch: the samples' positions (B,) in the dataset, and any number of outputs (B, ...)."""
        self._batches.append(tuple(tensor.detach() for tensor in (samples, *outputs)))

    def collect(self) -> list[Tensor]:
        """Return each output for the whole epoch, on the CPU and in the dataset's order, and empty the collection.

        All ranks must call this together.
        """
        own = [
            tuple(tensor.cpu() for tensor in batch) for batch in self._batches
        ]  # not earlier: a copy waits for the GPU
        by_rank: list[Any] = [own] * world()[1]
        if len(by_rank) > 1:
            dist.all_gather_object(by_rank, own)
        self._batches = []
        batches = [batch for rank in by_rank for batch in rank]
        samples, *outputs = (torch.cat(column) for column in zip(*batches, strict=True))
        if (samples == UNNUMBERED).any():  # a plain loader's repeats cannot be told
            return outputs
        first = torch.from_numpy(np.unique(samples.numpy(), return_index=True)[1])
        return [output[first] for output in outputs]
