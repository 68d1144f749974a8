"""model.json, which describes a stored model well enough to rebuild it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from chestlab.datamodules.readers import Preprocessing
from chestlab.errors import ChestlabError
from chestlab.experiments.config.backbone_card import read_backbone_card
from chestlab.experiments.model.target import Rule, Target
from chestlab.experiments.model.targets import TARGETS
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.experiments.store.migrations import current_card
from chestlab.lightning_modules.class_tree import build_tree
from chestlab.lightning_modules.networks.blueprint import Shape
from chestlab.lightning_modules.networks.lung_view import Framing
from chestlab.lightning_modules.networks.unet import SIZE_STEP
from chestlab.settings import Settings
from chestlab.storage import FORMAT, file_hash, read_versioned_json
from chestlab.validation import validate

CARD = "model.json"

SegmenterSize = Annotated[int, Field(ge=SIZE_STEP, le=1024, multiple_of=SIZE_STEP)]


class LungsCard(Settings):
    """The input size of one segmenter, and how images are cropped to the lungs that it finds."""

    segmenter: SegmenterSize
    framing: Framing


class NodeCard(Settings):
    """The description of one `NodeModel`."""

    network: Shape
    timm_vit_only: bool = False  # `network.blocks` applies to no other transformer
    mirror: bool = False
    has_output: bool  # False where no classifier stage trained the network
    head: list[tuple[PositiveInt, Literal["identity", "tanh", "sigmoid", "relu"]]]  # each layer's width and activation
    network_of: NonNegativeInt | None = None  # an earlier node, whose network this one shares
    lungs: NonNegativeInt | None = None  # the index of the `LungView` that crops its images
    scales_each: bool = False  # each logit has a temperature of its own
    refitted: bool = False  # whether `adapt` refitted it on a new site's labels


class AnswerSummary(Settings):
    """What a model answered on `n` images or scans, by `rule`: the share it marked, and `Target.mean_answers`."""

    n: PositiveInt
    level: str
    rule: Rule
    unfamiliar: float
    means: dict[str, float]


class ModelCard(Settings):
    """The contents of model.json for a model of classes, findings or a number."""

    format: int = FORMAT
    recipe: str = ""
    classes: list[str]
    positive: str | None
    kind: str = "classes"  # the `kind` of its `Target`
    level: Literal["image", "scan"] = "image"
    threshold: float | list[float] = 0.5  # on the positive class's probability, or on each finding's
    sensitivity: float | None = None  # the sensitivity that the threshold was chosen for
    margin: NonNegativeFloat | None = None  # from a predicted number to each end of its interval
    rule: Rule = "most_probable"  # how `predicted` is chosen
    tree: list[Any]
    preprocessing: Preprocessing
    split: str  # a description of the split, in words
    random_split: bool = False  # if so, it has seen nearly every patient of its own set
    synthetic: bool
    guards: int = Field(default=0, ge=0, le=1000)
    modalities: list[str] = []  # those of the training files, if every file stated one
    lungs: list[LungsCard] = Field(default=[], max_length=1000)
    opacity_limits: list[float] = []  # for each kind of answer, how dense the lungs of its training images get
    at_home: AnswerSummary | None = None  # on its test set, for `predict` to set another site's answers beside
    nodes: list[NodeCard] = Field(min_length=1)  # member by member, each in the order of the tree's decisions

    @field_validator("kind")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind not in TARGETS:
            raise ValueError(f"it must be one of {', '.join(TARGETS)}")
        return kind

    @property
    def target(self) -> Target:
        """What the model predicts."""
        return TARGETS[self.kind](self.classes, build_tree(self.tree, self.classes), self.positive)


def has_card(path: Path) -> bool:
    """Return whether `path` is a run folder, or a `model` folder, with a model.json."""
    return (path / CARD).is_file() or (path / "model" / CARD).is_file()


def find_card(path: Path) -> Path:
    """Return the model.json in `path`, which is a run folder or a `model` folder.

    Raises:
        ChestlabError: If there is none.
    """
    if not has_card(path):
        raise ChestlabError(f"{path} holds no model. Expected the folder of a finished run.")
    return path / CARD if (path / CARD).is_file() else path / "model" / CARD


def holds_segmenter(path: Path) -> bool:
    """Return whether the model in `path` is only a lung segmenter."""
    return has_card(path) and "segmenter" in read_versioned_json(find_card(path))


def read_card(folder: Path) -> ModelCard:
    """Read the model.json in a `model` folder, and upgrade it to the current format.

    Raises:
        ChestlabError: If it is damaged, or describes only a segmenter or a pretrained backbone.
    """
    if holds_segmenter(folder):
        raise ChestlabError(f"{folder} holds a lung segmenter, and no classifier. A run takes it as --mask-data.")
    if read_backbone_card(folder):
        raise ChestlabError(
            f"{folder} holds a pretrained backbone, and no classifier. A run takes it as --network.checkpoint."
        )
    return validate(ModelCard, current_card(read_versioned_json(folder / CARD)), CARD)


def model_hashes(run: Path) -> list[str]:
    """Return the hashes of the card and the weights in `run`, which identify the model wherever it is copied to."""
    card = find_card(run)
    return [file_hash(card), file_hash(card.with_name(WEIGHTS))]
