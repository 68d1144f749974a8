"""From a model and labelled pictures to predictions, and from those to results."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from chestlab.datamodules.balance import equalising_weights
from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.evaluation.intervals import summarise
from chestlab.experiments.evaluation.metrics import calibration_figures, threshold_for
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.evaluation.results import Results
from chestlab.experiments.inference.batching import apply_to_images
from chestlab.experiments.inference.card import ModelCard
from chestlab.experiments.inference.model import Model
from chestlab.experiments.training.cluster import Cluster
from chestlab.heads.calibration import fit_balanced_calibration, fit_logit_scale


@dataclass(frozen=True)
class Outputs:
    """A model's predictions, and every node's logits for every picture, whether or not routing would take it there."""

    model: Model
    labels: pd.Series
    predictions: Predictions
    logits: list[np.ndarray]
    logits_without_head: list[np.ndarray]

    def decided_from(self, logits: list[np.ndarray]) -> Predictions:
        """By the most probable class at each node."""
        probability, predicted = self.model.target.decision()([torch.tensor(one).double() for one in logits])
        return replace(self.predictions, predicted=predicted.numpy(), probability=probability.numpy(), cutoff=None)

    def at_node(self, position: int) -> Predictions:
        """One node's own decisions, on the samples that truly lie beneath it."""
        target = self.model.target
        node = target.tree.decisions[position]
        choice = target.choices_at(node, self.labels)
        logits, groups = self.logits[position][choice >= 0].astype(float), self.predictions.group[choice >= 0]
        decided = logits.argmax(axis=1), softmax(logits, axis=1)
        return Predictions(node.choices, target.positive_at(node), choice[choice >= 0], *decided, groups)

    def of_parts(self) -> dict[str, Any]:
        """For `Results`: how the network did before its head, and each node of a hierarchy."""
        model, blocks = self.model, dict[str, Any]()
        if any(node.card.head and node.card.has_output for node in model.nodes):
            blocks["network"] = summarise(self.decided_from(self.logits_without_head))
        if len(model.nodes) > 1:
            by_node = {node.name: self.at_node(position) for position, node in enumerate(model.target.tree.decisions)}
            blocks["nodes"] = {
                name: {"classes": one.classes, "positive": one.positive, **summarise(one)}
                for name, one in by_node.items()
            }
        return blocks


def run_model(model: Model, images: ImageSet, cluster: Cluster, blank: float = 0) -> Outputs:
    def compute(batch: torch.Tensor) -> list[torch.Tensor]:
        trace = model(blank_centre(batch, blank) if blank else batch, trace=True)
        without_head = [node.decide_without_head(one) for node, one in zip(model.nodes, trace.features, strict=True)]
        return [trace.probabilities, trace.predicted, *trace.logits, *without_head]

    probability, predicted, *logits = apply_to_images(model, compute, images, cluster)
    if not all(np.isfinite(one).all() for one in logits):
        raise ChestlabError("The model's outputs are not finite: training diverged. Lower the learning rate.")
    target, rows = model.target, images.rows
    label, groups = target.numbers(rows["label"]), rows["group"].to_numpy()
    predictions = Predictions(target.classes, target.positive, label, predicted, probability, groups).of_rows(rows)
    cutoff = model.card.threshold if model.card.rule == "threshold" else None
    predictions = replace(predictions, tree=target.tree, cutoff=cutoff)
    return Outputs(model, rows["label"], predictions, logits[: len(model.nodes)], logits[len(model.nodes) :])


def calibrate(model: Model, images: ImageSet, cluster: Cluster, sensitivity: float, balance: bool) -> Predictions:
    """Fit each node's temperature and the operating point, store them in the model, and give its new predictions.

    With `balance`, the probabilities are those of a world in which all classes are equally common.
    """
    outputs, calibrated = run_model(model, images, cluster), []
    for decision, node, logits in zip(model.target.tree.decisions, model.nodes, outputs.logits, strict=True):
        choice = model.target.choices_at(decision, outputs.labels)
        beneath = logits[choice >= 0], choice[choice >= 0]
        if balance:
            scale, shift = fit_balanced_calibration(*beneath, equalising_weights(outputs.labels[choice >= 0]))
        else:
            scale, shift = fit_logit_scale(*beneath), np.zeros(logits.shape[1])
        node.logit_scale.fill_(scale)
        node.logit_shift.copy_(torch.tensor(shift))
        calibrated.append(logits * np.float32(scale) + shift.astype(np.float32))
    predictions = outputs.decided_from(calibrated)
    if model.card.positive:
        model.card = model.card.model_copy(update={"threshold": threshold_for(predictions, sensitivity)})
    return replace(
        predictions, predicted=model.cpu().answer([torch.tensor(one).double() for one in calibrated])[1].numpy()
    )


def blank_centre(images: torch.Tensor, share: float) -> torch.Tensor:
    """Paint the central `share` of each side in the mean grey of the rest, so that nothing of it is left."""
    size = images.shape[-1]
    edge = max(1, round(size * (1 - share) / 2))
    outside = torch.ones(size, size, dtype=torch.bool, device=images.device)
    outside[edge:-edge, edge:-edge] = False
    return torch.where(outside, images, images[:, :, outside].mean(dim=2)[:, :, None, None])


def results_of(
    predictions: Predictions, card: ModelCard, kept_together: str, sensitivity: float | None = None, **facts: Any
) -> Results:
    """`facts` are the fields that do not follow from the predictions."""
    blocks: dict[str, Any] = {
        "test": summarise(predictions),
        "confusion": predictions.confusion.tolist(),
        "calibration": summarise(predictions, calibration_figures),
    }
    if predictions.positive is None:
        blocks["by_class"] = {name: summarise(one) for name, one in predictions.each_against_the_rest().items()}
    else:
        at_threshold = summarise(predictions.positive_vs_rest(card.threshold))
        blocks["operating_point"] = {"threshold": card.threshold, "target_sensitivity": sensitivity, **at_threshold}
        blocks["positive_vs_rest"] = summarise(predictions.positive_vs_rest()) if len(predictions.classes) > 2 else None
    if kept_together in ("patients", "duplicates only"):
        patient, scan = (predictions.column(name) for name in ("patient", "scan"))
        named = pd.DataFrame(predictions.attributes).assign(patient=np.where(patient == "", scan, patient))
        patients = replace(predictions, attributes=named).pooled("patient")
        blocks["per_patient"] = summarise(patients) if len(patients.label) < len(predictions.label) else None
    blocks |= {"classes": predictions.classes, "positive": predictions.positive, "rule": card.rule}
    return Results(kept_together=kept_together, **blocks | facts)
