"""MoCo's dictionary of negatives."""

import torch
from torch import Tensor, nn

EMPTY = -1


class KeyQueue(nn.Module):
    """The latest `size` keys, each with the number of its sample. All of it is in the state dict."""

    keys: Tensor
    samples: Tensor
    pointer: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(size, width))
        self.register_buffer("samples", torch.full((size,), EMPTY))
        self.register_buffer("pointer", torch.tensor(0))

    @torch.no_grad()
    def push(self, keys: Tensor, samples: Tensor) -> None:
        """Replace the oldest entries. Keys that overflowed are dropped: one would spoil every loss after it."""
        size, finite = len(self.keys), keys.isfinite().all(dim=1)
        keys, samples = keys[finite][-size:], samples[finite][-size:]
        slots = (self.pointer + torch.arange(len(keys), device=keys.device)) % size
        self.keys[slots], self.samples[slots] = keys.to(self.keys.dtype), samples
        self.pointer.add_(len(keys)).remainder_(size)

    def negatives_for(self, samples: Tensor) -> Tensor:
        """A mask (B, size) of the filled entries that come from other samples."""
        return (self.samples != EMPTY) & (self.samples != samples[:, None])
