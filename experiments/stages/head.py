"""The steps that put a classical head on a network: extracting its features, and fitting on them."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from sklearn.metrics import balanced_accuracy_score

from chestlab.experiments.inference.batching import apply_to_images
from chestlab.experiments.run.plan import Step
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.weights import starting_network
from chestlab.heads.pipeline import Layer, as_layers, build_head
from chestlab.storage import write_file
from chestlab.terminal import say

_FEATURES = "features.safetensors"
_HEAD = "head.safetensors"


def extract_features(step: Step, context: Context) -> dict[str, Any]:
    network, mirror = starting_network(step, context), step.settings.mirror
    features = {
        part: apply_to_images(network, lambda batch: [network.features(batch, mirror)], images, context.cluster)[0]
        for part, images in step.parts.items()
    }
    context.cluster.on_leader(lambda: _save(context.folder.stage(step.name) / _FEATURES, features))
    return {"features": network.num_features}


def fit_head(step: Step, context: Context) -> dict[str, Any]:
    def fit() -> dict[str, Any]:
        stored = safetensors.numpy.load_file(context.folder.stage(step.inputs[0].name) / _FEATURES)
        features = {part: values.astype(np.float64) for part, values in stored.items()}
        target = {
            part: images.rows["label"].map(step.classes.index).to_numpy(int) for part, images in step.parts.items()
        }
        head = build_head(step.settings, step.seed).fit(features["train"], target["train"])
        score = float(balanced_accuracy_score(target["val"], head.predict(features["val"])))
        say(f"  val/balanced_accuracy {score:.3f}")

        layers, arrays = as_layers(head), dict[str, np.ndarray]()
        for number, layer in enumerate(layers):
            arrays |= {f"{number}.weights": layer.weights, f"{number}.bias": layer.bias}
        _save(context.folder.stage(step.name) / _HEAD, arrays)
        return {"val/balanced_accuracy": score, "activations": [layer.activation for layer in layers]}

    return context.cluster.on_leader(fit)


def read_head(step: Step, context: Context) -> list[Layer]:
    def read() -> list[Layer]:
        arrays = safetensors.numpy.load_file(context.folder.stage(step.name) / _HEAD)
        activations = context.folder.done(step.name)["activations"]
        return [Layer(arrays[f"{i}.weights"], arrays[f"{i}.bias"], name) for i, name in enumerate(activations)]

    return context.cluster.on_leader(read)


def _save(path: Path, arrays: dict[str, np.ndarray]) -> None:
    write_file(path, safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))
