"""The stages that train a network on labels: those of a second set, or those of a node of the class tree."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from pytorch_lightning import LightningModule

from chestlab import lightning_modules
from chestlab.experiments.config.overriding import override
from chestlab.experiments.stages.planning import NodePlanner, Planner
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.training import TrainingStage
from chestlab.experiments.training.keeping import Keep, Keeper
from chestlab.lightning_modules import Network, Optimization

_STEPS_BETWEEN_VALIDATIONS, _FEWEST_VALIDATIONS = 15, 16


class SupervisedStage(TrainingStage):
    """The base of the stages that train on labels, and choose their weights on the validation split."""

    penalty: NonNegativeFloat = Field(default=0, description="λ of the penalised cross-entropy; 0 is the plain one")
    keep: Keep = Field(
        default="best",
        description="Which weights to keep: the best epoch's by validation balanced accuracy or error, the last "
        "epoch's, or the average over the second half of the epochs",
    )
    early_stopping: PositiveInt | None = Field(
        default=None, description="Stop after this many epochs without a better validation balanced accuracy or error"
    )
    validate_every: PositiveInt | None = Field(
        default=None, description="Epochs between validations; by default 1, unless they are many and very short"
    )

    learns_labels = True
    unkeyed = TrainingStage.unkeyed | {"validate_every"}

    @model_validator(mode="after")
    def _can_stop_early(self) -> Self:
        if self.early_stopping and (self.validate_every or 1) > 1:
            raise ValueError("early_stopping needs a validation after every epoch, so leave out validate_every")
        return self

    def epochs_between_validations(self, step: Step) -> int:
        """Return how often `step` validates, in epochs.

        On many devices an epoch has only a few steps, and validating after each would take a tenth of the time.
        """
        if self.validate_every or self.early_stopping or self.max_time or self.callbacks or step.config.callbacks:
            return self.validate_every or 1
        steps = max(1, len(step.parts["train"]) // (self.batch_size * step.config.hardware.devices))
        return max(1, min(_STEPS_BETWEEN_VALIDATIONS // steps, self.epochs // _FEWEST_VALIDATIONS))

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        apart = self.epochs_between_validations(step)
        chooses_less = apart > 1 and (self.keep == "best" or bool(self.max_time))
        return super().key_parts(step, precision) | ({"validated_every": apart} if chooses_less else {})

    def keeper(self, step: Step) -> Keeper:
        return Keeper(self.keep, self.epochs, self.early_stopping, *step.target.monitor)

    def module(self, step: Step, network: Network, optimization: Optimization) -> LightningModule:
        options = step.target.module_options(step.parts["train"], step.config.balance, self.penalty)
        return getattr(lightning_modules, step.target.lightning_module)(network, optimization, **options)


class PretrainStage(SupervisedStage):
    """Pretrains the backbones on the labels of `data.pretrain`. It adds no step if that is not given."""

    kind: Literal["pretrain"]

    @property
    def reads(self) -> set[str]:
        return {"pretrain"}

    def plan_once(self, name: str, planner: Planner) -> None:
        network = override(planner.config.network, self.network, f"stages.{name}.network")
        if split := planner.data.pretrain:
            parts = {part: split.part(part) for part in ("train", "val")}
            planner.pretrain(name, self, network.model_copy(update={"pooling": None}), parts, split.images.classes)


class ClassifierStage(SupervisedStage):
    """Trains the network on the run's own labels, once for each node of the class tree."""

    kind: Literal["classifier"]
    nodes: dict[str, dict[str, Any]] = Field(default={}, description="Changes to this stage for single nodes")

    decides = True

    def plan_node(self, name: str, planner: NodePlanner) -> None:
        stage = planner.for_this_node(name, self, self.nodes)
        planner.network = override(planner.network, stage.network, f"stages.{name}.network")
        if planner.images.level == "scan":  # each scan has many slices, so fewer fit in memory
            stage = stage.model_copy(update={"batch_size": max(2, stage.batch_size // 4)})
        planner.add(name, stage)
