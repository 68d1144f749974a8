"""The base of every kind of stage."""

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
    """A stage's settings are its fields. A subclass that declares `kind: Literal["name"]` can be used by that name."""

    kind: str

    version: ClassVar[int] = 1  # raise it when the code gives other results, so that old ones are not reused
    order: ClassVar[int] = 0  # within a node of the tree; equals go in the recipe's order
    decides: ClassVar[bool] = False  # a model can end with it
    pretrains: ClassVar[bool] = False  # a run can end with it, and then makes a backbone
    learns_labels: ClassVar[bool] = False
    uses_network: ClassVar[bool] = True  # the one of the run's settings
    frames_itself: ClassVar[bool] = False  # with `lungs`, it is given whole pictures all the same
    leaves_network: ClassVar[bool] = False  # its folder gets the whole network, for the steps that follow
    leaves_weights: ClassVar[bool] = True  # and not, say, features of the data
    unkeyed: ClassVar[set[str]] = {"network", "nodes", "only"}  # planning has already applied these

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        declared = cls.model_fields["kind"].annotation
        if "kind" in cls.__annotations__ and get_origin(declared) is Literal:
            _KINDS[get_args(declared)[0]] = cls

    @property
    def reads(self) -> set[str]:
        """Which of `data.unlabeled`, `data.pretrain` and `data.masks`."""
        return set()

    def plan_once(self, name: str, planner: "Planner") -> None:
        """Add the steps that come before the tree's nodes."""

    def plan_node(self, name: str, planner: "NodePlanner") -> None:
        """Add the steps for one node of the tree."""

    def key_parts(self, step: "Step", precision: str) -> dict[str, Any]:
        """Additions and changes to what `Step.key` hashes."""
        return {}

    def inputs_hash(self, step: "Step") -> str | None:
        """Of the files that it reads besides the run's own. If they change, the run is another one."""
        return None

    def check(self, step: "Step", network: "Network") -> None:
        """Refuse now what would fail after other stages have trained."""

    def check_data(self, step: "Step") -> None:
        """Likewise, without a network."""

    def run(self, step: "Step", context: "Context") -> dict[str, Any]:
        """Fill `context.folder.stage(step.name)`, and return facts for its done.json. All ranks call this."""
        raise NotImplementedError

    def head(self, step: "Step", context: "Context") -> list["Layer"]:
        """Where a node ends in this stage: the layers that decide in place of the network's output."""
        return []


def known_kinds() -> dict[str, type[Stage]]:
    """Return each kind of stage by its name. The built-in ones register themselves as they are imported."""
    for module in pkgutil.iter_modules(import_module(_BUILT_IN).__path__):
        import_module(f"{_BUILT_IN}.{module.name}")
    return _KINDS


def stage_class(kind: str) -> type[Stage] | None:
    """`kind` may be the path of a user's class."""
    found = Component(class_path=kind).load() if "." in kind or ":" in kind else known_kinds().get(kind)
    return found if isinstance(found, type) and issubclass(found, Stage) else None
