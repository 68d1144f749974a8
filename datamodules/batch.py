"""The one type that data modules and Lightning modules share."""

from typing import NamedTuple

from torch import Tensor

NO_LABEL = -1


class Batch(NamedTuple):
    image: Tensor  # (B, 1, H, W), or (B, slices, 1, H, W) of scans; uint8 from the loader, float on the device
    label: Tensor  # (B,) class numbers, or (B, findings) of 0 and 1; NO_LABEL where it is not known
    sample: Tensor  # (B,) positions in the dataset
    group: Tensor  # (B,) equal for one patient's pictures
    second_view: Tensor | None = None  # `image` under another augmentation, for contrastive learning
