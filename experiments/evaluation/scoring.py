"""A model's outputs on labelled pictures, and the blocks of metrics.json."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.intervals import summarise
from chestlab.experiments.evaluation.metrics import Predictions, calibration_figures, positive_class, threshold_for
from chestlab.experiments.inference.batching import apply_to_images
from chestlab.experiments.inference.model import Model
from chestlab.experiments.training.cluster import Cluster
from chestlab.heads.calibration import fit_logit_scale
from chestlab.lightning_modules.class_tree import Node
from chestlab.lightning_modules.hierarchy import Hierarchy


@dataclass(frozen=True)
class Outputs:
    """Logits of every node for every picture, whether or not routing would take the picture there."""

    model: Model
    rows: pd.DataFrame
    logits: list[np.ndarray]
    logits_without_head: list[np.ndarray]

    def end_to_end(self, without_head: bool = False) -> Predictions:
        card = self.model.card
        logits = [torch.tensor(one).double() for one in (self.logits_without_head if without_head else self.logits)]
        probability, predicted = (output.numpy() for output in Hierarchy(self.model.tree, card.classes)(logits))
        label = pd.Index(card.classes).get_indexer(self.rows["label"])
        return Predictions(card.classes, card.positive, label, predicted, probability, self.rows["group"].to_numpy())

    def at_node(self, position: int) -> Predictions:
        """One node's own decisions, on the samples that truly lie beneath it."""
        node, beneath, target = self._beneath(position)
        logits, groups = self.logits[position][beneath].astype(float), self.rows["group"].to_numpy()[beneath]
        positive = node.choice_of_class.get(self.model.card.positive) or positive_class(node.choices[::-1])
        return Predictions(node.choices, positive, target, logits.argmax(axis=1), softmax(logits, axis=1), groups)

    def calibrate(self, sensitivity: float) -> "Outputs":
        """Fit each node's temperature and the operating point on these outputs, and store them in the model."""
        scaled = []
        for position, (node, logits) in enumerate(zip(self.model.nodes, self.logits, strict=True)):
            _, beneath, target = self._beneath(position)
            scale = fit_logit_scale(logits[beneath], target)
            node.logit_scale.mul_(scale)
            scaled.append(logits * np.float32(scale))
        calibrated = replace(self, logits=scaled)
        threshold = threshold_for(calibrated.end_to_end(), sensitivity)
        self.model.card = self.model.card.model_copy(update={"threshold": threshold})
        return calibrated

    def _beneath(self, position: int) -> tuple[Node, np.ndarray, np.ndarray]:
        node = self.model.tree.decisions[position]
        choice = pd.Index(node.choices).get_indexer(self.rows["label"].map(node.choice_of_class))
        return node, choice >= 0, choice[choice >= 0]


def run_model(model: Model, images: ImageSet, cluster: Cluster, blank: float = 0) -> Outputs:
    def compute(batch: torch.Tensor) -> list[torch.Tensor]:
        batch = blank_centre(batch, blank) if blank else batch
        pairs = [(node, node.features(batch)) for node in model.nodes]
        return [node.decide(x) for node, x in pairs] + [node.decide_without_head(x) for node, x in pairs]

    logits = apply_to_images(model, compute, images, cluster)
    if not all(np.isfinite(one).all() for one in logits):
        raise ChestlabError("The model's outputs are not finite: training diverged. Lower the learning rate.")
    return Outputs(model, images.rows, logits[: len(model.nodes)], logits[len(model.nodes) :])


def blank_centre(images: torch.Tensor, share: float) -> torch.Tensor:
    """Paint the central `share` of each side in the mean grey of the rest, so that nothing of it is left."""
    size = images.shape[-1]
    edge = max(1, round(size * (1 - share) / 2))
    outside = torch.ones(size, size, dtype=torch.bool, device=images.device)
    outside[edge:-edge, edge:-edge] = False
    return torch.where(outside, images, images[:, :, outside].mean(dim=2)[:, :, None, None])


def prediction_blocks(predictions: Predictions, threshold: float, groups_are_patients: bool) -> dict[str, Any]:
    """The part of metrics.json that follows from predictions.csv and the groups."""
    test = summarise(predictions)
    blocks = {
        "classes": predictions.classes,
        "positive": predictions.positive,
        "groups": test.pop("groups"),
        "intervals": test.pop("intervals"),
        "test": test,
        "confusion": predictions.confusion.tolist(),
        "calibration": summarise(predictions, calibration_figures),
        "operating_point": {"threshold": threshold, **summarise(predictions.positive_vs_rest(threshold))},
    }
    if len(predictions.classes) > 2:
        blocks["positive_vs_rest"] = summarise(predictions.positive_vs_rest())
    if groups_are_patients and blocks["groups"] < test["n"]:
        blocks["per_patient"] = summarise(predictions.per_patient())
    return blocks


def model_blocks(outputs: Outputs) -> dict[str, Any]:
    """How the model's parts did: the network before its head, and each node of a hierarchy."""
    model, blocks = outputs.model, dict[str, Any]()
    if any(node.card.head and node.card.has_output for node in model.nodes):
        blocks["network"] = summarise(outputs.end_to_end(without_head=True))
    if len(model.nodes) > 1:
        by_node = {node.name: outputs.at_node(position) for position, node in enumerate(model.tree.decisions)}
        blocks["nodes"] = {
            name: {"classes": one.classes, "positive": one.positive, **summarise(one)} for name, one in by_node.items()
        }
    return blocks
