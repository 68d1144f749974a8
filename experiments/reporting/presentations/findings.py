"""Showing the results of a model of several findings, each of which is scored as two classes."""

from itertools import starmap
from typing import Any, ClassVar

from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Results
from chestlab.experiments.reporting.formatting import HEADINGS
from chestlab.experiments.reporting.presentation import Example, Panel, ResultRow
from chestlab.experiments.reporting.presentations.classes import ClassPresentation


class FindingPresentation(ClassPresentation):
    """The `Presentation` for findings, which adds a table with a row for each finding."""

    kind = FindingPredictions.kind
    template = "report_findings.html"
    figures: ClassVar = {"auc": "AUC", "average_precision": "Avg. precision"} | HEADINGS
    side_by_side: ClassVar = [
        (*ClassPresentation.side_by_side[0], "average_precision"),
        ClassPresentation.side_by_side[1],
    ]
    in_subgroups = ("auc", "average_precision", "recall", "specificity")

    def subgroups(self, results: Results) -> dict[str, list[ResultRow]]:
        findings = list(starmap(ResultRow, (results.findings or {}).items()))
        return ({"By finding": findings} if findings else {}) | super().subgroups(results)

    def tables(self, results: Results) -> dict[str, dict[str, Any]]:
        return super().tables(results) | {"findings": dict(results.findings or {})}

    def panels(self, predictions: Predictions) -> dict[str, Panel]:
        return self._curves(predictions)

    def _example(self, scored: Predictions, row: int) -> Example:
        example, finding = super()._example(scored, row), scored.finding[row]  # type: ignore[index]
        return example._replace(label=f"{finding} {example.label}", about=finding)

    def _averaging_note(self, results: Results) -> str:
        return "Figures are means over the scored findings. NPV is the negative predictive value."

    def _at_threshold(self, results: Results) -> str:
        return "Each finding at its threshold"
