"""The stage that pretrains one backbone by momentum contrast."""

from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt

from chestlab.datamodules.loading.augment import ContrastiveAugmentation
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.config.overriding import override
from chestlab.experiments.stages.planning import Planner
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.training import MAX_EPOCHS, TrainingStage
from chestlab.lightning_modules import MoCo, MoCoSettings, Network, Optimization
from chestlab.lightning_modules.networks.sources import Source
from chestlab.lightning_modules.optimization import ContrastiveOptimization


class MoCoStage(TrainingStage, MoCoSettings):
    """Pretrains one backbone with MoCo, on the training images or on `data.unlabeled`."""

    kind: Literal["moco"]
    images: Literal["train", "unlabeled"] = Field(default="train", description="Which images it learns from")
    backbone: Source | None = Field(
        default=None, description="The backbone to pretrain; by default the network's first"
    )
    epochs: PositiveInt = Field(default=100, le=MAX_EPOCHS)
    batch_size: int = Field(default=64, ge=4)
    optimizer: ContrastiveOptimization = ContrastiveOptimization()
    augment: ContrastiveAugmentation = ContrastiveAugmentation()

    pretrains = True

    @property
    def reads(self) -> set[str]:
        return {"unlabeled"} if self.images == "unlabeled" else set()

    def plan_once(self, name: str, planner: Planner) -> None:
        split, whole = planner.data.split, override(planner.config.network, self.network, f"stages.{name}.network")
        labelled = replace(split, images=split.images.with_one_label())
        train, val = (
            labelled.part(part).single_images(planner.config.data.slices_per_scan)[0] for part in ("train", "val")
        )
        images = train if self.images == "train" else planner.data.unlabeled
        if images is None:
            return
        backbone = self.backbone or whole.backbones[0]
        checkpoint = dict(zip(whole.names, whole.checkpoints, strict=True)).get(str(backbone))
        network = NetworkSettings(
            backbones=[backbone],
            pretrained=whole.pretrained,
            checkpoint=checkpoint,
            view=whole.view,
            blocks=whole.blocks,
            **whole.tuning,
        )
        planner.pretrain(name, self, network, {"train": images, "val": val}, labelled.images.classes)

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        # The validation set is only monitored. Leaving it out of the key lets all folds share one unlabelled stage.
        unwatched = {"data": {"train": step.parts["train"].fingerprint("label")}, "classes": None}
        return super().key_parts(step, precision) | unwatched

    def module(self, step: Step, network: Network, optimization: Optimization) -> MoCo:
        torch.manual_seed(step.seed)  # the projector's weights
        return MoCo(network.backbones[0], self, optimization)  # type: ignore[arg-type]
