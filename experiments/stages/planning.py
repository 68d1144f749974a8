"""The planners, through which a stage adds its steps to a plan."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError, did_you_mean
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.config.overriding import override
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.data.run_data import RunData
from chestlab.experiments.model.target import Target
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Lungs, Step
from chestlab.lightning_modules.class_tree import Node
from chestlab.lightning_modules.networks.lung_view import Framing

S = TypeVar("S", bound=Stage)


@dataclass
class Planner:
    """Collects the steps of a run. `Stage.plan_once` receives it.

    Attributes:
        config: The run's settings.
        data: The images and their split.
        target: What the model predicts.
        precision: The training precision.
        done: The done.json of each step that has finished already, by the step's name.
        legacy: Whether networks are built as in an older format; see `migrations.has_legacy_networks`.
        steps: The steps that have been added so far.
    """

    config: RunConfig
    data: RunData
    target: Target
    precision: str
    done: Mapping[str, dict[str, Any]]
    legacy: bool = False
    steps: list[Step] = field(default_factory=list)
    _latest: dict[str, Step] = field(default_factory=dict)  # the step that last pretrained each backbone
    _lungs: Lungs | None = None

    def find_lungs(self, name: str, stage: Stage, parts: dict[str, ImageSet], framing: Framing) -> None:
        """Add a segmenter's step, as `add` does. All later steps get their images cropped as `framing` says."""
        self._lungs = Lungs(self.add(name, stage, NetworkSettings(), parts, []), framing)

    def pretrain(
        self, name: str, stage: Stage, network: NetworkSettings, parts: dict[str, ImageSet], classes: list[str]
    ) -> None:
        """Add a pretraining step, as `add` does. In later steps, backbones of the same names start from its weights."""
        self._latest |= dict.fromkeys(network.names, self.add(name, stage, network, parts, classes))

    def add(
        self,
        name: str,
        stage: Stage,
        network: NetworkSettings,
        parts: dict[str, ImageSet],
        classes: list[str],
        source: Step | None = None,
    ) -> Step:
        """Add a step, and return it.

        Args:
            name: The name of the step and of its folder.
            stage: The stage that runs it.
            network: The settings of its network.
            parts: Its images, by split.
            classes: The names of its network's outputs.
            source: The step whose output it continues from.
        """
        starts = {} if source else {one: self._latest[one] for one in network.names if one in self._latest}
        done = self.done.get(name, {})
        step = Step(
            name, stage, self.config, self.precision, network, parts, classes, starts, source, done, self._lungs
        )
        self.steps.append(replace(step, legacy=self.legacy, probe=self.data.probe))
        return self.steps[-1]


class NodePlanner:
    """Collects the chain of steps for one `node` of the class tree. `Stage.plan_node` receives it.

    Attributes:
        network: The settings of the node's network. A stage may replace them before it adds a step.
        images: All images of the run.
        parts: The node's training and validation images, labelled with its choices.
        last: The step that was added last, if any.
    """

    def __init__(self, planner: Planner, node: Node) -> None:
        self._planner, self.node = planner, node
        self.config, self.network = planner.config, planner.config.network
        self.images = planner.data.split.images
        pooling = (self.network.pooling or "attention") if self.images.level == "scan" else None
        self.network = self.network.model_copy(update={"pooling": pooling})
        self.last: Step | None = None
        self.parts = {part: planner.target.beneath(node, planner.data.split.part(part)) for part in ("train", "val")}

    def add(self, name: str, stage: Stage) -> None:
        """Add a step of `stage` after the last one.

        If the tree has several nodes, the node's name is added to `name`.
        """
        is_flat = len(self._planner.target.tree.decisions) == 1
        name += "" if is_flat else "." + re.sub(r"[^\w-]", "_", self.node.name)
        self.last = self._planner.add(name, stage, self.network, self.parts, self.node.choices, self.last)

    def for_this_node(self, name: str, stage: S, changes: Mapping[str, Any], also_named: Sequence[str] = ()) -> S:
        """Return a stage with this node's changes applied.

        Args:
            name: The stage's name in the recipe.
            stage: The stage as the recipe gives it.
            changes: Changes to the stage's settings, by the name of a node.
            also_named: Further names of nodes in the stage's settings, which are only checked.

        Raises:
            ChestlabError: If a name is not a node of the tree, or a change is invalid.
        """
        known = [node.name for node in self._planner.target.tree.decisions]
        for node in [*changes, *also_named]:
            if node not in known:
                raise ChestlabError(
                    f"stages.{name} names the node '{node}', but the tree has {', '.join(known)}."
                    + did_you_mean(node, known)
                )
        return override(stage, changes.get(self.node.name, {}), f"stages.{name}.nodes.{self.node.name}")
