"""The results of a run or an evaluation. The terminal, the report, W&B and metrics.json all show this one object."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_serializer

from chestlab.errors import ChestlabError
from chestlab.storage import FORMAT, read_versioned_json, write_json

Rule = Literal["most_probable", "threshold"]


class Difference(NamedTuple):
    """How much a metric differs between two models, with the ends of its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0


class Figures(BaseModel):
    """The base of all groups of metrics. `intervals` has the 95% interval of each, by its name.

    An undefined metric is None, and so is its interval. Those of classes and findings lie in [0, 1].
    """

    model_config = ConfigDict(frozen=True)

    intervals: dict[str, tuple[float, float] | None]


class Accuracy(Figures):
    """The two metrics that are reported for a shortcut baseline."""

    accuracy: float | None
    balanced_accuracy: float | None


class Scores(Accuracy):
    """The classification metrics of `n` samples in `groups` groups."""

    n: int
    groups: int
    precision: float | None
    recall: float | None
    specificity: float | None
    f1: float | None
    auc: float | None
    npv: float | None = None  # format 1 has none
    average_precision: float | None = None  # only for findings

    @model_serializer(mode="wrap")
    def _without_what_does_not_apply(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        applies = "average_precision" in self.intervals
        return {key: value for key, value in serialize(self).items() if applies or key != "average_precision"}


class NodeScores(Scores):
    """The scores of one node of the class tree, on the samples that truly lie beneath it."""

    classes: list[str]
    positive: str | None


class Fold(Scores):
    """The test scores of one fold, with its threshold and the fraction of its samples that were unfamiliar."""

    fold: int
    name: str
    threshold: float | list[float] | None
    unfamiliar: float | None


class OperatingPoint(Scores):
    """The scores at the threshold that was chosen on validation data to reach `target_sensitivity`."""

    threshold: float | list[float]  # or one for each finding
    target_sensitivity: float | None = None


class FindingScores(Scores):
    """The scores of one finding, which `present` samples have. `by` has them for each subgroup."""

    present: int
    operating_point: OperatingPoint
    by: dict[str, dict[str, Scores]] | None = None


class Errors(Figures):
    """The mean absolute error and the root mean squared error, in the unit of the labels."""

    mae: float
    rmse: float


class NumberScores(Errors):
    """The regression metrics of `n` samples in `groups` groups."""

    n: int
    groups: int
    median_mae: float  # of always predicting the median of these labels
    bias: float  # the mean of predicted minus true
    r2: float | None
    coverage: float  # the share of true values within the interval around their prediction
    interval_width: float


class NumberFold(NumberScores):
    """The test scores of one fold of a model of a number."""

    fold: int
    name: str
    unfamiliar: float | None


class Calibration(Figures):
    """The expected calibration error and the Brier score."""

    n: int
    groups: int
    ece: float | None
    brier: float | None


class Attention(Figures):
    """The fraction of Grad-CAM that lies in the lungs on `n` images, and the fraction of the area that they fill."""

    n: int
    in_lungs: float
    lung_area: float


class Lesions(Figures):
    """How often the peak of Grad-CAM lies in a lesion on `n` images, and how often it would by chance."""

    n: int
    peak_in_lesion: float
    lesion_map_peak_in_lesion: float | None = None  # where the backbone was pretrained with lesion masks
    chance: float
    chance_in_lungs: float | None = None


class Members(BaseModel):
    """The numbers of images, groups and patients in one split."""

    images: int
    groups: int
    patients: int  # with an id
    by_class: dict[str, int]
    by_site: dict[str, int]


class BaseResults(BaseModel):
    """The fields that the results of every kind of `Target` share. A field that does not apply is None."""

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
    shortcut_columns: dict[str, str] | None = None  # the heading of each of the table's columns in `shortcuts`
    verdict: list[str] = []
    doubt: str | None = None  # the gravest reason to distrust the figures
    advice: str | None = None  # what to do about it
    notices: list[str]

    @property
    def is_out_of_fold(self) -> bool:
        """Whether each fold tested a part of its own. Otherwise any folds share a test set, as one ensemble."""
        folds = getattr(self, "folds", None)
        return bool(folds and folds[0].n < self.test.n)  # type: ignore[attr-defined]

    def as_stored(self) -> dict[str, Any]:
        """Return the contents of metrics.json. It omits empty fields, and has the test intervals at its top level."""
        content = {
            key: value for key, value in self.model_dump(mode="json").items() if value is not None or key == "positive"
        }
        return content | {key: content["test"].pop(key) for key in ("groups", "intervals")}

    def write(self, path: Path) -> None:
        """Write the results to `path` as JSON."""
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
    before: Scores | None = None  # the scores before `adapt` changed the model
    uncorrected: Scores | None = None  # against the labels as they were before `--corrections`
    val: Scores | None = None
    shortcuts: dict[str, Accuracy] | None = None

    @property
    def kind(self) -> str:
        """The `kind` of the model's `Target`."""
        return "classes" if self.findings is None else "findings"

    def as_fold(self, number: int, name: str) -> Fold:
        """Return the test scores as the fold with this `number` and `name`, for the results of the whole run."""
        threshold = self.operating_point.threshold if self.operating_point else None
        return Fold(fold=number, name=name, threshold=threshold, unfamiliar=self.unfamiliar, **self.test.model_dump())


class NumberResults(BaseResults):
    """The results for a number, whose name is in `classes`. docs/reference/files.md describes each field."""

    kind: ClassVar[str] = "number"

    positive: None = None
    test: NumberScores
    by: dict[str, dict[str, NumberScores]] | None = None  # by column, and then by its value
    folds: list[NumberFold] | None = None
    uncorrected: NumberScores | None = None  # against the labels as they were before `--corrections`
    val: NumberScores | None = None
    before: NumberScores | None = None  # the scores before `adapt` changed the model
    shortcuts: dict[str, Errors] | None = None

    def as_fold(self, number: int, name: str) -> NumberFold:
        """Return the test scores as the fold with this `number` and `name`, for the results of the whole run."""
        return NumberFold(fold=number, name=name, unfamiliar=self.unfamiliar, **self.test.model_dump())


AnyResults = Results | NumberResults


def read_results(path: Path) -> AnyResults:
    """Read the metrics.json at `path`, of a model of classes, findings or a number.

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
