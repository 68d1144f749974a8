"""Showing the results of a model of classes."""

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve, roc_curve

from chestlab.errors import some_of
from chestlab.experiments.metrics.classification import METRICS
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Results
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.reporting.charts import prediction_charts
from chestlab.experiments.reporting.formatting import HEADINGS, WITHIN_SITES, WITHIN_SITES_NOTE, format_figure
from chestlab.experiments.reporting.presentation import (
    Cases,
    Example,
    Gallery,
    Panel,
    Presentation,
    ResultRow,
    example_at,
    with_interval,
)

_CURVE_POINTS = 200
_SUSPECT = 0.8  # the probability of the other classes from which a label is suspect
_MOST_NAMED = 4  # classes in a title


class ClassPresentation(Presentation[Results, Predictions]):
    """The `Presentation` for classes."""

    kind = Predictions.kind
    template = "report_classes.html"
    counted_as = "Class"
    figures = HEADINGS
    compared = METRICS
    contrasted = ("accuracy", "auc")
    choose_by = ("balanced_accuracy", "Val. balanced")
    headline = against_shortcuts = "balanced_accuracy"
    in_subgroups = ("balanced_accuracy", "auc", "recall", "specificity")
    in_forest = ("balanced_accuracy", "recall", "specificity", "auc")
    forest_range = (0, 1)
    sites_note = f"{WITHIN_SITES_NOTE} So is a difference in AUC."

    def settings(self, results: Results) -> dict[str, str]:
        return {"Positive": results.positive or "none", "Rule": results.rule.replace("_", " ")}

    def headings(self, results: Results) -> dict[str, str]:
        return self.figures | {"auc": WITHIN_SITES} if results.left_out else self.figures

    def subject(self, results: Results) -> str:
        if len(results.classes) > _MOST_NAMED:
            return f"{len(results.classes)} classes"
        *others, last = sorted(results.classes, key=lambda name: name != results.positive)
        return f"{', '.join(others)} or {last}" if others else last

    def task(self, results: Results) -> str:
        first, *others = sorted(results.classes, key=lambda name: name != results.positive)
        return f"tell {first} from {some_of(others, 8)}" if others else f"recognise {first}"

    def outcome(self, results: Results) -> str:
        test, parts = results.test, []
        if test.auc is not None:
            parts.append(f"{'AUC within sites' if results.left_out else 'AUC'} {with_interval('auc', test)}")
        parts.append(f"balanced accuracy {with_interval('balanced_accuracy', test)}")
        figures = ", ".join(parts)
        sentences = [f"{figures[0].upper()}{figures[1:]}, with 95% intervals."]
        binary = results.positive_vs_rest or test
        if results.positive and binary.recall is not None and binary.specificity is not None:
            sentences.append(
                f"It finds {binary.recall:.0%} of {results.positive}, with a false alarm for "
                f"{1 - binary.specificity:.0%} of the rest."
            )
        if results.before:
            before = format_figure("balanced_accuracy", results.before.balanced_accuracy)
            sentences.append(f"Before adapting, the balanced accuracy was {before}.")
        return " ".join(sentences)

    def note(self, results: Results) -> str:
        note = f"{self._rule_note(results)} {self._averaging_note(results)}"
        if results.pooled is None:
            return note
        return (
            f"{note} {WITHIN_SITES_NOTE} Pooled over the sites, which ranks one model's probabilities "
            f"against another's, it is {format_figure('auc', results.pooled.auc)}."
        )

    def rows(self, results: Results) -> list[ResultRow]:
        blocks = [
            ("Network + head" if results.network else "Model", results.test),
            ("Before adapting", results.before),
            ("Network alone", results.network),
            (f"{results.positive} against the rest", results.positive_vs_rest),
            *((f"{name} against the rest", block) for name, block in (results.by_class or {}).items()),
            ("Per patient", results.per_patient),
            (self._at_threshold(results), results.operating_point),
            *((f"Node {name}: {' or '.join(one.classes)}", one) for name, one in (results.nodes or {}).items()),
        ]
        return [ResultRow(title, block) for title, block in blocks if block]

    def counts(self, results: Results) -> dict[str, pd.DataFrame]:
        table = pd.DataFrame(results.confusion, results.classes, [f"predicted {name}" for name in results.classes])
        return {"confusion": table.reset_index(names="true")}

    def calibrated(self, results: Results) -> str:
        point = results.operating_point
        if not point or not point.target_sensitivity:
            return "Probabilities were calibrated on the validation set."
        main = "the threshold" if results.rule == "threshold" else "the most probable answer"
        return (
            "Probabilities were calibrated on the validation set, where a threshold was also chosen for a sensitivity "
            f"of {100 * point.target_sensitivity:g}%. The main figures are for {main}."
        )

    def decision(self, card: ModelCard) -> str:
        if not card.positive:
            return "It answers with the most probable class, and has no threshold."
        rule = "follows it" if card.rule == "threshold" else "is the most probable class"
        return f"Its threshold for {card.positive} is a probability of {card.threshold:.4g}, and its answer {rule}."

    def cases(self, predictions: Predictions) -> Cases:
        label, predicted = (
            pd.Categorical.from_codes(codes, predictions.classes)
            for codes in (predictions.label, predictions.predicted)
        )
        table = {
            "label": label.astype(str),
            "predicted": predicted.astype(str),
            "remark": [f"p = {value:.3f}" for value in predictions.confidence],
            "wrong": predictions.label != predictions.predicted,
            "confidence": predictions.confidence,
            "suspicion": predictions.errors,
            "suspect": predictions.errors >= _SUSPECT,
        }
        rule = f"A label is suspect if that model gives it a probability of {1 - _SUSPECT:.1f} or less."
        return Cases(pd.DataFrame(table), {"Label": label, "Predicted": predicted}, rule)

    def charts(self, predictions: Predictions) -> dict[str, bytes]:
        return prediction_charts(predictions)

    def panels(self, predictions: Predictions) -> dict[str, Panel]:
        counted = {"y_true": predictions.label.tolist(), "preds": predictions.predicted.tolist()}
        confusion = Panel("confusion", "Confusion matrix", counted | {"class_names": predictions.classes})
        return {"test/confusion_matrix": confusion} | self._curves(predictions)

    def gallery(self, predictions: Predictions, most_errors: int, most_hits: int) -> Gallery:
        scored = predictions.for_scoring()
        by_confidence = np.argsort(-scored.confidence, kind="stable")
        wrong = (scored.label != scored.predicted)[by_confidence]
        is_positive = scored.label[by_confidence] == scored.positive_index if scored.positive else True
        return Gallery(
            [self._example(scored, row) for row in by_confidence[wrong][:most_errors]],
            int(wrong.sum()),
            [self._example(scored, row) for row in by_confidence[~wrong & is_positive][:most_hits]],
        )

    def _example(self, scored: Predictions, row: int) -> Example:
        label, predicted = scored.classes[scored.label[row]], scored.classes[scored.predicted[row]]
        return example_at(scored, row, label, predicted, f"with p = {scored.confidence[row]:.3f}", None)

    def _curves(self, predictions: Predictions) -> dict[str, Panel]:
        panels, each = {}, predictions.each_against_the_rest()
        for name, binary in ({"": predictions.positive_vs_rest()} if predictions.positive else each).items():
            if len(set(binary.label)) < 2:
                continue
            false_alarms, hits, _ = roc_curve(binary.label, binary.probability[:, 1])
            precision, recall, _ = precision_recall_curve(binary.label, binary.probability[:, 1])
            suffix, of_class = (f"_{predictions.classes.index(name)}", f" for {name}") if name else ("", "")
            if predictions.left_out is not None:
                of_class += ", pooled over the sites' models"
            panels[f"test/roc{suffix}"] = _curve(
                f"ROC{of_class}", {"False positive rate": false_alarms, "Sensitivity": hits}
            )
            panels[f"test/precision_recall{suffix}"] = _curve(
                f"Precision-recall{of_class}", {"Recall": recall, "Precision": precision}
            )
        return panels

    def _averaging_note(self, results: Results) -> str:
        if len(results.classes) == 2 and results.positive:
            return (
                "Precision, sensitivity, specificity, F1 and negative predictive value (NPV) "
                f"are for {results.positive}."
            )
        return "Figures are means over the classes. NPV is the negative predictive value."

    def _rule_note(self, results: Results) -> str:
        if results.operating_point is None:
            return "Every figure is for the most probable class."
        at_threshold = self._at_threshold(results)
        if results.rule == "threshold":
            return (
                f"The model calls {at_threshold}, and `predicted` follows that rule. Only the network alone and the "
                "nodes take the most probable class."
            )
        return (
            "The model takes the most probable class, and `predicted` follows that rule. Only the row "
            f"'{at_threshold}' uses the threshold, as the column `above_threshold` does."
        )

    def _at_threshold(self, results: Results) -> str:
        point = results.operating_point
        # Folds that share a test set are scored as one ensemble, at its one threshold.
        is_pooled = results.before or results.is_out_of_fold
        where = "each fold's threshold" if is_pooled or not point else f"p ≥ {point.threshold:.3g}"
        return f"{results.positive} at {where}"


def _curve(title: str, axes: dict[str, np.ndarray]) -> Panel:
    count = min(map(len, axes.values()))
    kept = np.unique(np.linspace(0, count - 1, _CURVE_POINTS).round().astype(int))
    return Panel("line", title, {name: values[kept] for name, values in axes.items()})
