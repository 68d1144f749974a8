"""Showing a search: in the terminal as it goes, and at its end as report.html and trials.csv."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter
from rich.table import Table

from chestlab.experiments.reporting.charts import GUIDE, chart
from chestlab.experiments.reporting.formatting import INTERVAL_NOTE, format_difference, format_figure, format_interval
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.rendering import write_page
from chestlab.experiments.store.tables import write_csv
from chestlab.experiments.tuning.folder import Trial
from chestlab.experiments.tuning.outcome import SearchResult, metric_in_words
from chestlab.experiments.tuning.search import Search, Start
from chestlab.experiments.tuning.space import Range
from chestlab.experiments.tuning.strategy import FEWEST_FOR_IMPORTANCE, SIGNS
from chestlab.ownership import make_way, remember
from chestlab.settings import as_typed
from chestlab.terminal import notify, say

_MARKERS = {"complete": "o", "pruned": "x"}


def announce(search: Search, start: Start) -> None:
    """Print what `search` is about to do, from its `start`."""
    split = start.defaults.data.split
    tested, level = (split.images.rows["split"] == "test").sum(), split.images.level
    say(f"Tuning {search.config.recipe}, {search.config.profile} profile -> {start.folder.path}", "bold")
    say(f"{tested} of the {len(split.images)} {level}s are put aside as the test set: {split.description}.")
    say(f"{_how_trials_are_scored(search, start)} The search varies {', '.join(search.space)}.")
    for notice in start.defaults.data.notices:
        notify(notice)


def describe_trial(trial: Trial, defaults: Trial, start: Start) -> str:
    """Return a line that says how `trial` has ended, beside the trial `defaults` of the search with this `start`."""
    metric = start.strategy.metric
    values = " ".join(f"--{key} {_briefly(value)}" for key, value in trial.values.items())
    if trial.state == "failed":
        return f"Trial {trial.number} failed with {values}. {trial.cause}"
    beside = f", {_signed(metric, trial.minus(defaults))} on the recipe's own" if trial.number else ""
    if trial.state == "pruned":
        return f"Trial {trial.number}: pruned after {len(trial.scores)} of {len(start.inner)} folds{beside}; {values}"
    score = f"{metric_in_words(metric)} {format_figure(metric, trial.score)}"
    return f"Trial {trial.number}: inner {score}{beside}; {values}"


def report_search(search: Search, start: Start, outcome: SearchResult) -> None:
    """Write the trials.csv and report.html of the `search` with this `start`, and print its `outcome`."""
    table, page = outcome.path / "trials.csv", outcome.path / "report.html"
    make_way([table, page])
    trials = outcome.trials.assign(**{key: outcome.trials[key].map(_briefly) for key in search.space})
    write_csv(table, trials)
    settings = [
        (key, _briefly(outcome.settings[key]), _briefly(search.default_values[key]), outcome.importances.get(key))
        for key in outcome.importances or search.space
    ]
    write_page(
        page,
        "search.html",
        outcome=outcome,
        recipe=search.config.recipe,
        metric=metric_in_words(outcome.metric),
        method=_how_trials_are_scored(search, start),
        figures=_test_rows(outcome),
        interval_note=INTERVAL_NOTE,
        settings=settings,
        fewest=FEWEST_FOR_IMPORTANCE,
        charts=_charts(search, outcome),
        keys=list(search.space),
        trials=[_trial_row(row, outcome.metric) for row in _best_first(trials, outcome.metric).to_dict("records")],
    )
    remember(table, page)

    say("")
    synthetic = "SYNTHETIC DATA. " if outcome.results.synthetic else ""
    for number, sentence in enumerate(outcome.verdict):
        say(sentence if number else synthetic + sentence, "" if number else "bold")
    shown = Table("Setting", "Winner", "Recipe's own", "Importance" if outcome.importances else "", box=None)
    for key, winner, own, share in settings:
        shown.add_row(key, winner, own, "" if share is None else f"{share:.0%}")
    say(shown)
    say(f"The winner's run is {start.folder.best.path}. Report of the search: {page}")


def _how_trials_are_scored(search: Search, start: Start) -> str:
    column, name = search.config.leave_out, metric_in_words(start.strategy.metric)
    folds = f"each {column} of the rest left out in turn" if column else f"{len(start.inner)} folds of the rest"
    return f"A trial's score is its mean {name} over {folds}."


def _briefly(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else as_typed(value)


def _signed(metric: str, difference: float | None) -> str:
    if difference is None or np.isnan(difference):
        return "undefined"
    return format_difference(metric, (difference, difference, difference)).partition(" ")[0]


def _test_rows(outcome: SearchResult) -> list[dict[str, Any]]:
    presentation = PRESENTATIONS[outcome.results.kind]
    runs = [outcome.results, outcome.default_results] if outcome.winner else [outcome.results]
    return [
        {
            "title": presentation.figures[name],
            "cells": [(format_figure(name, getattr(one.test, name)), format_interval(name, one.test)) for one in runs],
            "difference": format_difference(name, outcome.differences.get(name)),
        }
        for name in dict.fromkeys([outcome.metric, *presentation.in_subgroups])
    ]


def _best_first(trials: pd.DataFrame, metric: str) -> pd.DataFrame:
    order = trials.assign(is_short=trials["state"] != "complete", loss=-SIGNS[metric] * trials["difference"])
    return trials.loc[order.sort_values(["is_short", "loss", "trial"]).index]


def _trial_row(row: dict[str, Any], metric: str) -> dict[str, Any]:
    score, difference = row[f"inner_{metric}"], row["difference"]
    return row | {
        "score": "" if pd.isna(score) else format_figure(metric, score),
        "difference": "" if pd.isna(difference) else _signed(metric, difference),
    }


def _charts(search: Search, outcome: SearchResult) -> dict[str, bytes]:
    charts, trials = dict[str, bytes](), outcome.trials.dropna(subset="difference")
    label = f"{metric_in_words(outcome.metric)} minus trial 0's"
    with chart(charts, "In the order of the trials", "Trial", label) as axes:
        _draw(axes, trials["trial"], trials, outcome.winner)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(handletextpad=0, frameon=True, fontsize=8)
    for key in outcome.importances or search.space:
        dimension, values = search.space[key], trials[key]
        with chart(charts, key, key.rpartition(".")[2], label) as axes:
            if isinstance(dimension, Range):
                _draw(axes, pd.to_numeric(values, errors="coerce"), trials, outcome.winner)
                if dimension.distribution.log:
                    axes.set_xscale("log")
                    # The default labels are formulas, which the charts do not parse.
                    axes.xaxis.set_major_formatter("{x:g}")
                    axes.xaxis.set_minor_formatter(NullFormatter())
            else:
                places = _places([*dimension.values, *values])
                _draw(axes, values.map(_briefly).map(places), trials, outcome.winner)
                axes.set_xticks(list(places.values()), [text[-36 // len(places) :] for text in places])
                axes.set_xlim(-0.5, len(places) - 0.5)
    return charts


def _places(values: list[Any]) -> Mapping[str, int]:
    return {text: place for place, text in enumerate(dict.fromkeys(map(_briefly, values)))}


def _draw(axes: Axes, places: pd.Series, trials: pd.DataFrame, winner: int) -> None:
    axes.axhline(0, **GUIDE)  # type: ignore[arg-type]
    axes.set_position((0.25, 0.17, 0.71, 0.79))  # small differences have long labels
    for state, marker in _MARKERS.items():
        rows = trials["state"] == state
        axes.plot(places[rows], trials["difference"][rows], marker, markersize=4, alpha=0.8, label=state)
    rows = trials["trial"] == winner
    axes.plot(places[rows], trials["difference"][rows], "o", markersize=10, fillstyle="none", label="winner")
