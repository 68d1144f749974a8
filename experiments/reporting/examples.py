"""The images that the report and review.html show, and the models that explain them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.gradcam import backbones_deciding
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.overlays import overlays
from chestlab.experiments.model.sample_maps import maps_of_samples, with_deciding_slices
from chestlab.experiments.reporting.presentation import Example
from chestlab.experiments.reporting.rendering import image_url

_SLICES_SHOWN = 2


class Examples(NamedTuple):
    """The source of a report's example images. Each is explained by the model that predicted it."""

    images: ImageSet
    predictions: BasePredictions  # in the model's own classes
    models: Sequence[Model]  # one, or one for each fold
    store: FeatureStore  # gives the device, and any feature maps that scoring has kept

    def rendered(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        """Return each example's image, Grad-CAM and caption. For a scan, the most influential slices are shown."""
        samples = pd.DataFrame(
            {
                "example": range(len(examples)),
                "position": pd.Index(self.images.rows["id"]).get_indexer([one.id for one in examples]),
                "fold": [one.fold for one in examples],
                "about": list(map(self._about, examples)),
            }
        )
        shown, samples = with_deciding_slices(self.images, samples, self.models, self.store, _SLICES_SHOWN)
        samples = samples.reset_index(drop=True)
        explained = {row: (grey, maps) for row, grey, maps in maps_of_samples(shown, samples, self.models, self.store)}
        rendered = []
        for example, (_, rows) in zip(examples, samples.groupby("example"), strict=True):
            model = self.models[example.fold]
            drawn = {
                "image": image_url(overlays(explained[row] for row in rows.index)),
                "backbones": backbones_deciding(model, rows["about"].iloc[0]),
                "has_lesion_map": model.nodes[0].card.network.lesion_output,
                "is_masked": any(view.framing.mode == "mask" for view in model.card.lungs),
                "path": ", ".join(shown.rows["path"].iloc[rows["position"]]),
            }
            rendered.append(example._asdict() | drawn)
        return rendered

    def _about(self, example: Example) -> str:
        own, row = self.predictions, pd.Index(self.predictions.column("id")).get_loc(example.id)
        return example.about or self.models[example.fold].target.explained(own.probability[row], own.predicted[row])
