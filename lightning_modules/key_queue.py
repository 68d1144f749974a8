"""MoCo's dictionary of negatives."""

import torch
from torch import Tensor, nn

EMPTY = -1


class KeyQueue(nn.Module):
    """A ring buffer of the latest keys, each with the number of its sample. All of it is in the state dict.

    Args:
        size: How many keys it holds.
        width: The length of a key.
    """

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
        """Replace the oldest entries by `keys` (B, width) of `samples` (B,).

        Keys that are not finite are dropped, because one would spoil every loss after it.
        """
        # Indexing by a mask would make the host wait for the GPU, so dropped keys are written to a spare slot.
        size, finite = len(self.keys), keys.isfinite().all(dim=1)
        count, place = finite.sum(), finite.cumsum(dim=0) - 1
        slots = torch.where(finite & (place >= count - size), (self.pointer + place) % size, size)
        for stored, new in [(self.keys, keys), (self.samples, samples)]:
            stored.copy_(torch.cat([stored, stored[:1]]).index_copy_(0, slots, new.to(stored.dtype))[:size])
        self.pointer.add_(count).remainder_(size)

    def negatives_for(self, samples: Tensor) -> Tensor:
        """Return a mask (B, size) of the negatives for `samples` (B,): the filled entries of other samples."""
        return (self.samples != EMPTY) & (self.samples != samples[:, None])
