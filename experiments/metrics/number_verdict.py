"""The verdict on a model of a number: its metrics, summed up in sentences."""

from collections.abc import Iterator, Mapping

import numpy as np

from chestlab.errors import some_of
from chestlab.experiments.metrics.doubts import Doubt
from chestlab.experiments.metrics.number_predictions import COVERAGE, NumberPredictions
from chestlab.experiments.metrics.results import NumberResults, NumberScores
from chestlab.experiments.metrics.verdict import (
    FEWEST_IN_SUBGROUP,
    caveats,
    column_doubt,
    shortcut_name,
    telling_column,
    where_it_looks,
)

_FEWEST_FOR_MARGIN = 9  # validation groups; the largest of fewer errors is exceeded more than one time in ten
_MOST_SITES_NAMED = 10


def verdict_on_number(
    results: NumberResults, model: NumberPredictions, shortcuts: Mapping[str, NumberPredictions]
) -> list[str]:
    """Return the sentences that sum up `results`, given the predictions of the model and of the shortcuts."""
    median, test = model.as_median(), results.test
    outcome = _outcome(model, median)
    opening = (
        f"The model {outcome} predicting the median of {results.classes[0]}: its mean absolute error "
        f"is {_error(test)}, against {rounded(test.median_mae)}."
    )
    verdict = [opening if outcome == "beats" else Doubt.of("chance", opening), *_of_intervals(results)]
    if sites := [f"{rounded(one.errors.mean())} at {site}" for site, one in model.by_left_out_site().items()]:
        verdict.append(f"With each {results.left_out} left out, its error is {some_of(sites, _MOST_SITES_NAMED)}.")
    if (bias := test.intervals["bias"]) and (bias[0] > 0 or bias[1] < 0):
        verdict.append(
            f"On average its predictions are {rounded(abs(test.bias))} too {'high' if bias[0] > 0 else 'low'}."
        )
    verdict += _against_shortcuts(results, model, shortcuts)
    errors = {name: one.errors.mean() for name, one in shortcuts.items() if _outcome(one, median) == "beats"}
    if errors:
        telling = ", ".join(shortcut_name(name, results) for name in errors)
        verdict.append(f"A model can beat the median here without looking into the lungs, from {telling} alone.")
    gains = {name: test.median_mae - error for name, error in errors.items()}
    if key := telling_column(results, gains, test.median_mae - test.mae):
        score = f"an error of {rounded(errors[key])}, where the model has {rounded(test.mae)}"
        verdict.append(column_doubt(results, key, score))
    return [*verdict, *where_it_looks(results), *_worst_subgroups(results), *caveats(results)]


def rounded(value: float, sign: bool = False) -> str:
    """Format `value` to three significant digits without an exponent. With `sign`, a positive one gets a plus."""
    return np.format_float_positional(value + 0.0, precision=3, fractional=False, trim="-", sign=sign)


def _error(scores: NumberScores) -> str:
    interval = scores.intervals["mae"]
    return rounded(scores.mae) + (f" ({rounded(interval[0])} to {rounded(interval[1])})" if interval else "")


def _outcome(model: NumberPredictions, other: NumberPredictions) -> str:
    difference = other.difference_to(model)["mae"]
    if difference and difference.is_clear:
        return "beats" if difference.value < 0 else "loses to"
    return "cannot be shown to beat" if model.errors.mean() < other.errors.mean() else "does not beat"


def _of_intervals(results: NumberResults) -> Iterator[str]:
    test = results.test
    low, high = test.intervals["coverage"] or (0, 1)
    yield (
        f"Its {COVERAGE:.0%} intervals reach {rounded(test.interval_width / 2)} to each side, and hold "
        f"{test.coverage:.1%} ({100 * low:.1f} to {100 * high:.1f}) of the test values."
    )
    if high < COVERAGE:
        yield Doubt.of(
            "interval",
            "The intervals are too narrow for these images, which may differ from the validation images that set them.",
        )
    if results.val and results.val.groups < _FEWEST_FOR_MARGIN:
        yield f"The validation set has only {results.val.groups} groups, too few for a {COVERAGE:.0%} interval."


def _against_shortcuts(
    results: NumberResults, model: NumberPredictions, shortcuts: Mapping[str, NumberPredictions]
) -> Iterator[str]:
    named: dict[str, list[str]] = {}
    for name, shortcut in shortcuts.items():
        named.setdefault(_outcome(model, shortcut), []).append(
            f"{shortcut_name(name, results)} ({rounded(shortcut.errors.mean())})"
        )
    for verb, titles in sorted(named.items(), reverse=True):  # by the alphabet, which puts the worst news first
        sentence = f"It {verb} the shortcut {'baselines' if len(titles) > 1 else 'baseline'} of {', '.join(titles)}."
        yield sentence if verb == "beats" else Doubt.of("shortcut", sentence)


def _worst_subgroups(results: NumberResults) -> Iterator[str]:
    for column, subgroups in (results.by or {}).items():
        large = {name: one for name, one in subgroups.items() if one.groups >= FEWEST_IN_SUBGROUP}
        if len(large) > 1:
            name, worst = max(large.items(), key=lambda item: item[1].mae)
            yield (
                f"By {column}, it does worst on {name}: an error of {_error(worst)} on {worst.n} {results.level}s, "
                f"of which its intervals hold {worst.coverage:.0%}."
            )
