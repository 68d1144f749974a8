"""Momentum contrast (He et al. 2020), as TSRNet uses it."""

from collections import OrderedDict
from copy import deepcopy
from typing import Any, cast

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from chestlab.datamodules.batch import NO_LABEL, Batch
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.gathering import SampleOutputs, concatenate_ranks, world
from chestlab.lightning_modules.key_queue import KeyQueue
from chestlab.lightning_modules.networks import Backbone
from chestlab.lightning_modules.networks.trunks import is_batch_norm_cnn
from chestlab.lightning_modules.optimization import (
    ContrastiveOptimization,
    Optimization,
    TransformerContrastiveOptimization,
)
from chestlab.lightning_modules.restorable import (
    OptimizerMaker,
    RestorableModule,
    SchedulerMaker,
    describe,
    given,
    rebuild,
)
from chestlab.settings import Probability, Settings

_MOST_JUDGED = 5000  # samples in the kNN check, which puts its standard error below 0.01
_BATCH_NORMS = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


class MoCoSettings(Settings):
    """The settings of momentum contrast, apart from its optimizer."""

    queue_size: PositiveInt = Field(default=512, le=262_144, description="How many earlier keys serve as negatives")
    momentum: Probability = Field(default=0.999, description="Of the key encoder")
    temperature: PositiveFloat = Field(default=0.2, description="Of the contrastive loss")
    hidden: PositiveInt = Field(default=2048, le=32_768, description="The projector's width")
    outputs: PositiveInt = Field(default=128, le=4096, description="The length of a query or key")
    bn_groups: int = Field(default=2, ge=1, description="Parts of a device's batch with their own BatchNorm statistics")


class MoCo(RestorableModule):
    """Pretrains `backbone`, in place, without labels.

    The loss rises while the queue fills, and collapse looks the same. To tell them apart it logs `train/chance_loss`,
    `train/spread` (near 1 when healthy, 0 when collapsed) and, where there are labels, `val/knn_accuracy`.

    Args:
        backbone: A CNN or a vision transformer, from `create_backbone`. A dict is its form in `hparams`.
        settings: The queue, momentum, temperature and projector.
        optimization: By default MoCo v2's SGD for a CNN with BatchNorm, and MoCo v3's AdamW for any other network.
        optimizer: A function from the trainable parameters to an optimizer. It replaces `optimization`.
        lr_scheduler: A function from that optimizer to a scheduler.

    Raises:
        ChestlabError: In training, if a batch has no second view or the Trainer synchronises BatchNorm.
    """

    views = 2  # asks the data module for `Batch.second_view`

    def __init__(
        self,
        backbone: Backbone | dict[str, Any],
        settings: MoCoSettings | dict[str, Any] | None = None,
        optimization: Optimization | dict[str, Any] | None = None,
        *,
        optimizer: OptimizerMaker | None = None,
        lr_scheduler: SchedulerMaker | None = None,
    ) -> None:
        trunk = rebuild(backbone).backbones[0] if isinstance(backbone, dict) else backbone
        backbone = cast(Backbone, given("backbone", trunk))
        suitable = ContrastiveOptimization() if is_batch_norm_cnn(backbone) else TransformerContrastiveOptimization()
        super().__init__(optimization or suitable, optimizer, lr_scheduler)
        self.settings = settings = MoCoSettings.model_validate(settings or {})
        self._has_batch_norm = any(isinstance(layer, _BATCH_NORMS) for layer in backbone.modules())
        self.save_arguments(
            backbone=describe(backbone), settings=settings.model_dump(include=set(MoCoSettings.model_fields))
        )
        projector = nn.Sequential(
            nn.Linear(backbone.num_features, settings.hidden), nn.ReLU(), nn.Linear(settings.hidden, settings.outputs)
        )
        layers = OrderedDict(backbone=backbone, pool=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), projector=projector)
        self.query_encoder = nn.Sequential(layers)
        self.key_encoder = deepcopy(self.query_encoder).requires_grad_(False)
        self.queue = KeyQueue(settings.queue_size, settings.outputs)
        self._outputs = SampleOutputs()

    @property
    def backbone(self) -> Backbone:
        """The backbone that is being pretrained."""
        return cast(Backbone, self.query_encoder[0])

    def forward(self, images: Tensor) -> Tensor:
        """Return the backbone's pooled features (B, C) of images (B, 1, H, W)."""
        return self.query_encoder[:-1](images)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        signs, queries = self._train_on(batch)
        loss = signs["train/loss"]
        self.log_dict(signs, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True, batch_size=len(queries))
        self.log("train/step_loss", loss)  # on the progress bar, it would make every step wait for the GPU
        return {"loss": loss, "queries": queries, "sample": batch.sample}

    def _train_on(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """The paper's equation 1, with queries and keys (B, D) of unit length and a queue (K, D)."""
        if batch.second_view is None:
            raise ChestlabError("MoCo needs two views of each image, but Batch.second_view is None.")
        queries = self._encode(self.query_encoder, batch.image)
        all_keys = self._encode_keys(batch.second_view)
        keys = all_keys.chunk(world()[1])[world()[0]]
        is_negative = self.queue.negatives_for(batch.sample)

        with torch.autocast(queries.device.type, enabled=False):
            positive = (queries * keys).sum(dim=1, keepdim=True)  # (B, 1)
            negative = (queries @ self.queue.keys.clone().T).masked_fill(~is_negative, -torch.inf)  # (B, K)
            logits = torch.cat([positive, negative], dim=1) / self.settings.temperature
            loss = -logits.log_softmax(dim=1)[:, 0].mean()

        self.queue.push(all_keys, concatenate_ranks(batch.sample))
        signs = {
            "train/loss": loss,
            "train/chance_loss": is_negative.sum(dim=1).float().log1p().mean(),
            "train/spread": queries.detach().var(dim=0, correction=0).sum().sqrt(),
        }
        return signs, queries.detach()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Equation 7, once per optimizer step however many batches were accumulated."""
        super().optimizer_step(*args, **kwargs)
        move_towards = get_ema_multi_avg_fn(self.settings.momentum)
        move_towards(list(self.key_encoder.parameters()), list(self.query_encoder.parameters()), None)

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        features = self(batch.image).float()
        self._outputs.add(batch.sample, features, batch.label, batch.group)
        return {"features": features, "label": batch.label, "sample": batch.sample}

    test_step = validation_step

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self(batch.image).float()

    def on_validation_epoch_end(self) -> None:
        self._log_knn_accuracy("val")

    def on_test_epoch_end(self) -> None:
        self._log_knn_accuracy("test")

    def on_fit_start(self) -> None:
        if any(isinstance(module, nn.SyncBatchNorm) for module in self.modules()):
            raise ChestlabError("MoCo cannot use SyncBatchNorm: shared statistics would give each query's key away.")

    def _log_knn_accuracy(self, part: str) -> None:
        features, label, group = self._outputs.collect()
        if label.is_floating_point() and label.ndim == 1:  # of a number, they vote on whether it is above the median
            label = (label > label.median()).long()
        if label.ndim == 2:  # of several findings, the neighbours vote on whether there is any
            label = (label == 1).any(dim=1).long()
        # A class of one group gets no votes, and would drag the accuracy below chance whatever the features.
        if (label != NO_LABEL).all() and all(len(group[label == one].unique()) > 1 for one in label.unique()):
            accuracy = knn_accuracy(features.to(self.device), label.to(self.device), group.to(self.device))
            self.log(f"{part}/knn_accuracy", accuracy, sync_dist=True)

    def _encode(self, encoder: nn.Module, images: Tensor) -> Tensor:
        outputs = [encoder(part) for part in images.tensor_split(self._bn_groups(len(images)))]
        return F.normalize(torch.cat(outputs).float(), dim=1)

    @torch.no_grad()
    def _encode_keys(self, views: Tensor) -> Tensor:
        """The keys of all ranks, in their queries' order.

        Queries share BatchNorm statistics with their neighbours in the batch, and keys with every n-th sample of it.
        So the statistics cannot tell which key belongs to a query, on one device or on many.
        """
        if not self._has_batch_norm:  # nothing can leak, so the ranks exchange keys and no images
            return concatenate_ranks(self._encode(self.key_encoder, views))
        (rank, size), everyone = world(), concatenate_ranks(views)
        groups = size * self._bn_groups(len(views))
        order = (torch.arange(len(everyone), device=views.device) % groups).argsort(stable=True)
        keys = self._encode(self.key_encoder, everyone[order.chunk(size)[rank]])
        return concatenate_ranks(keys)[order.argsort()]

    def _bn_groups(self, batch_size: int) -> int:
        return max(1, min(self.settings.bn_groups, batch_size // 2)) if self._has_batch_norm else 1


def knn_accuracy(features: Tensor, label: Tensor, group: Tensor, neighbours: int = 5) -> float:
    """Return the share of samples whose nearest neighbours, by cosine similarity, vote for the right class.

    Of more than 5,000 samples a fixed draw is judged, while all of them vote. So the work grows in proportion to N.

    Args:
        features: (N, F).
        label: The class numbers (N,).
        group: The patient or group (N,) of each sample. Samples of its own group do not vote.
        neighbours: How many samples vote.
    """
    features, hits = F.normalize(features - features.mean(dim=0), dim=1), 0
    judged = torch.randperm(len(label), generator=torch.Generator().manual_seed(0))[:_MOST_JUDGED]
    for rows in judged.to(label.device).split(512):
        similarity = (features[rows] @ features.T).masked_fill(group[rows, None] == group, -torch.inf)
        nearest = similarity.topk(min(neighbours, len(label)))
        votes = (F.one_hot(label[nearest.indices]) * nearest.values.exp()[..., None]).sum(dim=1)
        hits += int((votes.argmax(dim=1) == label[rows]).sum())
    return hits / len(judged)
