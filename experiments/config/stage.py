"""The base class of all stages, and the lookup of a stage class by its `kind`."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args, get_origin

from chestlab.component import Component
from chestlab.settings import Settings

if TYPE_CHECKING:
    from chestlab.experiments.stages.context import Context
    from chestlab.experiments.stages.planning import NodePlanner, Planner
    from chestlab.experiments.stages.step import Step
    from chestlab.heads.pipeline import Layer
    from chestlab.lightning_modules import Network

_BUILT_IN = "chestlab.experiments.stages"
_KINDS: dict[str, type["Stage"]] = {}


class Stage(Settings):
    """One kind of work in a recipe, such as pretraining or fine-tuning. Its pydantic fields are its settings.

    A stage adds steps to the plan in `plan_once` or `plan_node`, and `run` is then called for each step. Every step has
    a folder under `stages/`, and a key: a hash of all that determines its output, by which it is resumed and reused. A
    recipe names a subclass by its import path, or by `"name"` if it declares `kind: Literal["name"]`.

    Attributes:
        kind: The name or import path by which the recipe chooses this class.
        version: Increase it when the code starts to give different results, so that old ones are not reused.
        order: The position among the stages of one node of the class tree. Ties keep the recipe's order.
        decides: Whether the stage can be the last of a model, and make its predictions.
        pretrains: Whether a run can end with the stage, and so produce a pretrained backbone.
        learns_labels: Whether the stage learns from labels.
        uses_network: Whether the stage works on the network that the run's settings describe.
        frames_itself: Whether the stage gets whole images even with `lungs`, and crops them itself.
        leaves_network: Whether the stage saves the whole network, for the following steps to start from.
        leaves_weights: Whether the stage's output is weights, as opposed to data such as features.
        unkeyed: The fields that are left out of the step's key.

    Example:
        ```python
        class Prune(Stage):
            below: float = 0.01
            leaves_network = True

            def plan_node(self, name, planner):
                planner.add(name, self)

            def run(self, step, context):
                network = starting_network(step, context)
                for weight in network.parameters():
                    weight.data[weight.abs() < self.below] = 0
                file = context.folder.stage(step.name) / WEIGHTS
                context.cluster.on_leader(lambda: save_weights(file, network))
                return {}
        ```
    """

    kind: str

    version: ClassVar[int] = 1
    order: ClassVar[int] = 0
    decides: ClassVar[bool] = False
    pretrains: ClassVar[bool] = False
    learns_labels: ClassVar[bool] = False
    uses_network: ClassVar[bool] = True
    frames_itself: ClassVar[bool] = False
    leaves_network: ClassVar[bool] = False
    leaves_weights: ClassVar[bool] = True
    unkeyed: ClassVar[set[str]] = {"network", "nodes", "only"}  # planning has already applied these

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        declared = cls.model_fields["kind"].annotation
        if "kind" in cls.__annotations__ and get_origin(declared) is Literal:
            _KINDS[get_args(declared)[0]] = cls

    @property
    def reads(self) -> set[str]:
        """The further data that the stage reads: any of `"unlabeled"`, `"pretrain"` and `"masks"`."""
        return set()

    def plan_once(self, name: str, planner: "Planner") -> None:
        """Add the steps that run once, before those of the class tree's nodes.

        Args:
            name: The stage's name in the recipe.
            planner: Takes the steps, and gives access to the run's settings and data.
        """

    def plan_node(self, name: str, planner: "NodePlanner") -> None:
        """Add the steps for one node of the class tree. Without a hierarchy there is a single node.

        Args:
            name: The stage's name in the recipe.
            planner: Takes the steps, and gives access to the node and its images.
        """

    def key_parts(self, step: "Step", precision: str) -> dict[str, Any]:
        """Return the entries to add to, or replace in, what is hashed for the key of `step`.

        Args:
            step: The planned step.
            precision: The training precision, such as `"32-true"`.
        """
        return {}

    def inputs_hash(self, step: "Step") -> str | None:
        """Return a hash of any files that `step` reads besides the run's data, or None if there are none.

        If the hash changes, the run counts as a different one and is not resumed.
        """
        return None

    def check(self, step: "Step", network: "Network") -> None:
        """Check, before any stage has trained, that `step` can work with `network`.

        Raises:
            ChestlabError: If the step would fail.
        """

    def check_data(self, step: "Step") -> None:
        """Check, before any stage has trained, that `step` can work with its data.

        Raises:
            ChestlabError: If the step would fail.
        """

    def run(self, step: "Step", context: "Context") -> dict[str, Any]:
        """Do the work of a step, and write its output to `context.folder.stage(step.name)`. Every rank calls this.

        Args:
            step: The planned step, with its images and settings.
            context: The run folder, the ranks and the tracker.

        Returns:
            Values to record in the step's done.json.
        """
        raise NotImplementedError

    def head(self, step: "Step", context: "Context") -> list["Layer"]:
        """Return the layers that replace the network's output layer, if a node ends with `step`.

        Args:
            step: The finished step.
            context: Gives access to the step's folder.

        Returns:
            The layers in order, or an empty list to keep the network's own output.
        """
        return []


def known_kinds() -> dict[str, type[Stage]]:
    """Return each kind of stage by its name. The built-in ones register themselves as they are imported."""
    for module in pkgutil.iter_modules(import_module(_BUILT_IN).__path__):
        import_module(f"{_BUILT_IN}.{module.name}")
    return _KINDS


def stage_class(kind: str) -> type[Stage] | None:
    """Return the stage class that `kind` names, by its short name or import path, or None if there is none.

    Raises:
        ChestlabError: If an import path cannot be imported.
    """
    found = Component(class_path=kind).load() if "." in kind or ":" in kind else known_kinds().get(kind)
    return found if isinstance(found, type) and issubclass(found, Stage) else None
