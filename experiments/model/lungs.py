"""A finished run's segmenter, for a DataModule in a Trainer of the user's own."""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Literal

import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.hubs.names import locate_run
from chestlab.experiments.model.framing import check_fits, framed
from chestlab.experiments.model.stored_segmenter import stored_finder
from chestlab.lightning_modules.networks.lung_view import Framing, LungView
from chestlab.validation import validate


@dataclass(frozen=True)
class Lungs:
    """How a DataModule cuts each image to its lungs: `ImageDataModule(path, lungs=Lungs("runs/lungs", "crop"))`.

    Args:
        run: The folder of a run of `lungs` or of any run with `--lungs`, or its address in W&B.
        mode: Both cut the image to the lungs' box, and `mask` blacks out the rest of the box.
        standardise: Give the lungs the same mean and spread in every image.
    """

    run: str | PathLike[str]
    mode: Literal["crop", "mask"] = "mask"
    standardise: bool = False

    @cached_property
    def folder(self) -> Path:
        """The local folder of `run`, which is fetched when it is first needed."""
        return locate_run(self.run)

    def view(self, size: int) -> LungView:
        """Return the module that cuts whole images to lungs of `size` pixels.

        Raises:
            ChestlabError: If the run has no segmenter, or `mode` is unknown.
        """
        framing = validate(Framing, {"mode": self.mode, "standardise": self.standardise, "size": size}, "lungs")
        return LungView(stored_finder(self.folder), framing).eval()

    def cut(self, images: ImageSet, size: int, device: torch.device) -> ImageSet:
        """Return `images` with their lungs in place of their pixels. They are cut on `device` once, and then cached.

        Raises:
            ChestlabError: If the segmenter finds no lungs in most images, as when it learnt from another modality.
        """
        view = self.view(size)
        check_fits(view.finder, images.single_images()[0])
        return framed(view, images, Cluster(device)).images
