"""The images that the report and review.html show, and the models that explain them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.model.gradcam import backbones_deciding, explain
from chestlab.experiments.model.model import Model
from chestlab.experiments.reporting.presentation import Example
from chestlab.experiments.reporting.rendering import image_url
from chestlab.experiments.reporting.review_images import deciding_slices

_SLICES_SHOWN = 2


class Examples(NamedTuple):
    """The source of a report's example images. Each is explained by the model that predicted it."""

    images: ImageSet
    predictions: BasePredictions  # in the model's own classes
    models: Sequence[Model]  # one, or one for each fold
    device: torch.device  # for the maps of the whole test set

    def rendered(self, example: Example) -> dict[str, Any]:
        """Return the image, Grad-CAM and caption of `example`. For a scan, the most influential slices are shown."""
        slices = self.images.where(self.images.rows["id"] == example.id).single_images()[0]
        model = self.models[example.fold]
        own = self.predictions.at(np.flatnonzero(self.predictions.column("id") == example.id))
        about = example.about or model.target.explained(own.probability[0], own.predicted[0])
        pixels, is_scan = slices.pixels(slice(None)), self.images.level == "scan"
        shown = deciding_slices(model, pixels, about, _SLICES_SHOWN) if is_scan else np.zeros(1, int)
        return example._asdict() | {
            "image": image_url(explain(model, pixels[shown], about)),
            "backbones": backbones_deciding(model, about),
            "has_lesion_map": model.nodes[0].card.network.lesion_output,
            "is_masked": any(view.framing.mode == "mask" for view in model.card.lungs),
            "path": ", ".join(slices.rows["path"][shown]),
        }
