"""How results are shown. `experiments.reporting.presentations` has a subclass for each kind of `Target`."""

from abc import ABC, abstractmethod
from itertools import starmap
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from chestlab.datamodules.audit.columns import TOGETHER
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import AnyResults, Figures
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.reporting.formatting import format_figure, format_interval

R = TypeVar("R", bound=AnyResults)
P = TypeVar("P", bound=BasePredictions)

_SHORTCUTS = {
    "thumbnail_lookup": "Nearest 32x32 thumbnail",
    "border": "Image border alone",
    "file_properties": "File size and format alone",
    "outside_lungs": "Outside the lungs alone",
    "lung_shape": "Shape of the lungs alone",
}


class ResultRow(NamedTuple):
    """One row of a table of results: its title and its metrics."""

    title: str
    block: Figures


class Example(NamedTuple):
    """A test sample that the report shows with its Grad-CAM."""

    id: str
    fold: int  # of the model that predicted it; 0 if there is only one
    label: str
    predicted: str
    remark: str
    about: str | None  # the output to explain; None for the one that the model itself predicts


class Gallery(NamedTuple):
    """The test samples that the report shows: the worst errors, and the best correct predictions."""

    errors: list[Example]  # the worst first
    error_count: int  # the number of all errors, including those that are not shown
    hits: list[Example]


class Cases(NamedTuple):
    """What review.html says of each prediction.

    Attributes:
        table: A row for each sample. It has the texts `label`, `predicted` and `remark`, the flags `wrong` and
            `suspect`, and the number `suspicion`, by which labels are ranked. It may have a `confidence`, and the
            output that the map is `about` if that is not the predicted one.
        filters: The ways to choose samples by their label or answer, by heading.
        rule: A sentence that says which labels are suspect.
        findings: Each finding's own truths, calls and probabilities, where there are findings.
    """

    table: pd.DataFrame
    filters: dict[str, pd.Categorical]
    rule: str
    findings: dict[str, Any] | None = None


class Panel(NamedTuple):
    """A chart in W&B."""

    style: str  # `line`, `scatter` or `confusion`
    title: str
    axes: dict[str, Any]  # two columns by their headings; of a confusion matrix, `y_true`, `preds` and `class_names`


class Presentation(ABC, Generic[R, P]):
    """Which metrics, charts and examples are shown for one kind of `Target`, in the terminal, the report and W&B.

    Attributes:
        template: The name of the report's template.
        counted_as: What the rows of `Members.by_class` are called.
        figures: The heading of each figure, in the order to show them in.
        compared: The figures that `compare` and a study list for each run.
        contrasted: Those of which a study gives paired differences.
        choose_by: The validation figure that a study lists, and its heading.
        headline: The figure whose change an adaptation reports.
        against_shortcuts: The figure by which the model is set beside the shortcut baselines.
        in_subgroups: The figures of a subgroup in the model card.
        in_forest: The figures of a forest plot, and of a difference at one site.
        forest_range: The ends of that plot's axes, or None to fit the figures.
        sites_note: What changes in the figures when each site was left out in turn.
    """

    kind: ClassVar[str]
    template: ClassVar[str]
    counted_as: ClassVar[str]
    figures: ClassVar[dict[str, str]]
    compared: ClassVar[tuple[str, ...]]
    contrasted: ClassVar[tuple[str, ...]]
    choose_by: ClassVar[tuple[str, str]]
    headline: ClassVar[str]
    against_shortcuts: ClassVar[str]
    in_subgroups: ClassVar[tuple[str, ...]]
    in_forest: ClassVar[tuple[str, ...]]
    forest_range: ClassVar[tuple[float, float] | None] = None
    sites_note: ClassVar[str] = ""

    def headings(self, results: R) -> dict[str, str]:
        """Return `figures`, with any headings changed as `results` require."""
        return self.figures

    def settings(self, results: R) -> dict[str, str]:
        """Return the settings in `results` that affect how its metrics are read, by heading, for `compare`."""
        return {}

    @abstractmethod
    def subject(self, results: R) -> str:
        """Return what the model of `results` is about, in a few words for a title."""

    @abstractmethod
    def task(self, results: R) -> str:
        """Return what the model of `results` does, as words that follow "to"."""

    @abstractmethod
    def outcome(self, results: R) -> str:
        """Return one or two plain sentences on how well the model of `results` did."""

    @abstractmethod
    def note(self, results: R) -> str:
        """Return the sentences that say how to read the metrics in `results`."""

    @abstractmethod
    def rows(self, results: R) -> list[ResultRow]:
        """Return the rows of the main table of `results`: the model, and then its parts and other ways to score it."""

    def all_rows(self, results: R) -> list[ResultRow]:
        """Return the `rows` of `results`, and then its scores on other labels and on the validation set."""
        others = {
            "Against the labels before correction": results.uncorrected,
            "Validation set (used for choices)": results.val,
        }
        return self.rows(results) + [ResultRow(title, block) for title, block in others.items() if block]

    def counts(self, results: R) -> dict[str, pd.DataFrame]:
        """Return the tables of `results` that hold counts, such as the confusion matrix, by title."""
        return {}

    def spelt_out(self, figure: str) -> str:
        """Return what a sentence calls the `figure` that `headline` or `against_shortcuts` names."""
        return {"mae": "mean absolute error", "auc": "mean AUC"}.get(figure, figure.replace("_", " "))

    @abstractmethod
    def calibrated(self, results: R) -> str:
        """Return the sentences of a methods paragraph on what the validation set settled for `results`."""

    @abstractmethod
    def decision(self, card: ModelCard) -> str:
        """Return the sentences that say how the model with this `card` decides, with its threshold or interval."""

    @abstractmethod
    def cases(self, predictions: P) -> Cases:
        """Return what review.html says of each of `predictions`."""

    def baseline_rows(self, results: R) -> list[ResultRow]:
        """Return a row for each shortcut baseline in `results`."""
        columns = results.shortcut_columns or {}
        titles = _SHORTCUTS | {key: f"Column '{heading}' alone" for key, heading in columns.items()}
        titles |= {"site": "Site alone", TOGETHER: f"{', '.join(columns).capitalize()} together"}
        return [ResultRow(titles[key], block) for key, block in (results.shortcuts or {}).items()]

    def subgroups(self, results: R) -> dict[str, list[ResultRow]]:
        """Return a table for each way in which `results` divide the test set, by its title.

        Folds that each left out a site are not listed, because the table of sites has the same rows.
        """
        tables = {f"By {name}": list(starmap(ResultRow, each.items())) for name, each in (results.by or {}).items()}
        folds = [ResultRow(one.name, one) for one in results.folds or [] if not results.left_out]
        return tables | ({"By fold": folds} if folds else {})

    def tables(self, results: R) -> dict[str, dict[str, Any]]:
        """Return the tables of `results` that W&B gets besides those of subgroups, by key and then by row."""
        return {"folds": {str(one.fold): one for one in results.folds or []}}

    @abstractmethod
    def charts(self, predictions: P) -> dict[str, bytes]:
        """Return the report's charts of `predictions` as SVG, by title."""

    @abstractmethod
    def panels(self, predictions: P) -> dict[str, Panel]:
        """Return the W&B charts of `predictions`, by key."""

    @abstractmethod
    def gallery(self, predictions: P, most_errors: int, most_hits: int) -> Gallery:
        """Choose up to `most_errors` wrong and `most_hits` right samples of `predictions` for the report."""


def with_interval(name: str, block: Figures) -> str:
    """Format the metric `name` of `block`, followed by its 95% interval in brackets if it has one."""
    figure, interval = format_figure(name, getattr(block, name)), format_interval(name, block)
    return f"{figure} ({interval})" if interval else figure


def example_at(
    predictions: BasePredictions, row: int, label: str, predicted: str, remark: str, about: str | None
) -> Example:
    """Return an `Example` with the id and fold of one `row` of `predictions`. The other arguments are its fields."""
    fold = 0 if predictions.fold is None else int(predictions.fold[row])
    return Example(predictions.at(np.array([row])).column("id")[0], fold, label, predicted, remark, about)
