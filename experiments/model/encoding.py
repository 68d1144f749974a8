"""What a model computes from images before it makes its predictions."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Encoding(NamedTuple):
    """The features and flags of some images. Each tensor has a row for each image, or for each scan once pooled.

    Attributes:
        features: The features for each node of the model.
        marked: Booleans of shape (B,): whether the image is unfamiliar, whatever is predicted for it.
        opacity: Shape (B,): how opaque the lungs are, to be compared with the predicted class. None if not used.
        lungs: Each segmenter's log odds.
    """

    features: Sequence[Tensor]
    marked: Tensor
    opacity: Tensor | None = None
    lungs: Sequence[Tensor] = ()


def mostly(marked: Tensor) -> Tensor:
    """Return whether more than half of a scan's slices are `marked`, as a tensor of shape (1,)."""
    return marked.float().mean(dim=0, keepdim=True) > 0.5
