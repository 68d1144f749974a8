"""How results are shown. `experiments.reporting.presentations` has a subclass for each kind of `Target`."""

from abc import ABC, abstractmethod
from itertools import starmap
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import AnyResults, Figures

R = TypeVar("R", bound=AnyResults)
P = TypeVar("P", bound=BasePredictions)

_SHORTCUTS = {
    "thumbnail_lookup": "Nearest 32x32 thumbnail",
    "border": "Image border alone",
    "file_properties": "File size and format alone",
    "site": "Site alone",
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
        side_by_side: The figures of each table in the terminal. Baselines have the first two.
        in_subgroups: The figures of a subgroup in the terminal. The first has its interval.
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
    side_by_side: ClassVar[list[tuple[str, ...]]]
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
    def note(self, results: R) -> str:
        """Return the sentences that say how to read the metrics in `results`."""

    @abstractmethod
    def rows(self, results: R) -> list[ResultRow]:
        """Return the rows of the main table of `results`: the model, and then its parts and other ways to score it."""

    def baseline_rows(self, results: R) -> list[ResultRow]:
        """Return a row for each shortcut baseline in `results`."""
        return [ResultRow(_SHORTCUTS[key], block) for key, block in (results.shortcuts or {}).items()]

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
    def charts(self, predictions: P) -> dict[str, str]:
        """Return the report's charts of `predictions` as data URLs, by title."""

    @abstractmethod
    def panels(self, predictions: P) -> dict[str, Panel]:
        """Return the W&B charts of `predictions`, by key."""

    @abstractmethod
    def gallery(self, predictions: P, most_errors: int, most_hits: int) -> Gallery:
        """Choose up to `most_errors` wrong and `most_hits` right samples of `predictions` for the report."""


def example_at(
    predictions: BasePredictions, row: int, label: str, predicted: str, remark: str, about: str | None
) -> Example:
    """Return an `Example` with the id and fold of one `row` of `predictions`. The other arguments are its fields."""
    fold = 0 if predictions.fold is None else int(predictions.fold[row])
    return Example(predictions.at(np.array([row])).column("id")[0], fold, label, predicted, remark, about)
