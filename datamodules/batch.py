"""The types that data modules and Lightning modules share."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from chestlab.settings import Settings

NO_LABEL = -1
UNNUMBERED = -1  # the `sample` and `group` of images from a loader that does not number them


class Batch(NamedTuple):
    """A batch of B images or scans, as data modules yield it and Lightning modules take it."""

    image: Tensor  # (B, 1, H, W), or (B, slices, 1, H, W) of scans; uint8 from the loader, float on the device
    label: Tensor  # (B,) class numbers or floats, or (B, findings) of 0 and 1; NO_LABEL where it is not known
    sample: Tensor  # (B,) positions in the dataset
    group: Tensor  # (B,) equal for one patient's images
    second_view: Tensor | None = None  # `image` under another augmentation, for contrastive learning
    lesions: Tensor | None = None  # (B, 1, h, w) masks in [0, 1] for pretraining; NaN for an image that has none


class Task(Settings):
    """One thing that pretraining learns from one set: its classes, its findings, or a number."""

    set: str
    column: str | None = None  # the manifest's column to learn; None means the set's labels
    kind: Literal["classes", "findings", "number"]
    outputs: list[str]
    weights: list[float] | None = None  # the loss weight of each class, or of each finding's presence
    mean: float = 0  # `mean` and `deviation` standardise a number
    deviation: float = 1

    @property
    def name(self) -> str:
        """The task's name in logs and results."""
        return self.set if self.column is None else f"{self.set}, {self.column}"

    @property
    def metric(self) -> Literal["auc", "mae"]:
        """The name of the metric by which the task is scored."""
        return "mae" if self.kind == "number" else "auc"

    def decode(self, outputs: Tensor) -> Tensor:
        """Turn a network's outputs (B, outputs) into probabilities, or into the number in its own unit."""
        if self.kind == "number":
            return outputs * self.deviation + self.mean
        return outputs.softmax(dim=1) if self.kind == "classes" else outputs.sigmoid()


AnyBatch = Batch | Sequence[Tensor] | Tensor


def as_batch(batch: AnyBatch) -> Batch:
    """Return `batch` as a `Batch`. It may also be a plain loader's `(images, labels)`, or images alone."""
    if isinstance(batch, Batch):
        return batch
    images, *others = [batch] if isinstance(batch, Tensor) else batch
    unnumbered = torch.full((len(images),), UNNUMBERED, device=images.device)
    return Batch(images, others[0] if others else torch.full_like(unnumbered, NO_LABEL), unnumbered, unnumbered)
