"""Running a model on labelled images, and calibrating it on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.evaluation.evaluators import EVALUATORS
from chestlab.experiments.evaluation.guard_fitting import fit_guard, modalities_of
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.model.batching import BATCH_SIZE, as_input
from chestlab.experiments.model.encoding import Encoding, mostly
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.framing import framed
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.opacity import lung_opacity, opacity_limits
from chestlab.lightning_modules.networks.lung_view import LungView


@dataclass(frozen=True)
class Outputs:
    """A model's predictions for some images, and the logits behind them.

    Attributes:
        model: The model.
        predictions: Its predictions.
        logits: Each node's logits for every image, even for images that the class tree would not route there.
        logits_without_head: The same from the networks' own output layers.
    """

    model: Model
    predictions: BasePredictions
    logits: list[np.ndarray]
    logits_without_head: list[np.ndarray]

    @classmethod
    def joined(cls, folds: Sequence[Self]) -> Self:
        """Return the outputs of all `folds`, concatenated."""
        logits, without_head = (
            [np.concatenate(parts) for parts in zip(*(getattr(one, name) for one in folds), strict=True)]
            for name in ("logits", "logits_without_head")
        )
        return cls(folds[0].model, BasePredictions.joined([one.predictions for one in folds]), logits, without_head)

    def of_parts(self) -> dict[str, Any]:
        """Return the fields of the results that score the network without its head, and each node of a hierarchy."""
        has_both = any(node.card.head and node.card.has_output for node in self.model.nodes)
        return EVALUATORS[self.model.card.kind].of_parts(
            self.model.target, self.predictions, self.logits, self.logits_without_head if has_both else None
        )


def run_model(model: Model, images: ImageSet, store: FeatureStore) -> Outputs:
    """Run `model` on `images`, reusing any features that `store` has. All ranks must call this together.

    Raises:
        ChestlabError: If the model's outputs are not finite.
    """
    features = features_of(model, images, store)
    logits, without_head = (node_logits(model, features, way) for way in ("decide", "decide_without_head"))
    encoding = screen_set(model, images, store.executor)._replace(features=list(map(torch.from_numpy, features)))
    with torch.no_grad():
        answers = model.cpu().conclude(encoding, precise=True)
    marked = None if answers.unfamiliar is None else answers.unfamiliar.numpy()
    predictions = replace(EVALUATORS[model.card.kind].predictions(model.card, answers, images), unfamiliar=marked)
    pooled = ([one.numpy() for one in model.pool(_doubles(each))] for each in (logits, without_head))
    return Outputs(model, predictions, *pooled)


def features_of(model: Model, images: ImageSet, store: FeatureStore) -> list[np.ndarray]:
    """Return the features of `images` for each node of `model`, through `store`. All ranks must call this together."""
    own = {}
    for source in dict.fromkeys(model.sources):
        node = model.nodes[source]
        own[source] = store.features(node.network, node.card.mirror, images, model.view_of(source))
    return [own[source] for source in model.sources]


def node_logits(model: Model, features: Sequence[np.ndarray], way: str = "decide") -> list[np.ndarray]:
    """Return the logits of each node of a model.

    Args:
        model: The model.
        features: The features for each node.
        way: The method of `NodeModel` to call: `"decide"` or `"decide_without_head"`.

    Raises:
        ChestlabError: If a logit is not finite, because training diverged.
    """
    with torch.no_grad():
        pairs = zip(model.cpu().nodes, features, strict=True)
        logits = [getattr(node, way)(torch.from_numpy(one)).numpy() for node, one in pairs]
    if not all(np.isfinite(one).all() for one in logits):
        raise ChestlabError("The model's outputs are not finite: training diverged. Lower the learning rate.")
    return logits


def predictions_from(model: Model, logits: Sequence[np.ndarray], images: ImageSet) -> BasePredictions:
    """Return what `model` would predict for `images` if its nodes gave these `logits`."""
    return EVALUATORS[model.card.kind].predictions(model.card, model.cpu().answer(model.pool(_doubles(logits))), images)


def screen_set(model: Model, images: ImageSet, executor: Executor) -> Encoding:
    """Run only the guards and segmenters of `model` on `images`, with `executor`. The encoding has no features."""
    singles, _ = images.single_images()
    marked, opacity = map(torch.from_numpy, executor.apply(model, Model.screen, singles))
    marked = model.with_other_modalities(marked, singles.rows["modality"])
    if images.level == "image":
        return Encoding([], marked, opacity)
    return Encoding([], torch.cat([mostly(scan) for scan in marked.split(images.rows["count"].tolist())]))


def calibrate(
    model: Model, train: ImageSet, val: ImageSet, store: FeatureStore, sensitivity: float, balance: bool
) -> BasePredictions:
    """Give a newly trained model its calibration, threshold and guard, in place. All ranks must call this together.

    Args:
        model: The model to change.
        train: Its training images.
        val: Its validation images.
        store: Computes the features.
        sensitivity: The sensitivity that the threshold must reach.
        balance: Calibrate the probabilities as if all classes were equally common.

    Returns:
        The calibrated predictions on `val`.
    """
    validated = calibrate_answers(model, train, val, store, sensitivity, balance)
    add_guard(model, train, val, store.cluster)
    limit_opacity(model, train, store.cluster)
    return validated


def calibrate_answers(
    model: Model, train: ImageSet, val: ImageSet, store: FeatureStore, sensitivity: float, balance: bool
) -> BasePredictions:
    """Like `calibrate`, but leave the model without a guard, which changes none of its answers."""
    features, labels = features_of(model, val, store), val.rows["label"]
    for decision, node, logits in zip(
        model.target.tree.decisions, model.nodes, node_logits(model, features), strict=True
    ):
        node.correct(model.target.calibration(decision, logits, labels, train, balance))
    calibrated = node_logits(model, features)
    settle_decision(model, predictions_from(model, calibrated, val), sensitivity)
    return predictions_from(model, calibrated, val)


def settle_decision(model: Model, held_out: BasePredictions, sensitivity: float) -> None:
    """Set the threshold or interval of `model` from the `held_out` predictions. A threshold reaches `sensitivity`."""
    model.amend(**EVALUATORS[model.card.kind].decision_settings(held_out, sensitivity))


def add_guard(model: Model, train: ImageSet, held_out: ImageSet | None, cluster: Cluster) -> None:
    """Add a guard to `model`, fitted on the leader of `cluster`. `train` and `held_out` are as for `fit_guard`."""
    stated = modalities_of(train)
    known = sorted({*stated, *model.card.modalities}) if model.card.modalities or not model.guards else []
    model.amend(modalities=known).guards.append(cluster.on_leader(lambda: fit_guard(train, held_out)))


def limit_opacity(model: Model, train: ImageSet, cluster: Cluster) -> None:
    """Record in `model` how opaque the lungs get in each class of `train`. All ranks of `cluster` must call this.

    It does nothing unless the model has a segmenter and predicts on single images.
    """
    if model.views and train.level == "image":
        kinds = model.target.kind_of(torch.tensor(model.target.encode(train.rows["label"]))).numpy()
        # The cached masks are coarse, but spare each fold a pass of the segmenter over its training set.
        lungs, cpu = framed(cast(LungView, model.views[0]), train, cluster).sketches.of(train), torch.device("cpu")
        batches = (slice(start, start + BATCH_SIZE) for start in range(0, len(train), BATCH_SIZE))
        each = [lung_opacity(as_input(train.pixels(one), cpu), as_input(lungs[one], cpu)) for one in batches]
        opacity = torch.cat(each).numpy()
        model.amend(opacity_limits=opacity_limits(opacity, kinds, model.target.kinds))


def _doubles(arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
    return [torch.tensor(one).double() for one in arrays]
