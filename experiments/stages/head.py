"""The stage that fits a classical head on a network's features."""

from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
import safetensors.numpy
from pydantic import Field, NonNegativeInt
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.validation import has_fit_parameter

from chestlab.datamodules.loading.augment import Augmentation
from chestlab.datamodules.loading.balance import Strata, equalising_weights
from chestlab.datamodules.loading.batches import labels_of
from chestlab.datamodules.site_classes import sites_of
from chestlab.errors import ChestlabError
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.features import Features, read_features
from chestlab.experiments.stages.planning import NodePlanner
from chestlab.experiments.stages.pooling import PoolingStage
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Step
from chestlab.heads.pipeline import HeadSettings, Layer, as_layers, build_head, check_storable, side_by_side
from chestlab.lightning_modules import Network
from chestlab.lightning_modules.networks.pooling import learns
from chestlab.settings import Listed
from chestlab.storage import write_file
from chestlab.terminal import say

_FILE = "head.safetensors"
_ByPart = dict[str, np.ndarray]


class HeadStage(Stage, HeadSettings):
    kind: Literal["head"]
    only: Annotated[list[str], Listed] | None = Field(default=None, description="The nodes that get a head, or all")
    nodes: dict[str, dict[str, Any]] = Field(default={}, description="Changes to this stage for single nodes")
    copies: NonNegativeInt = Field(default=0, le=100, description="Of each training picture, varied by `augment`")
    augment: Augmentation = Augmentation()

    order = 1
    decides = True
    learns_labels = True
    unkeyed = Stage.unkeyed | {"copies", "augment"}  # which are in the key of its features

    def plan_node(self, name: str, planner: NodePlanner) -> None:
        stage = planner.for_this_node(name, self, self.nodes, self.only or [])
        if stage.only is not None and planner.node.name not in stage.only:
            return
        if planner.last is None:  # layers that no stage trains would be random
            planner.network = planner.network.model_copy(update={"squeeze_excite": False, "hidden": [], "head": None})
            if learns(planner.network.pooling):
                planner.add("pooling", PoolingStage(mirror=planner.config.evaluation.mirror))
        if planner.images.level == "scan":  # a recipe's number is meant for many pictures, and scans are few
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
        check_storable(self, len(step.classes))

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
        target = {part: labels_of(one, step.classes).numpy() for part, one in step.parts.items()}
        target["train"] = np.concatenate([target["train"]] * (1 + self.copies))
        if step.parts["train"].table.findings:
            fitted = [
                self._fit_finding(step, features, {p: t[:, n] for p, t in target.items()})
                for n in range(len(step.classes))
            ]
            layers = side_by_side([one and one[0] for one in fitted])
            score = float(np.mean([one[1] for one in fitted if one and not np.isnan(one[1])] or 0.5))
        else:
            equal = step.strata and Strata(self._with_copies(step.strata.classes), self._sites(step))
            layers, score = self._fit_one(step, features, target, equal)
        say(f"  val/balanced_accuracy {score:.3f}")

        arrays = {
            f"{number}.{name}": np.ascontiguousarray(getattr(layer, name))
            for number, layer in enumerate(layers)
            for name in ("weights", "bias")
        }
        write_file(context.folder.stage(step.name) / _FILE, safetensors.numpy.save(arrays))
        return {"val/balanced_accuracy": score, "activations": [layer.activation for layer in layers]}

    def _fit_finding(self, step: Step, features: _ByPart, target: _ByPart) -> tuple[list[Layer], float] | None:
        """On the pictures whose truth is known. None if training has too few with the finding, or without."""
        sites, known = self._sites(step), target["train"] >= 0
        features, target = ({part: one[part][target[part] >= 0] for part in one} for one in (features, target))
        if np.bincount(target["train"], minlength=2).min() < 2 or len(target["train"]) < self.components:
            return None
        if sites is None and not step.config.balance:
            return self._fit_one(step, features, target, None)
        classes = pd.Series(target["train"] if step.config.balance else np.zeros(known.sum()))
        return self._fit_one(step, features, target, Strata(classes, None if sites is None else sites[known]))

    def _sites(self, step: Step) -> pd.Series | None:
        """Of each row of training features, if sites are to weigh the same."""
        return self._with_copies(sites_of(step.parts["train"].rows)) if step.balances_sites else None

    def _with_copies(self, column: pd.Series) -> pd.Series:
        return pd.concat([column] * (1 + self.copies), ignore_index=True)

    def _fit_one(
        self, step: Step, features: _ByPart, target: _ByPart, equal: Strata | None
    ) -> tuple[list[Layer], float]:
        """`equal` has the classes and sites that are to weigh the same."""
        head, options = build_head(self, step.seed), {}
        if (
            equal
            and (equal.sites is not None or not self.class_weight)
            and has_fit_parameter(head[-1], "sample_weight")
        ):
            weights = equalising_weights(*equal)
            if self.class_weight:  # the head weighs the classes itself
                weights = weights / equalising_weights(equal.classes)
            options[f"{head.steps[-1][0]}__sample_weight"] = weights
        head.fit(features["train"], target["train"], **options)
        can_score = len(set(target["val"])) > 1
        score = balanced_accuracy_score(target["val"], head.predict(features["val"])) if can_score else np.nan
        return as_layers(head), float(score)
