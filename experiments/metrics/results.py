"""The figures of a run or an evaluation. The terminal, the report, W&B and metrics.json all show this one object."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer

from chestlab.errors import ChestlabError
from chestlab.storage import FORMAT, read_versioned_json, write_json

Rule = Literal["most_probable", "threshold"]


class Difference(NamedTuple):
    """How much a figure differs between two models, with the ends of its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0


class Figures(BaseModel):
    """An undefined figure is None, and so is its 95% interval. Those of classes and findings lie in [0, 1]."""

    model_config = ConfigDict(frozen=True)

    intervals: dict[str, tuple[float, float] | None]


class Accuracy(Figures):
    accuracy: float | None
    balanced_accuracy: float | None


class Scores(Accuracy):
    n: int
    groups: int
    precision: float | None
    recall: float | None
    specificity: float | None
    f1: float | None
    auc: float | None
    npv: float | None = None  # format 1 has none
    average_precision: float | None = None  # of findings

    @model_serializer(mode="wrap")
    def _without_what_does_not_apply(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        applies = "average_precision" in self.intervals
        return {key: value for key, value in serialize(self).items() if applies or key != "average_precision"}


class NodeScores(Scores):
    classes: list[str]
    positive: str | None


class Fold(Scores):
    fold: int
    name: str
    threshold: float | list[float] | None
    unfamiliar: float | None


class OperatingPoint(Scores):
    threshold: float | list[float]  # or one for each finding
    target_sensitivity: float | None = None


class FindingScores(Scores):
    present: int
    operating_point: OperatingPoint
    by: dict[str, dict[str, Scores]] | None = None


class Errors(Figures):
    """In the unit of the labels."""

    mae: float
    rmse: float


class NumberScores(Errors):
    n: int
    groups: int
    median_mae: float  # of always predicting the median of these labels
    bias: float  # the mean of predicted minus true
    r2: float | None
    coverage: float  # the share of true values within the interval around their prediction
    interval_width: float


class NumberFold(NumberScores):
    fold: int
    name: str
    unfamiliar: float | None


class Calibration(Figures):
    n: int
    groups: int
    ece: float | None
    brier: float | None


class Attention(Figures):
    n: int
    in_lungs: float  # the share of Grad-CAM
    lung_area: float


class Lesions(Figures):
    n: int
    peak_in_lesion: float  # of Grad-CAM
    lesion_map_peak_in_lesion: float | None = None  # where the backbone was pretrained with lesion masks
    chance: float
    chance_in_lungs: float | None = None


class Members(BaseModel):
    """Who is in one part of a split."""

    images: int
    groups: int
    patients: int  # with an id
    by_class: dict[str, int]
    by_site: dict[str, int]


class BaseResults(BaseModel):
    """What the results of every kind of `Target` say besides their figures. A field that does not apply is None."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    recipe: str
    split: Literal["grouped", "random", "external"]
    kept_together: str
    split_description: str
    synthetic: bool
    fingerprint: str | None = None
    blanked: float | None = None
    left_out_as_trained_on: int | None = None
    classes: list[str]
    positive: str | None
    level: str = "image"
    rule: str = "most_probable"
    left_out: str | None = None  # the column whose values were left out in turn; each AUC is then a mean over them
    sites_left_out: list[str] | None = None  # those values, by fold
    unfamiliar: float | None = None
    attention: Attention | None = None
    lesions: Lesions | None = None
    members: dict[str, Members] | None = None  # by split
    verdict: list[str] = []
    notices: list[str]

    def as_stored(self) -> dict[str, Any]:
        content = {
            key: value for key, value in self.model_dump(mode="json").items() if value is not None or key == "positive"
        }
        return content | {key: content["test"].pop(key) for key in ("groups", "intervals")}

    def write(self, path: Path) -> None:
        write_json(path, self.as_stored())


class Results(BaseResults):
    """The results for classes or findings. docs/reference/files.md describes each field."""

    test: Scores
    pooled: Scores | None = None  # `test` with the AUC over all those sites at once
    confusion: list[list[int]]
    calibration: Calibration
    operating_point: OperatingPoint | None = None
    by_class: dict[str, Scores] | None = None
    positive_vs_rest: Scores | None = None
    per_patient: Scores | None = None
    network: Scores | None = None
    nodes: dict[str, NodeScores] | None = None
    by: dict[str, dict[str, Scores]] | None = None  # by column, and then by its value
    findings: dict[str, FindingScores] | None = None  # those that are common enough to score
    folds: list[Fold] | None = None
    before: Scores | None = None  # an adaptation
    val: Scores | None = None
    shortcuts: dict[str, Accuracy] | None = None

    @property
    def kind(self) -> str:
        """That of the model's `Target`."""
        return "classes" if self.findings is None else "findings"

    def as_fold(self, number: int, name: str) -> Fold:
        """Return these results as one row of those of a run with folds."""
        threshold = self.operating_point.threshold if self.operating_point else None
        return Fold(fold=number, name=name, threshold=threshold, unfamiliar=self.unfamiliar, **self.test.model_dump())


class NumberResults(BaseResults):
    """The results for a number, whose name is in `classes`. docs/reference/files.md describes each field."""

    kind: ClassVar[str] = "number"

    positive: None = None
    test: NumberScores
    by: dict[str, dict[str, NumberScores]] | None = None  # by column, and then by its value
    folds: list[NumberFold] | None = None
    val: NumberScores | None = None
    shortcuts: dict[str, Errors] | None = None

    def as_fold(self, number: int, name: str) -> NumberFold:
        """Return these results as one row of those of a run with folds."""
        return NumberFold(fold=number, name=name, unfamiliar=self.unfamiliar, **self.test.model_dump())


AnyResults = Results | NumberResults


def read_results(path: Path) -> AnyResults:
    """Read a metrics.json.

    Raises:
        ChestlabError: If it is damaged, or is that of a segmenter.
    """
    content = read_versioned_json(path)
    if "masks" in content:
        raise ChestlabError(f"{path} has the figures of a lung segmenter, and not of a classifier.")
    try:
        test = content["test"] | {key: content[key] for key in ("groups", "intervals")}
        return (NumberResults if "mae" in test else Results)(**content | {"test": test})
    except (ValidationError, KeyError, TypeError) as error:
        raise ChestlabError(f"{path} is damaged, or was not written by chestlab.") from error
