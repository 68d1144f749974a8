"""Every setting of a run, with its type and default."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from chestlab.component import Component
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.loading.lungs import before_cutting
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.scans import Level
from chestlab.datamodules.splits.settings import MAX_FOLDS, SplitSettings
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.config.stage import Stage, known_kinds, stage_class
from chestlab.experiments.metrics.results import Rule
from chestlab.lightning_modules.networks.sources import without_path
from chestlab.settings import Listed, Settings

OTHER_DATA = ("unlabeled", "pretrain", "masks")  # the keys of `data` that name further sets

ProductName = Literal["classifier", "segmenter", "backbone"]
Overrides = dict[str, Any]
Names = Annotated[list[str], Listed]


def _one_or_several(value: Any) -> Any:
    """Unwrap a list of one path, and treat an empty list as None."""
    if isinstance(value, list | tuple) and len(value) < 2:
        return value[0] if value else None
    return value


Sets = Annotated[Path | list[Path] | None, BeforeValidator(_one_or_several)]


class DataSettings(Selection, Preprocessing):
    """The settings under `data`: where the images are, which rows are used, and how they are preprocessed."""

    path: Sets = Field(
        default=None, description="The labelled images: a set, a sets.yaml, or a list of these (`--data`)"
    )
    unlabeled: Sets = Field(default=None, description="Images for MoCo, in the same forms (`--unlabeled`)")
    pretrain: Sets = Field(
        default=None, description="Other labelled images to pretrain on, in the same forms (`--pretrain-data`)"
    )
    masks: Path | None = Field(
        default=None, description="Images with lung masks, or a run with a segmenter, for `lungs` (`--mask-data`)"
    )
    corrections: Path | None = Field(
        default=None, description="A reviewer's corrections to the labels, as review.html saves them (`--corrections`)"
    )
    cache: Path | None = Field(default=None, description="The folder of decoded images; by default `CHESTLAB_CACHE`")

    @property
    def preprocessing(self) -> Preprocessing:
        """Only the settings that say how an image is preprocessed."""
        return Preprocessing(**self.model_dump(include=set(Preprocessing.model_fields)))

    @property
    def selection(self) -> Selection:
        """Only the settings that choose rows, columns and labels."""
        return Selection(**self.model_dump(include=set(Selection.model_fields)))


def _as_its_kind(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kind = stage_class(str(value.get("kind", "")))
    if kind is None:
        advice = f"A new stage needs a kind: {', '.join(known_kinds())}, or the path of a subclass of Stage."
        if "kind" in value:
            raise ValueError(f"there is no kind '{value['kind']}'. {advice.rstrip('.')}")
        raise PydanticCustomError("no_kind", advice)
    # A class that is named by its path may declare a short kind. The path is kept, as other processes must import it.
    declared = get_args(kind.model_fields["kind"].annotation) or [value["kind"]]
    return kind.model_validate(value | {"kind": declared[0]}).model_copy(update={"kind": value["kind"]})


AnyStage = Annotated[SerializeAsAny[Stage], BeforeValidator(_as_its_kind)]


class EvaluationSettings(Settings):
    """The settings under `evaluation`: how the model makes its decisions, and how results are broken down."""

    positive: str | None = Field(
        default=None, description="The positive class, for sensitivity; by default it is inferred from the names"
    )
    sensitivity: float = Field(
        default=0.95, gt=0, le=1, description="The sensitivity that the threshold must reach on validation data"
    )
    rule: Rule = Field(
        default="most_probable", description="The rule that chooses `predicted`, on which the main metrics are based"
    )
    by: Names = Field(default=[], description="Columns of the manifest to break the results down by, besides the site")
    mirror: bool = Field(
        default=False, description="Average the features of each image and its mirror image; this takes twice as long"
    )


class HardwareSettings(Settings):
    """The settings under `hardware`: the devices, the precision, and how many runs train at the same time."""

    devices: PositiveInt = Field(
        default=1, le=4096, description="The total number of devices. Under a launcher, its number of processes is used"
    )
    accelerator: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="The kind of device; `mps` is Apple's GPU. `auto` uses a GPU if there is one"
    )
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed"] = Field(
        default="auto", description="The numeric precision of training"
    )
    compile: bool | Literal["cuda-graphs"] = Field(
        default=False, description="Compile each training step with `torch.compile`; `cuda-graphs` also replays it"
    )
    deterministic: bool = Field(
        default=False, description="Train with kernels that give the same result every time, which is slower on a GPU"
    )
    workers: PositiveInt = Field(
        default=1,
        le=1024,
        description="How many folds, or runs of a study, train at the same time, one on each device (`--workers`)",
    )
    slurm: dict[str, Any] | None = Field(
        default=None, description="Submit each fold or run of a study as a SLURM job, with these submitit options"
    )

    @property
    def has_workers(self) -> bool:
        """Whether folds, or the runs of a study, are trained by separate worker processes or SLURM jobs."""
        return self.workers > 1 or self.slurm is not None

    @model_validator(mode="after")
    def _one_device_for_a_worker(self) -> Self:
        if self.has_workers and self.devices > 1:
            raise ValueError("each worker trains on one device, so leave out --devices and any launcher")
        return self

    @field_validator("precision", mode="before")
    @classmethod
    def _short_names(cls, value: Any) -> Any:
        return {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}.get(str(value), value)


class WandbSettings(Settings):
    """The settings under `wandb`, for logging to Weights & Biases."""

    project: str | None = Field(default=None, description="Log to this project (`--wandb`)")
    entity: str | None = Field(default=None, description="The W&B team or user that owns the project")
    group: str | None = Field(default=None, description="The W&B group; by default that of the study or search")
    name: str | None = Field(
        default=None, description="The name of the W&B run; by default the recipe, the kind of split and an id"
    )
    tags: Names = Field(default=[], description="The tags of the W&B run")
    offline: bool = Field(default=False, description="Record into the run folder, for `wandb sync`")
    upload: Annotated[list[Literal["images", "gradcam", "file_names", "models", "trained_on"]], Listed] = Field(
        default=[],
        description="What else to upload: any of `images`, `gradcam`, `file_names`, `models`, and `trained_on` for the "
        "thumbnails and patient ids of a model's training images",
    )
    artifact: str | None = Field(
        default=None, pattern=r"^[A-Za-z0-9_.-]{1,128}$", description="Upload the model under this name"
    )

    @property
    def uploads_model(self) -> bool:
        """Whether the finished model goes to W&B."""
        return bool(self.artifact or {"models", "trained_on"} & set(self.upload))


class RunConfig(Settings):
    """All settings of a run, as stored in its config.yaml."""

    recipe: str
    profile: str = Field(default="full", description="Which of the recipe's profiles applies")
    seed: NonNegativeInt = Field(default=0, description="The seed of the split and of training")
    data: DataSettings = DataSettings()
    split: SplitSettings = SplitSettings()
    level: Level = Field(default="auto", description="What one sample is. `auto` takes scans for volumes and CT series")
    folds: int | None = Field(
        default=None, ge=2, le=MAX_FOLDS, description="Train this many folds, and make them an ensemble (`--folds`)"
    )
    leave_out: str | None = Field(
        default=None,
        description="Like `folds`, with a fold for each value of this column, such as `site` (`--leave-out`)",
    )
    lungs: Literal["off", "crop", "mask", "auto"] = Field(
        default="off",
        description="Cut each image to its lungs' box, and with `mask` black out the rest. `auto` is `mask` where "
        "a segmenter can be trained or loaded (`--lungs`)",
    )
    tree: list[Any] | dict[Any, Any] | None = Field(
        default=None, description="The hierarchy of classes; by default flat"
    )
    balance: bool = Field(
        default=True, description="Give each class the same weight in training, heads and calibration"
    )
    balance_sites: bool = Field(
        default=False, description="Within each class, give each site the same weight in training and heads"
    )
    network: NetworkSettings = NetworkSettings()
    stages: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w-]*$")], AnyStage]
    callbacks: Annotated[list[Component], Listed] = Field(
        default=[], description="Your own Lightning callbacks, for every stage that trains"
    )
    loggers: Annotated[list[Component], Listed] = Field(default=[], description="Your own Lightning loggers")
    evaluation: EvaluationSettings = EvaluationSettings()
    hardware: HardwareSettings = HardwareSettings()
    wandb: WandbSettings = WandbSettings()

    @model_validator(mode="before")
    @classmethod
    def _with_a_segmenter_for_lungs(cls, values: Any) -> Any:
        """Put a segmenter stage first if `lungs` is on. If it is off, drop any that the recipe has."""
        if not isinstance(values, dict) or not isinstance(stages := values.get("stages"), dict):
            return values
        is_off = values.get("lungs", "off") in ("off", False, None)  # YAML reads `off` as false
        kinds = {
            name: one.get("kind") if isinstance(one, dict) else getattr(one, "kind", None)
            for name, one in stages.items()
        }
        free_name = "segmenter" if kinds.get("lungs") else "lungs"
        name = next((name for name, kind in kinds.items() if kind == "segmenter"), None if is_off else free_name)
        others = {other: one for other, one in stages.items() if other != name}
        if is_off:
            return values | {"lungs": "off", "stages": others}
        own = stages.get(name) or {}
        return values | {"stages": {name: own | {"kind": "segmenter"} if isinstance(own, dict) else own} | others}

    @field_validator("stages", mode="before")
    @classmethod
    def _drop_switched_off(cls, stages: Any) -> Any:
        return (
            {name: stage for name, stage in stages.items() if stage is not None} if isinstance(stages, dict) else stages
        )

    @model_validator(mode="after")
    def _ends_in_a_model(self) -> Self:
        if self.data.corrections and self.product != "classifier":
            raise ValueError("--corrections is for a model of classes, findings or a number")
        if self.product == "backbone":
            if self.folds or self.leave_out or self.split.folds or self.split.leave_out or self.split.draw:
                raise ValueError(
                    "pretraining makes one backbone, and has no folds. --split.probe_sites holds out sites"
                )
            if len(self.network.backbones) > 1 or self.data.pretrain:
                raise ValueError("pretraining takes one backbone, and all its sets as --data or --unlabeled")
            return self
        if self.split.probe_sites is not None:
            raise ValueError("split.probe_sites is for pretraining. --leave-out site tests a model at each site")
        if self.product == "segmenter":
            if self.folds or self.leave_out or self.data.masks:
                raise ValueError("a segmenter alone takes no --folds, --leave-out or --mask-data")
            return self
        kinds = [stage.kind for stage in self.stages.values() if stage.decides]
        if not kinds or len(set(kinds)) < len(kinds):
            raise ValueError("stages needs one of kind classifier, one of kind head, or one of each")
        return self

    @model_validator(mode="after")
    def _has_one_kind_of_folds(self) -> Self:
        kinds: dict[str, object] = {"--folds": self.folds, "--leave-out": self.leave_out}
        kinds |= {"--split.folds": self.split.folds, "--split.leave_out": self.split.leave_out}
        kinds |= {"--split.draw": self.split.draw} if self.leave_out else {}
        if len(given := [option for option, value in kinds.items() if value]) > 1:
            raise ValueError(f"{' and '.join(given)} cannot be combined")
        return self

    @property
    def product(self) -> ProductName:
        """What the run produces. If no stage makes predictions, it is a pretrained backbone or a lung segmenter."""
        stages = self.stages.values()
        if any(stage.pretrains for stage in stages) and not any(stage.decides for stage in stages):
            return "backbone"
        return "segmenter" if self.lungs != "off" and len(stages) == 1 else "classifier"

    @property
    def preprocessing(self) -> Preprocessing:
        """How images are decoded. With `lungs` they are decoded larger, so that the cropped lungs keep full detail."""
        if self.lungs == "off":
            return self.data.preprocessing
        return before_cutting(self.data.preprocessing, enlarge=self.product != "segmenter")

    @property
    def readable_data(self) -> set[str]:
        """The keys of `OTHER_DATA` that some stage would read."""
        return {name for stage in self.stages.values() for name in stage.reads}

    @property
    def checkpoints(self) -> list[Path]:
        """Every checkpoint that the settings name, for the network or for a single stage or node."""
        named = (value for key, value in flatten(self.model_dump()).items() if key.endswith("network.checkpoint"))
        given = (NetworkSettings(checkpoint=value).checkpoint for value in named)
        paths = (path for one in given for path in (one if isinstance(one, list) else [one]) if path)
        return list(dict.fromkeys(path.absolute() for path in paths))

    def shareable(self) -> dict[str, Any]:
        """Return the settings that determine the results, without paths, which can contain a patient's name."""
        settings = self.model_dump(
            mode="json",
            exclude={
                "data": {
                    "path",
                    *OTHER_DATA,
                    "corrections",
                    "cache",
                    "columns",
                    "where",
                    "patient_pattern",
                    "patient_ids",
                },
                "hardware": {"accelerator", "compile", "workers", "slurm"},
                "wandb": True,
                "loggers": True,
            },
        )
        return _without_paths(settings)


def _without_paths(value: Any, key: str = "", in_arguments: bool = False) -> Any:
    if key == "checkpoint" or (in_arguments and isinstance(value, str) and {"/", "\\"} & set(value)):
        return bool(value)
    if isinstance(value, dict):
        return {name: _without_paths(item, name, in_arguments or key == "init_args") for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, key, in_arguments) for item in value]
    return without_path(value) if key in ("backbone", "backbones") else value
