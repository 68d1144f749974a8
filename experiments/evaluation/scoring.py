"""From a model and labelled pictures to predictions, and calibrating it on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.balance import equalising_weights, is_imbalanced
from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.evaluation.guard_fitting import fit_guard, modalities_of
from chestlab.experiments.metrics.classification import threshold_for
from chestlab.experiments.metrics.intervals import summarise
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.model.batching import BATCH_SIZE, apply_to_images, as_input
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.framing import framed
from chestlab.experiments.model.model import Answers, Model
from chestlab.experiments.model.opacity import lung_opacity, opacity_limits
from chestlab.heads.adaptation import LinearCorrection
from chestlab.heads.calibration import fit_balanced_calibration, fit_logit_scale
from chestlab.lightning_modules.networks.lung_view import LungView


@dataclass(frozen=True)
class Outputs:
    """Predictions, and every decision's logits for every picture, whether or not routing would take it there."""

    model: Model
    predictions: Predictions
    logits: list[np.ndarray]
    logits_without_head: list[np.ndarray]

    @classmethod
    def joined(cls, folds: Sequence[Self]) -> Self:
        logits, without_head = (
            [np.concatenate(parts) for parts in zip(*(getattr(one, name) for one in folds), strict=True)]
            for name in ("logits", "logits_without_head")
        )
        return cls(folds[0].model, Predictions.joined([one.predictions for one in folds]), logits, without_head)

    def at_node(self, position: int) -> Predictions:
        """One node's own decisions, on the samples that truly lie beneath it."""
        target = self.model.target
        node = target.tree.decisions[position]
        choice = target.choices_at(node, pd.Series(np.array(target.classes)[self.predictions.label]))
        logits, groups = self.logits[position][choice >= 0].astype(float), self.predictions.group[choice >= 0]
        decided = logits.argmax(axis=1), softmax(logits, axis=1)
        left_out = self.predictions.at(np.flatnonzero(choice >= 0)).left_out
        positive = target.positive_at(node)
        return Predictions(node.choices, positive, choice[choice >= 0], *decided, groups, left_out=left_out)

    def of_parts(self) -> dict[str, Any]:
        """For `Results`: how the network did before its head, and each node of a hierarchy."""
        model, blocks = self.model, dict[str, Any]()
        if any(node.card.head and node.card.has_output for node in model.nodes):
            probability, predicted = model.target.decision()(_doubles(self.logits_without_head))
            blocks["network"] = summarise(
                replace(self.predictions, predicted=predicted.numpy(), probability=probability.numpy())
            )
        if len(decisions := model.target.tree.decisions) > 1:
            by_node = {node.name: self.at_node(position) for position, node in enumerate(decisions)}
            blocks["nodes"] = {
                name: {"classes": one.classes, "positive": one.positive, **summarise(one)}
                for name, one in by_node.items()
                if len(one.label)
            }
        return blocks


def run_model(model: Model, images: ImageSet, store: FeatureStore) -> Outputs:
    features = features_of(model, images, store)
    logits, without_head = (node_logits(model, features, way) for way in ("decide", "decide_without_head"))
    marked = unfamiliar_in(model, images, store.cluster)
    with torch.no_grad():
        answers = model.cpu().conclude(list(map(torch.from_numpy, features)), None, precise=True)
    if marked is not None and model.card.opacity_limits and images.level == "image":
        marked |= model.is_too_opaque(_opacity_in(model, images, store.cluster), answers.predicted).numpy()
    predictions = replace(_predictions(model, answers, images), unfamiliar=marked)
    pooled = ([one.numpy() for one in model.pool(_doubles(each))] for each in (logits, without_head))
    return Outputs(model, predictions, *pooled)


def features_of(model: Model, images: ImageSet, store: FeatureStore) -> list[np.ndarray]:
    """For each node."""
    own = {}
    for source in dict.fromkeys(model.sources):
        node = model.nodes[source]
        own[source] = store.features(node.network, node.card.mirror, images, model.view_of(source))
    return [own[source] for source in model.sources]


def node_logits(model: Model, features: Sequence[np.ndarray], way: str = "decide") -> list[np.ndarray]:
    with torch.no_grad():
        pairs = zip(model.cpu().nodes, features, strict=True)
        logits = [getattr(node, way)(torch.from_numpy(one)).numpy() for node, one in pairs]
    if not all(np.isfinite(one).all() for one in logits):
        raise ChestlabError("The model's outputs are not finite: training diverged. Lower the learning rate.")
    return logits


def predictions_from(model: Model, logits: Sequence[np.ndarray], images: ImageSet) -> Predictions:
    """From each node's logits, such as those that a correction would give."""
    return _predictions(model, model.cpu().answer(model.pool(_doubles(logits))), images)


def _predictions(model: Model, answers: Answers, images: ImageSet) -> Predictions:
    target, rows = model.target, images.rows
    return target.predictions(
        target.classes,
        target.positive,
        target.numbers(rows["label"]),
        answers.predicted.numpy(),
        answers.probabilities.numpy(),
        rows.get("group", rows["id"]).to_numpy(),
        tree=target.tree,
        threshold=np.full(answers.predicted.shape, model.card.threshold) if target.threshold_columns else None,
        by_threshold=model.card.rule == "threshold",
    ).of_images(images)


def unfamiliar_in(model: Model, images: ImageSet, cluster: Cluster) -> np.ndarray | None:
    if not model.guards:
        return None
    pictures, owner = images.pictures()
    (marked,) = apply_to_images(model.guards, lambda one: [torch.as_tensor(model.unfamiliar(one))], pictures, cluster)
    if votes := [framed(cast(LungView, view), pictures, cluster).flags.of(pictures) for view in model.views]:
        marked |= np.mean(votes, axis=0) > 0.5
    marked |= pictures.rows["modality"].map(model.is_other_modality).to_numpy(bool)
    return np.bincount(owner, marked) > np.bincount(owner) / 2


def calibrate(
    model: Model, train: ImageSet, val: ImageSet, store: FeatureStore, sensitivity: float, balance: bool
) -> Predictions:
    """Give a newly trained model its temperatures, threshold and guard. Returns its predictions on `val`.

    With `balance`, the probabilities are those of a world in which all classes are equally common.
    """
    features, labels = features_of(model, val, store), val.rows["label"]
    for decision, node, logits in zip(
        model.target.tree.decisions, model.nodes, node_logits(model, features), strict=True
    ):
        if model.card.are_findings:
            node.correct(_calibrate_findings(logits, model.target.numbers(labels), balance))
            continue
        choice = model.target.choices_at(decision, labels)
        logits, classes, choice = (one[choice >= 0] for one in (logits, labels, choice))
        if balance and is_imbalanced(train):
            correction = LinearCorrection(*fit_balanced_calibration(logits, choice, equalising_weights(classes)))
        else:
            correction = LinearCorrection(fit_logit_scale(logits, choice), np.zeros(logits.shape[1]))
        node.correct(correction)
    calibrated = node_logits(model, features)
    choose_threshold(model, predictions_from(model, calibrated, val), sensitivity)
    add_guard(model, train, val, store.cluster)
    limit_opacity(model, train, store.cluster)
    return predictions_from(model, calibrated, val)


def choose_threshold(model: Model, held_out: Predictions, sensitivity: float) -> None:
    if model.card.are_findings:  # one that is too rare to choose a threshold for keeps even odds
        each = {name: threshold_for(one, sensitivity) for name, one in held_out.each_against_the_rest().items()}
        model.amend(threshold=[each.get(name, 0.5) for name in model.card.classes], sensitivity=sensitivity)
    elif model.card.positive:
        model.amend(threshold=threshold_for(held_out, sensitivity), sensitivity=sensitivity)


def add_guard(model: Model, train: ImageSet, held_out: ImageSet | None, cluster: Cluster) -> None:
    stated = modalities_of(train)
    known = sorted({*stated, *model.card.modalities}) if model.card.modalities or not model.guards else []
    model.amend(modalities=known).guards.append(cluster.on_leader(lambda: fit_guard(train, held_out)))


def limit_opacity(model: Model, train: ImageSet, cluster: Cluster) -> None:
    """Tell a model with a segmenter how dense the lungs get in the training images of each class."""
    if model.views and train.level == "image":
        kinds = model.target.kind_of(torch.tensor(model.target.numbers(train.rows["label"]))).numpy()
        opacity = _opacity_in(model, train, cluster).numpy()
        model.amend(opacity_limits=opacity_limits(opacity, kinds, model.target.kinds))


def _opacity_in(model: Model, images: ImageSet, cluster: Cluster) -> torch.Tensor:
    lungs, cpu = framed(cast(LungView, model.views[0]), images, cluster).sketches.of(images), torch.device("cpu")
    batches = (slice(start, start + BATCH_SIZE) for start in range(0, len(images), BATCH_SIZE))
    return torch.cat([lung_opacity(as_input(images.pixels(one), cpu), as_input(lungs[one], cpu)) for one in batches])


def _calibrate_findings(logits: np.ndarray, truth: np.ndarray, balance: bool) -> LinearCorrection:
    scale, shift = np.ones((2, logits.shape[1])) * [[1], [0]]
    for finding in range(logits.shape[1]):
        known = truth[:, finding] >= 0
        scores, target = logits[known, finding, None] * [-0.5, 0.5], truth[known, finding]
        if len(set(target)) > 1:
            weight = equalising_weights(pd.Series(target)) if balance else np.ones(len(target))
            scale[finding], shifts = fit_balanced_calibration(scores, target, weight)
            shift[finding] = shifts[1] - shifts[0]
    return LinearCorrection(scale, shift)


def _doubles(arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    return [torch.tensor(one).double() for one in arrays]
