"""From the features of a scan's slices to the scan's."""

from typing import Literal

import torch
from torch import Tensor, nn

Pooling = Literal["attention", "mean", "max", "top_k"]

_ATTENTION_WIDTH = 128
_TOP_K = 4


class ScanPooling(nn.Module):
    """Pools features (..., slices, F) over the slices, in any order and number, to (..., F).

    Args:
        kind: `attention` is the gated attention of Ilse et al. 2018: a = softmax(w . (tanh(V h) * sigmoid(U h))).
            `top_k` gives those weights to the four best slices alone. `mean` and `max` act on each feature.
        width: The number of features, F.
    """

    def __init__(self, kind: Pooling, width: int) -> None:
        super().__init__()
        self.kind = kind
        if learns(kind):
            self.project = nn.Linear(width, 2 * _ATTENTION_WIDTH)  # V and U
            self.score = nn.Linear(_ATTENTION_WIDTH, 1, bias=False)  # w

    def forward(self, features: Tensor) -> Tensor:
        return (
            features.amax(dim=-2) if self.kind == "max" else (self.weights(features)[..., None] * features).sum(dim=-2)
        )

    def weights(self, features: Tensor) -> Tensor:
        """Return each slice's share (..., slices) in the pooled features. A scan's shares add up to 1."""
        if self.kind == "mean":
            return torch.zeros_like(features[..., 0]).softmax(dim=-1)
        if self.kind == "max":
            is_largest = (features == features.amax(dim=-2, keepdim=True)).float()
            return (is_largest / is_largest.sum(dim=-2, keepdim=True)).mean(dim=-1)
        values, gates = self.project(features).chunk(2, dim=-1)
        scores = self.score(values.tanh() * gates.sigmoid())[..., 0].float()
        if self.kind == "top_k":  # by counting, which also works on fewer than k slices
            better = (scores[..., None, :] > scores[..., None]).sum(dim=-1)
            scores = scores.masked_fill(better >= _TOP_K, -torch.inf)
        return scores.softmax(dim=-1)


def learns(kind: Pooling | None) -> bool:
    """Return whether this kind of pooling has weights to train."""
    return kind in ("attention", "top_k")
