"""The one type that data modules and Lightning modules share."""

from typing import NamedTuple

from torch import Tensor

NO_LABEL = -1


class Batch(NamedTuple):
    image: Tensor  # (B, 1, H, W); uint8 from the loader, float in [0, 1] once on the device
    label: Tensor  # (B,) class numbers, or NO_LABEL
    sample: Tensor  # (B,) positions in the dataset
    group: Tensor  # (B,) equal for one patient's pictures
    second_view: Tensor | None = None  # `image` under another augmentation, for contrastive learning
