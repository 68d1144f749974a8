"""What a model has read from images, before it decides anything."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Encoding(NamedTuple):
    """Each tensor has a row for each image or, once `Model.conclude_scan` has pooled them, for each scan.

    Attributes:
        features: For each node of the model.
        marked: (B,) bool: unfamiliar, whatever the answer may be.
        opacity: (B,): how dense the lungs are, which is judged against the answer. None where it does not apply.
        lungs: Each segmenter's log odds.
    """

    features: Sequence[Tensor]
    marked: Tensor
    opacity: Tensor | None = None
    lungs: Sequence[Tensor] = ()


def mostly(marked: Tensor) -> Tensor:
    """Return (1,): whether a scan is unfamiliar, given which of its slices are."""
    return marked.float().mean(dim=0, keepdim=True) > 0.5
