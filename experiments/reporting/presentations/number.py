"""Showing the results of a model of a number."""

from typing import ClassVar

import numpy as np

from chestlab.experiments.metrics.number_predictions import COVERAGE, NumberPredictions
from chestlab.experiments.metrics.number_verdict import rounded
from chestlab.experiments.metrics.results import NumberResults
from chestlab.experiments.reporting.charts import GUIDE, chart
from chestlab.experiments.reporting.presentation import Example, Gallery, Panel, Presentation, ResultRow, example_at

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
    side_by_side: ClassVar = [("mae", "rmse", "bias"), ("median_mae", "r2", "coverage", "interval_width")]
    in_subgroups = ("mae", "rmse", "bias", "coverage")
    in_forest = ("mae", "bias", "coverage")

    def note(self, results: NumberResults) -> str:
        return (
            f"MAE is the mean absolute error, RMSE the root mean squared error, and bias the mean of predicted minus "
            f"true, all in the unit of {results.classes[0]}. Coverage is the share of true values that lie between "
            f"`predicted_low` and `predicted_high`, which should be {COVERAGE:.0%}."
        )

    def rows(self, results: NumberResults) -> list[ResultRow]:
        return [ResultRow("Model", results.test)]

    def charts(self, predictions: NumberPredictions) -> dict[str, str]:
        charts, shown = dict[str, str](), _some_of(predictions)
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
