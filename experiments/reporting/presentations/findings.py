"""Showing the results of a model of several findings, each of which is scored as two classes."""

from itertools import starmap
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd

from chestlab.datamodules.findings import UNKNOWN
from chestlab.errors import some_of
from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Results
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.reporting.formatting import HEADINGS, format_figure
from chestlab.experiments.reporting.presentation import Cases, Example, Panel, ResultRow, with_interval
from chestlab.experiments.reporting.presentations.classes import ClassPresentation

_SUSPECT = 0.95  # higher than for classes, because each image has many findings that could reach it


class FindingPresentation(ClassPresentation):
    """The `Presentation` for findings, which adds a table with a row for each finding."""

    kind = FindingPredictions.kind
    template = "report_findings.html"
    figures: ClassVar = {"auc": "AUC", "average_precision": "Avg. precision"} | HEADINGS
    headline = "auc"
    in_subgroups = ("auc", "average_precision", "recall", "specificity")

    def subject(self, results: Results) -> str:
        return " and ".join(results.classes) if len(results.classes) < 3 else f"{len(results.classes)} findings"

    def task(self, results: Results) -> str:
        return f"find each of {some_of(results.classes, 4)}"

    def outcome(self, results: Results) -> str:
        aucs = {name: one.auc for name, one in (results.findings or {}).items() if one.auc is not None}
        if not aucs:
            return "No finding is common enough in the test set to be scored."
        within = " within sites" if results.left_out else ""
        sentences = [
            f"Mean AUC{within} {with_interval('auc', results.test)} over {len(aucs)} findings, with its 95% interval."
        ]
        if len(aucs) > 1:
            worst, *_, best = sorted(aucs, key=aucs.__getitem__)
            sentences.append(f"The best is {best} ({aucs[best]:.3f}), and the worst {worst} ({aucs[worst]:.3f}).")
        if results.before:
            sentences.append(f"Before adapting, the mean AUC was {format_figure('auc', results.before.auc)}.")
        return " ".join(sentences)

    def subgroups(self, results: Results) -> dict[str, list[ResultRow]]:
        findings = list(starmap(ResultRow, (results.findings or {}).items()))
        return ({"By finding": findings} if findings else {}) | super().subgroups(results)

    def counts(self, results: Results) -> dict[str, pd.DataFrame]:
        return {}

    def decision(self, card: ModelCard) -> str:
        each = ", ".join(f"{name} {p:.4g}" for name, p in zip(card.classes, np.ravel(card.threshold), strict=True))
        rule = "follows them" if card.rule == "threshold" else "lists each finding above 0.5"
        return f"The thresholds of the findings' probabilities are {each}. Its answer {rule}."

    def cases(self, predictions: Predictions) -> Cases:
        """Describe each sample by the finding on which the model and the label are furthest apart."""
        truth, called, probability = predictions.label, predictions.predicted.astype(int), predictions.probability
        is_known, rows, texts = truth != UNKNOWN, np.arange(len(truth)), predictions.to_table()
        # A finding that is too rare to score may never have been learnt, so the model is no judge of its labels.
        is_scored = np.isin(predictions.classes, cast(FindingPredictions, predictions).scored_findings)
        gaps = np.where(is_known & is_scored, np.abs(truth - probability), -1)
        worst, suspicion = gaps.argmax(axis=1), gaps.max(axis=1).clip(min=0)
        about, own = np.array(predictions.classes, object)[worst], probability[rows, worst]
        table = texts[["label", "predicted"]].assign(
            about=about,
            remark=[f"{name}: p = {value:.3f}" for name, value in zip(about, own, strict=True)],
            wrong=(is_known & (truth != called)).any(axis=1),
            confidence=np.where(called[rows, worst], own, 1 - own),
            suspicion=suspicion,
            suspect=suspicion >= _SUSPECT,
        )
        each = {"truth": truth, "called": called, "probability": probability.astype(float).round(3)}
        findings = {name: values.T.tolist() for name, values in each.items()} | {
            "suspect_from": _SUSPECT,
            "scored": is_scored.tolist(),
        }
        rule = f"A label is suspect if that model contradicts it on a finding with a probability of {_SUSPECT} or more."
        return Cases(table, {}, rule, findings)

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
