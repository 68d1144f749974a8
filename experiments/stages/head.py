"""The stage that fits a classical head on a network's features."""

from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import safetensors.numpy
from pydantic import Field, NonNegativeInt

from chestlab.datamodules.loading.augment import Augmentation
from chestlab.datamodules.loading.balance import Strata
from chestlab.errors import ChestlabError
from chestlab.experiments.model.head_fitting import HeadData
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.features import Features, read_features
from chestlab.experiments.stages.planning import NodePlanner
from chestlab.experiments.stages.pooling import PoolingStage
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Step
from chestlab.heads.pipeline import HeadSettings, Layer
from chestlab.lightning_modules import Network
from chestlab.lightning_modules.networks.pooling import learns
from chestlab.settings import Listed
from chestlab.storage import write_file
from chestlab.terminal import say

_FILE = "head.safetensors"


class HeadStage(Stage, HeadSettings):
    """Fits a classical head, such as an ELM or a linear model, on the frozen features of the network."""

    kind: Literal["head"]
    only: Annotated[list[str], Listed] | None = Field(
        default=None, description="The nodes of the class tree that get a head; by default all"
    )
    nodes: dict[str, dict[str, Any]] = Field(default={}, description="Changes to this stage for single nodes")
    copies: NonNegativeInt = Field(
        default=0, le=100, description="The number of augmented copies of each training image, made by `augment`"
    )
    augment: Augmentation = Augmentation()

    order = 1
    decides = True
    learns_labels = True
    unkeyed = Stage.unkeyed | {"copies", "augment"}  # they are already in the key of the features step

    def plan_node(self, name: str, planner: NodePlanner) -> None:
        stage = planner.for_this_node(name, self, self.nodes, self.only or [])
        if stage.only is not None and planner.node.name not in stage.only:
            return
        if planner.last is None:  # layers that no stage trains would be random
            planner.network = planner.network.model_copy(update={"squeeze_excite": False, "hidden": [], "head": None})
            if learns(planner.network.pooling):
                planner.add("pooling", PoolingStage(mirror=planner.config.evaluation.mirror))
        if planner.images.level == "scan":  # there may be too few scans for the recipe's number of components
            stage = stage.model_copy(
                update={"components": min(stage.components, max(1, len(planner.parts["train"]) // 2))}
            )
        variation = stage.augment if stage.copies else None
        planner.add(
            "features", Features(mirror=planner.config.evaluation.mirror, copies=stage.copies, variation=variation)
        )
        planner.add(name, stage)

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        return {"scaler": "floored"} if self.reducer == "none" else {}  # the other heads are as in format 1

    def check(self, step: Step, network: Network) -> None:
        images = len(step.parts["train"])
        if self.reducer != "none" and self.components > min(network.num_features, images):
            raise ChestlabError(
                f"Stage {step.name} asks for {self.components} components, but there are only "
                f"{network.num_features} features and {images} training images."
            )
        step.target.check_head(self)

    def run(self, step: Step, context: Context) -> dict[str, Any]:
        return context.cluster.on_leader(lambda: self._fit(step, context))

    def head(self, step: Step, context: Context) -> list[Layer]:
        def read() -> list[Layer]:
            arrays = safetensors.numpy.load_file(context.folder.stage(step.name) / _FILE)
            activations = context.folder.done(step.name)["activations"]
            return [Layer(arrays[f"{i}.weights"], arrays[f"{i}.bias"], name) for i, name in enumerate(activations)]

        return context.cluster.on_leader(read)

    def _fit(self, step: Step, context: Context) -> dict[str, Any]:
        features = {part: values.astype(np.float64) for part, values in read_features(step.inputs[0], context).items()}
        labels = {part: step.target.encode(one.rows["label"]) for part, one in step.parts.items()}
        labels["train"] = np.concatenate([labels["train"]] * (1 + self.copies))
        strata = step.strata and Strata(*(None if one is None else self._with_copies(one) for one in step.strata))
        groups = self._with_copies(step.parts["train"].rows["group"])
        data = HeadData(self, step.seed, features, labels, groups, step.config.balance, strata)
        layers, score = step.target.fit_head(data)
        say(f"  {step.target.monitor.name} {score:.3f}")

        arrays = {
            f"{number}.{name}": np.ascontiguousarray(getattr(layer, name))
            for number, layer in enumerate(layers)
            for name in ("weights", "bias")
        }
        write_file(context.folder.stage(step.name) / _FILE, safetensors.numpy.save(arrays))
        return {step.target.monitor.name: score, "activations": [layer.activation for layer in layers]}

    def _with_copies(self, column: pd.Series) -> pd.Series:
        return pd.concat([column] * (1 + self.copies), ignore_index=True)
