"""Every setting of a run, with its type and default."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from chestlab.datamodules.augment import Augmentation, ContrastiveAugmentation
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.splits import SplitSettings
from chestlab.heads.pipeline import HeadSettings
from chestlab.lightning_modules.moco import MoCoSettings
from chestlab.lightning_modules.networks.view import View
from chestlab.lightning_modules.optimization import ContrastiveOptimization, Optimization
from chestlab.settings import Listed, Settings

Overrides = dict[str, Any]
Names = Annotated[list[str], Listed]


class DataSettings(Selection, Preprocessing):
    path: Path | None = None
    unlabeled: Path | None = None
    pretrain: Path | None = None
    cache: Path | None = None

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.model_dump(include=set(Preprocessing.model_fields)))

    @property
    def selection(self) -> Selection:
        return Selection(**self.model_dump(include=set(Selection.model_fields)))


class NetworkSettings(Settings):
    backbones: Annotated[Names, Field(min_length=1)] = ["resnet50.tv_in1k"]
    pretrained: bool = True
    checkpoint: Path | None = None  # another program's MoCo checkpoint, for the first backbone
    view: View = View()
    squeeze_excite: bool = False
    hidden: Annotated[list[PositiveInt], Listed] = []
    dropout: float = Field(default=0, ge=0, lt=1)
    frozen: bool = False


class TrainingStage(Settings):
    epochs: PositiveInt = 50
    batch_size: int = Field(default=32, ge=2)  # per device
    optimizer: Optimization = Optimization()
    augment: Augmentation = Augmentation()
    network: Overrides = {}  # of the run's `network`


class MoCoStage(TrainingStage, MoCoSettings):
    kind: Literal["moco"]
    images: Literal["train", "unlabeled"] = "train"
    backbone: str | None = None  # None: the network's first
    epochs: PositiveInt = 100
    batch_size: int = Field(default=64, ge=4)
    optimizer: ContrastiveOptimization = ContrastiveOptimization()
    augment: ContrastiveAugmentation = ContrastiveAugmentation()


class SupervisedStage(TrainingStage):
    penalty: NonNegativeFloat = 0  # 0 is plain cross-entropy
    keep: Literal["best", "last", "average"] = "best"  # which epochs' weights


class PretrainStage(SupervisedStage):
    kind: Literal["pretrain"]


class ClassifierStage(SupervisedStage):
    kind: Literal["classifier"]
    nodes: dict[str, Overrides] = {}  # of this stage's settings, for single nodes of the tree


class HeadStage(HeadSettings):
    kind: Literal["head"]
    only: Names | None = None  # the nodes that get a head; None: all
    nodes: dict[str, Overrides] = {}


Stage = Annotated[MoCoStage | PretrainStage | ClassifierStage | HeadStage, Field(discriminator="kind")]


class EvaluationSettings(Settings):
    positive: str | None = None  # None: `covid`, where there is such a class
    sensitivity: float = Field(default=0.95, gt=0, le=1)  # of the operating point
    mirror: bool = False  # average each picture's features with its mirror image's


class HardwareSettings(Settings):
    devices: PositiveInt = 1  # in all; a launcher's number of processes replaces it
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = "auto"
    compile: bool = False

    @field_validator("precision", mode="before")
    @classmethod
    def _short_names(cls, value: Any) -> Any:
        return {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}.get(str(value), value)


class WandbSettings(Settings):
    project: str | None = None  # None: W&B is off
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: Names = []
    offline: bool = False
    upload: Annotated[list[Literal["images", "gradcam", "file_names", "models"]], Listed] = []


class RunConfig(Settings):
    recipe: str
    profile: str = "full"
    seed: NonNegativeInt = 0
    data: DataSettings = DataSettings()
    split: SplitSettings = SplitSettings()
    tree: list[Any] | dict[Any, Any] | None = None
    network: NetworkSettings = NetworkSettings()
    stages: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]*$")], Stage]
    evaluation: EvaluationSettings = EvaluationSettings()
    hardware: HardwareSettings = HardwareSettings()
    wandb: WandbSettings = WandbSettings()

    @field_validator("stages", mode="before")
    @classmethod
    def _drop_switched_off(cls, stages: Any) -> Any:
        return (
            {name: stage for name, stage in stages.items() if stage is not None} if isinstance(stages, dict) else stages
        )

    @model_validator(mode="after")
    def _ends_in_a_model(self) -> Self:
        kinds = [stage.kind for stage in self.stages.values()]
        if kinds.count("classifier") > 1 or kinds.count("head") > 1 or not {"classifier", "head"} & set(kinds):
            raise ValueError("stages needs one of kind classifier, one of kind head, or one of each")
        return self

    @property
    def readable_data(self) -> set[str]:
        """Which of `data.unlabeled` and `data.pretrain` some stage would read."""
        stages = self.stages.values()
        reads = {
            "unlabeled": any(isinstance(stage, MoCoStage) and stage.images == "unlabeled" for stage in stages),
            "pretrain": any(isinstance(stage, PretrainStage) for stage in stages),
        }
        return {name for name, is_read in reads.items() if is_read}

    def shareable(self) -> dict[str, Any]:
        """The settings that decide the results, without any path: a path can hold a patient's name."""
        settings = self.model_dump(
            mode="json",
            exclude={
                "data": {"path", "unlabeled", "pretrain", "cache", "columns", "where", "patient_pattern"},
                "hardware": {"accelerator", "compile"},
                "wandb": True,
            },
        )
        return _without_checkpoints(settings)


def _without_checkpoints(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {k: bool(v) if k == "checkpoint" else _without_checkpoints(v) for k, v in settings.items()}
