"""The stage that `--lungs` adds, which trains a lung segmenter or copies that of an earlier run."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from pytorch_lightning import LightningModule
from torch import nn

from chestlab.datamodules.downloads.store import set_around
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.masks.batches import MaskDataModule, Pairs
from chestlab.datamodules.masks.pairs import (
    Modality,
    is_by_rule,
    is_ct,
    labelled_by_masks,
    load_for_masks,
    read_pairs,
    those_with_masks,
    with_masks,
)
from chestlab.datamodules.masks.rule import RULE_SIZE
from chestlab.datamodules.splits.settings import SplitSettings
from chestlab.datamodules.splits.splitting import divide_images
from chestlab.errors import ChestlabError, DataChangedError
from chestlab.experiments.data.run_data import without_held_out
from chestlab.experiments.model.batching import BATCH_SIZE, as_input
from chestlab.experiments.model.card import SegmenterSize, has_card
from chestlab.experiments.model.features import weights_digest
from chestlab.experiments.model.stored_segmenter import stored_finder
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.kept_segmenters import keep, take_kept
from chestlab.experiments.stages.planning import Planner
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.training import MAX_EPOCHS, FittingStage
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules import Optimization
from chestlab.lightning_modules.networks.lung_finder import LungFinder, area_and_doubt
from chestlab.lightning_modules.networks.lung_view import Framing
from chestlab.lightning_modules.networks.transfer import save_weights
from chestlab.lightning_modules.segmenter import Segmenter
from chestlab.storage import fingerprint
from chestlab.terminal import say

_MOST = {"train": 4000, "val": 400}
# How many files to read from a downloaded set, so that `_MOST` remain after splitting and removing duplicates.
# Any other set is read whole: only some of its images may have masks, and stored runs chose among all of them.
_DRAWN = {"train": 4400, "val": 440, "test": 40, "": 7000}
_FEWEST_MASKS, _TRIED = 5, 300
_ADVICE = "Give --mask-data with a set that has masks or with a run of `lungs`, or else --lungs off."


class SegmenterOptimization(Optimization):
    """The optimizer settings, with defaults that suit the segmenter."""

    lr: float = Field(default=6e-3, gt=0)
    reference_batch: PositiveInt = 16
    weight_decay: float = Field(default=0.02, ge=0)


class SegmenterStage(FittingStage):
    """Trains a lung segmenter on masks. For CT without masks, a threshold rule provides them."""

    kind: Literal["segmenter"]
    epochs: PositiveInt = Field(default=20, le=MAX_EPOCHS)
    steps: PositiveInt = Field(
        default=100, le=100_000, description="The number of steps in a segmenter's epoch, however many masks there are"
    )
    batch_size: int = Field(default=16, ge=2, le=4096)
    optimizer: SegmenterOptimization = SegmenterOptimization()
    size: SegmenterSize = Field(
        default=128, description="The width and height of the segmenter's input, a multiple of 32"
    )
    modality: Modality = Field(
        default="auto", description="CT or X-ray. `auto` uses the files' metadata, or else the images' appearance"
    )
    standardise: bool = Field(default=False, description="Give the lungs the same mean and spread in every image")

    version = 2
    uses_network = False
    unkeyed = {"standardise"}

    @property
    def reads(self) -> set[str]:
        return {"masks"}

    def plan_once(self, name: str, planner: Planner) -> None:
        config, source = planner.config, planner.config.data.masks
        own = {part: planner.data.split.part(part).single_images(config.data.slices_per_scan)[0] for part in _MOST}
        mode: Literal["crop", "mask"] = "crop" if config.lungs == "crop" else "mask"
        framing = Framing(mode=mode, standardise=self.standardise, size=config.data.image_size)
        if source and (has_card(source) or (source / "run.json").is_file()):
            weights = planner.data.snapshot.once(
                ["segmenter", str(source)], lambda: weights_digest(stored_finder(source))
            )
            borrowed = BorrowedSegmenter(run_path=source, weights=weights)
            planner.find_lungs(name, borrowed, {"train": own["train"].where(np.zeros(len(own["train"])))}, framing)
            return
        parts = self._of_mask_data(source, planner) if source else own
        stage = self.model_copy(update={"modality": "ct" if is_ct(parts["train"], self.modality) else "xray"})
        parts = {
            part: labelled_by_masks(
                one if "mask" in one.rows else with_masks(one, stage.modality, _ADVICE), _MOST[part]
            )
            for part, one in parts.items()
        }
        if is_by_rule(parts["train"]):
            planner.data.notices.append("The CT has no lung masks, so a threshold rule teaches the segmenter.")
        planner.find_lungs(name, stage, parts, framing)

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        return super().key_parts(step, precision) | {"network": None}

    def inputs_hash(self, step: Step) -> str:
        return fingerprint([part.fingerprint("label") for part in step.parts.values()])

    def check_data(self, step: Step) -> None:
        super().check_data(step)
        tried = {
            part: one.where(np.arange(len(one)) % (len(one) // _TRIED + 1) == 0) for part, one in step.parts.items()
        }
        # Every mask file is checked, but the threshold rule is slow and is only tried on a sample.
        self._pairs(tried if is_by_rule(step.parts["train"]) else step.parts)

    def run(self, step: Step, context: Context) -> dict[str, Any]:
        """Train the segmenter. One that learns from `data.masks` is cached, because many runs can use it."""
        if not step.config.data.masks:
            return super().run(step, context)
        cache, weights = step.parts["train"].cache, context.folder.stage(step.name) / WEIGHTS
        if context.cluster.on_leader(lambda: take_kept(cache, step.key, self.size, weights)):
            say("  Taken from the cache, as an earlier run trained it on the same masks.")
            return {"size": self.size, "reused": True}
        facts = super().run(step, context)
        context.cluster.on_leader(lambda: keep(cache, step.key, weights))
        return facts

    def network_to_train(self, step: Step, context: Context) -> nn.Module:
        torch.manual_seed(step.seed)
        return LungFinder(self.size)

    def data(self, step: Step, context: Context) -> MaskDataModule:
        train, val = context.cluster.everywhere(lambda: self._pairs(step.parts))
        say(f"  {len(train[0])} of them have a mask to learn from")
        options: dict[str, Any] = {"batch_size": self.batch_size, "steps": self.steps, "seed": step.seed}
        return MaskDataModule(train, val, is_ct=self.modality == "ct", **options)

    def module(self, step: Step, network: Any, optimization: Optimization) -> LightningModule:
        return Segmenter(network, optimization)

    @torch.no_grad()
    def conclude(self, network: Any, data: Any) -> dict[str, Any]:
        with_lungs = np.concatenate([images[masks.any(axis=(1, 2))] for images, masks in (data.val, data.train)])[:1000]
        batches = as_input(with_lungs, torch.device("cpu")).split(BATCH_SIZE)
        network.learn_limits(*area_and_doubt(torch.cat(list(map(network.cpu().eval(), batches)))))
        return {"size": self.size}

    def _of_mask_data(self, path: Path, planner: Planner) -> dict[str, ImageSet]:
        config, notices, snapshot = planner.config, planner.data.notices, planner.data.snapshot
        preprocessing = config.data.preprocessing.model_copy(update={"image_size": max(self.size, RULE_SIZE)})
        selection, most = config.data.selection.for_other_sets(), _DRAWN if set_around(path) else None
        images = load_for_masks(path, selection, preprocessing, config.data.cache, snapshot, most)
        images = those_with_masks(
            images, self.modality, "--mask-data is a set with masks, or a run that holds a segmenter."
        )
        split = divide_images(images, SplitSettings(), config.seed, snapshot.groups(images))
        notices += [f"Set of masks: {notice}" for notice in images.table.notices + images.notices]
        planner.data.skipped.extend(images.skipped)
        kept = without_held_out(split.part(*_MOST), planner.data.split, "set of masks", notices, snapshot)
        return {part: kept.where(kept.rows["split"] == part) for part in _MOST}

    def _pairs(self, parts: dict[str, ImageSet]) -> tuple[Pairs, Pairs]:
        train, val = (read_pairs(parts[part], self.size) for part in _MOST)
        if (count := train[1].any(axis=(1, 2)).sum()) < _FEWEST_MASKS:
            origin = "could be made by the threshold rule" if is_by_rule(parts["train"]) else "were found"
            raise ChestlabError(
                f"A segmenter needs at least {_FEWEST_MASKS} training images with lungs in their masks, and {count} "
                f"{origin} for {parts['train'].table.name}. {_ADVICE}"
            )
        return train, val if len(val[0]) else train


class BorrowedSegmenter(Stage):
    """Copies the segmenter of the run at `run_path` instead of training one."""

    kind: str = "borrowed_segmenter"
    run_path: Path
    weights: str  # the hash of the segmenter's weights when the step was planned

    uses_network = False
    unkeyed = {"run_path"}

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        return dict.fromkeys(["network", "preprocessing", "seed"])

    def inputs_hash(self, step: Step) -> str:
        return self.weights

    def run(self, step: Step, context: Context) -> dict[str, Any]:
        def copy() -> dict[str, Any]:
            finder = stored_finder(self.run_path)
            if weights_digest(finder) != self.weights:
                raise DataChangedError.of([self.run_path])
            save_weights(context.folder.stage(step.name) / WEIGHTS, finder)
            return {"size": finder.size}

        return context.cluster.on_leader(copy)
