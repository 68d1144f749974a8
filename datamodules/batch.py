"""The one type that data modules and Lightning modules share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

NO_LABEL = -1
UNNUMBERED = -1  # the `sample` and `group` of images from a loader that does not number them


class Batch(NamedTuple):
    image: Tensor  # (B, 1, H, W), or (B, slices, 1, H, W) of scans; uint8 from the loader, float on the device
    label: Tensor  # (B,) class numbers, or (B, findings) of 0 and 1; NO_LABEL where it is not known
    sample: Tensor  # (B,) positions in the dataset
    group: Tensor  # (B,) equal for one patient's pictures
    second_view: Tensor | None = None  # `image` under another augmentation, for contrastive learning


AnyBatch = Batch | Sequence[Tensor] | Tensor


def as_batch(batch: AnyBatch) -> Batch:
    """Return a `Batch`, given one, or a plain loader's `(images, labels)`, or its images alone."""
    if isinstance(batch, Batch):
        return batch
    images, *others = [batch] if isinstance(batch, Tensor) else batch
    unnumbered = torch.full((len(images),), UNNUMBERED, device=images.device)
    return Batch(images, others[0] if others else torch.full_like(unnumbered, NO_LABEL), unnumbered, unnumbered)
