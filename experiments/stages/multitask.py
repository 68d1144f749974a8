"""The stage that pretrains a backbone on each set's own labels."""

from typing import Annotated, Any, Literal, cast

import numpy as np
import pandas as pd
import torch
from pydantic import Field, PositiveInt
from torch import nn

from chestlab.datamodules.batch import Task
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.pretraining.batches import MultiTaskDataModule
from chestlab.datamodules.pretraining.tasks import encode_labels, find_tasks
from chestlab.errors import ChestlabError
from chestlab.experiments.config.overriding import override
from chestlab.experiments.model.framing import framed
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.lesions import lesions_hash, read_lesions
from chestlab.experiments.stages.planning import Planner
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import view_of
from chestlab.experiments.stages.training import MAX_EPOCHS, TrainingStage
from chestlab.experiments.stages.weights import starting_network
from chestlab.lightning_modules import Backbone, Network, Optimization
from chestlab.lightning_modules.multitask import MultiTask, task_outputs
from chestlab.settings import Listed
from chestlab.storage import fingerprint
from chestlab.terminal import say

_MOST_VALIDATED = 10_000  # a limit, because every rank gathers all validation outputs after each epoch


class MultiTaskStage(TrainingStage):
    """Pretrains a backbone on several sets at once, with a separate output for the labels of each set."""

    kind: Literal["multitask"]
    epochs: PositiveInt = Field(default=10, le=MAX_EPOCHS)
    columns: Annotated[list[str], Listed] = Field(
        default=[], description="Further columns of the manifests to predict, such as age or sex"
    )
    lesions: bool = Field(default=True, description="Also learn to mark lesions, where a set has masks of them")
    keep_patches: float = Field(
        default=1, gt=0, le=1, description="The share of a timm ViT's patches that a step keeps; black ones go first"
    )

    pretrains = True
    learns_labels = True
    frames_itself = True  # it needs the whole images to crop their lesion masks

    def plan_once(self, name: str, planner: Planner) -> None:
        if planner.config.product != "backbone":
            raise ChestlabError(
                f"Stage {name} is of kind multitask, which cannot be followed by a classifier or a head in one run. "
                "Run `pretrain`, and give its folder to this recipe as --network.checkpoint."
            )
        split, config = planner.data.split, planner.config
        tasks = find_tasks(split.part("train"), self.columns, config.balance)
        if not tasks:
            return
        train, val = (_with_a_label(split.part(part), tasks) for part in ("train", "val"))
        val = val.where(np.random.default_rng(0).permutation(len(val)) < _MOST_VALIDATED)
        labelled = split.part("train").set_names[split.part("train").rows["label"] != ""]
        if idle := sorted(set(labelled) - set(train.set_names)):
            planner.data.notices.append(f"Not used by stage {name}, as it has only one class: {', '.join(idle)}.")
        network = override(config.network, self.network, f"stages.{name}.network")
        plain = {"hidden": [], "squeeze_excite": False, "head": None, "pooling": None, "lesion_output": False}
        planner.pretrain(name, self, network.model_copy(update=plain), {"train": train, "val": val}, [])

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        tasks = [task.model_dump() for task in self.tasks(step)]
        return super().key_parts(step, precision) | {"tasks": tasks, "labels": self.inputs_hash(step)}

    def inputs_hash(self, step: Step) -> str:
        train = step.parts["train"]
        labels = pd.util.hash_pandas_object(pd.DataFrame(encode_labels(train, self.tasks(step))))
        return fingerprint([labels.tolist(), self.lesions and lesions_hash(train)])

    def tasks(self, step: Step) -> list[Task]:
        """Return what the step learns, in the order of its outputs."""
        return find_tasks(step.parts["train"], self.columns, step.config.balance)

    def network_to_train(self, step: Step, context: Context) -> nn.Module:
        network = starting_network(step, context)
        torch.manual_seed(step.seed)
        network.output = task_outputs(network.num_features, self.tasks(step))
        if self._learns_lesions(step):
            cast(Backbone, network.backbones[0]).add_lesion_output()
        return network

    def data(self, step: Step, context: Context) -> MultiTaskDataModule:
        view, cluster, tasks = view_of(step, context), context.cluster, self.tasks(step)
        lesions: dict[str, np.ndarray] = {}
        if self._learns_lesions(step):
            for part in step.parts.values():
                lesions |= cluster.on_leader(lambda part=part: read_lesions(part, view, cluster.device))  # type: ignore[misc]
        for task in tasks:
            say(f"  {task.name}: {'a number' if task.kind == 'number' else ', '.join(task.outputs)}")
        if lesions:
            say(f"  lesions: {sum(mask.any() for mask in lesions.values())} masks")
        return MultiTaskDataModule(
            {name: framed(view, one, cluster).images if view else one for name, one in step.parts.items() if len(one)},
            tasks,
            lesions,
            keeps_black=step.config.lungs == "mask",
            batch_size=self.batch_size,
            val_batch_size=3 * self.batch_size,
            augmentation=self.augment,
            balance_sites=step.balances_sites,
            seed=step.seed,
        )

    def module(self, step: Step, network: Network, optimization: Optimization) -> MultiTask:
        # Whole images have no black patches to spare.
        keep_patches = self.keep_patches if step.config.lungs == "mask" else 1
        return MultiTask(network, self.tasks(step), optimization, keep_patches)

    def _learns_lesions(self, step: Step) -> bool:
        return self.lesions and lesions_hash(step.parts["train"]) is not None


def _with_a_label(images: ImageSet, tasks: list[Task]) -> ImageSet:
    return images.where(~np.isnan(encode_labels(images, tasks)).all(axis=1))
