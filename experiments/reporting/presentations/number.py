"""Showing the results of a model of a number."""

from typing import ClassVar

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import subgroups
from chestlab.datamodules.layouts.numbers import number_label
from chestlab.experiments.metrics.number_predictions import COVERAGE, NumberPredictions
from chestlab.experiments.metrics.number_verdict import rounded
from chestlab.experiments.metrics.results import NumberResults
from chestlab.experiments.model.card import ModelCard
from chestlab.experiments.reporting.charts import GUIDE, chart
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

_MOST_POINTS = 2000  # in a scatter plot


class NumberPresentation(Presentation[NumberResults, NumberPredictions]):
    """The `Presentation` for a number."""

    kind = NumberPredictions.kind
    template = "report_number.html"
    counted_as = "Value"
    figures: ClassVar = {
        "mae": "MAE",
        "median_mae": "MAE of median",
        "rmse": "RMSE",
        "bias": "Bias",
        "r2": "R²",
        "coverage": "Coverage",
        "interval_width": "Interval width",
    }
    compared = tuple(figures)
    contrasted = ("mae", "rmse")
    choose_by = ("mae", "Val. MAE")
    headline = against_shortcuts = "mae"
    in_subgroups = ("mae", "rmse", "bias", "coverage")
    in_forest = ("mae", "bias", "coverage")

    def subject(self, results: NumberResults) -> str:
        return f"estimating {results.classes[0]}"

    def task(self, results: NumberResults) -> str:
        return f"estimate {results.classes[0]}"

    def outcome(self, results: NumberResults) -> str:
        test = results.test
        before = f" Before adapting, the error was {rounded(results.before.mae)}." if results.before else ""
        return (
            f"Mean absolute error {with_interval('mae', test)}, with its 95% interval, where always guessing the "
            f"median gives {rounded(test.median_mae)}. {test.coverage:.0%} of the true values lie within "
            f"{rounded(test.interval_width / 2)} of the estimate.{before}"
        )

    def note(self, results: NumberResults) -> str:
        return (
            f"MAE is the mean absolute error, RMSE the root mean squared error, and bias the mean of predicted minus "
            f"true, all in the unit of {results.classes[0]}. Coverage is the share of true values that lie between "
            f"`predicted_low` and `predicted_high`, which should be {COVERAGE:.0%}."
        )

    def rows(self, results: NumberResults) -> list[ResultRow]:
        blocks = {"Model": results.test, "Before adapting": results.before}
        return [ResultRow(title, block) for title, block in blocks.items() if block]

    def calibrated(self, results: NumberResults) -> str:
        return (
            f"A {COVERAGE:.0%} interval for each estimate was set on the validation set, by split conformal prediction."
        )

    def decision(self, card: ModelCard) -> str:
        return f"Each estimate has a {COVERAGE:.0%} interval, which reaches {rounded(card.margin or 0)} to each side."

    def cases(self, predictions: NumberPredictions) -> Cases:
        ends = zip(predictions.predicted_low, predictions.predicted_high, strict=True)
        table = pd.DataFrame(
            {
                "label": list(map(number_label, predictions.label)),
                "predicted": list(map(rounded, predictions.predicted)),
                "remark": [f"{rounded(low)} to {rounded(high)}" for low, high in ends],
                "wrong": ~predictions.is_covered,
                "suspicion": predictions.errors,
                "suspect": predictions.errors > predictions.predicted_high - predictions.predicted_low,
            }
        )
        rule = "An error is a label outside the estimate's interval, and a suspect label lies over twice as far out."
        return Cases(table, {"Label": subgroups(table["label"])}, rule)

    def charts(self, predictions: NumberPredictions) -> dict[str, bytes]:
        charts, shown = dict[str, bytes](), _some_of(predictions)
        with chart(charts, "Predicted against true", f"True {shown.classes[0]}", "Predicted") as axes:
            ends = [shown.label.min(), shown.label.max()]
            axes.plot(ends, ends, **GUIDE)  # type: ignore[arg-type]
            for rows, name in [(shown.is_covered, "in its interval"), (~shown.is_covered, "outside")]:
                axes.plot(shown.label[rows], shown.predicted[rows], ".", markersize=4, alpha=0.6, label=name)
            axes.legend(loc="upper left", handletextpad=0)
        with chart(charts, "Errors", "Predicted minus true (dotted: the interval)", "Count") as axes:
            axes.hist(predictions.predicted - predictions.label, bins=25)
            for sign in (-1, 1):
                axes.axvline(sign * (predictions.predicted_high - predictions.predicted).mean(), **GUIDE)  # type: ignore[arg-type]
        return charts

    def panels(self, predictions: NumberPredictions) -> dict[str, Panel]:
        shown = _some_of(predictions)
        points = {"True": shown.label, "Predicted": shown.predicted}
        return {"test/predicted_against_true": Panel("scatter", "Predicted against true", points)}

    def gallery(self, predictions: NumberPredictions, most_errors: int, most_hits: int) -> Gallery:
        """Choose the samples for the report. A sample counts as an error if its true value is outside its interval."""

        def example(row: int) -> Example:
            label, predicted, low, high = (
                rounded(getattr(predictions, name)[row])
                for name in ("label", "predicted", "predicted_low", "predicted_high")
            )
            return example_at(predictions, row, label, predicted, f"({low} to {high})", None)

        best_first = np.argsort(predictions.errors, kind="stable")
        missed, held = (best_first[predictions.is_covered[best_first] == is_covered] for is_covered in (False, True))
        return Gallery(
            list(map(example, missed[::-1][:most_errors])), len(missed), list(map(example, held[:most_hits]))
        )


def _some_of(predictions: NumberPredictions) -> NumberPredictions:
    return predictions.at(np.sort(np.random.default_rng(0).permutation(len(predictions.label))[:_MOST_POINTS]))
