"""The step that extracts a network's features, which a head stage adds before itself."""

from typing import Any

import numpy as np
import safetensors.numpy

from chestlab.datamodules.loading.altering import Variation
from chestlab.datamodules.loading.augment import Augmentation
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import view_of
from chestlab.experiments.stages.weights import starting_network
from chestlab.storage import write_file

_FILE = "features.safetensors"


class Features(Stage):
    """Computes the features of the training and validation images, and of augmented copies of the former."""

    kind: str = "features"
    mirror: bool
    copies: int = 0
    variation: Augmentation | None = None

    frames_itself = True
    leaves_weights = False
    unkeyed = {"kind"}

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        return {"varied": "before the segmenter"} if self.variation and step.lungs else {}

    def run(self, step: Step, context: Context) -> dict[str, Any]:
        network, view, cluster = starting_network(step, context), view_of(step, context), context.cluster
        features = {
            part: context.features.features(network, self.mirror, one, view) for part, one in step.parts.items()
        }
        if self.variation:  # the originals come first, and then each set of augmented copies in the same order
            # Augmentation comes before the segmenter, so that the head also learns to tolerate the segmenter's errors.
            copies = (Variation(self.variation, step.seed + n) for n in range(self.copies))
            more = [context.features.features(network, self.mirror, step.parts["train"], view, one) for one in copies]
            features["train"] = np.concatenate([features["train"], *more])
        cluster.on_leader(lambda: write_file(context.folder.stage(step.name) / _FILE, safetensors.numpy.save(features)))
        return {"features": network.num_features}


def read_features(step: Step, context: Context) -> dict[str, np.ndarray]:
    """Return the features that the finished `step` saved in the run folder of `context`, by split."""
    return safetensors.numpy.load_file(context.folder.stage(step.name) / _FILE)
