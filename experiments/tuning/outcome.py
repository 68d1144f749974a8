"""What a finished search found, and whether the test set bears it out."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from chestlab.experiments.evaluation.pooling import pool_predictions, shared_predictions
from chestlab.experiments.metrics.results import AnyResults, Difference
from chestlab.experiments.reporting.formatting import format_difference, format_figure
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.tuning.folder import Trial
from chestlab.experiments.tuning.search import Search, Start
from chestlab.experiments.tuning.strategy import SIGNS

_IN_WORDS = {"balanced_accuracy": "balanced accuracy", "accuracy": "accuracy"}


class SearchResult(NamedTuple):
    """The result of `tune`. Like its folder, it stands for the winner wherever a run is named.

    Attributes:
        path: The search's folder. The winner's run is `path / "best"`.
        metric: The metric that chose the winner.
        winner: The number of the winning trial. It is 0 if none beat the recipe's own settings.
        settings: The winner's value for each setting of the space, by dotted key.
        results: The winner's results on the test set.
        default_results: Those of the recipe's own settings.
        differences: Each metric of the winner minus that of the recipe's own settings on the test set, with its paired
            95% interval. It is empty if the winner is trial 0.
        trials: The rows of trials.csv.
        importances: Each setting's share in how the trials differ. It is empty if there are too few trials.
        verdict: Sentences that say what the search gained. The first is the headline.
    """

    path: Path
    metric: str
    winner: int
    settings: dict[str, Any]
    results: AnyResults
    default_results: AnyResults
    differences: dict[str, Difference | None]
    trials: pd.DataFrame
    importances: dict[str, float]
    verdict: list[str]


def outcome_of(search: Search, start: Start) -> SearchResult:
    """Read the outcome of the finished `search` from the folder of its `start`."""
    folder, strategy = start.folder, start.strategy
    trials = folder.trials()
    winner, results = strategy.winner(trials), folder.best.results()
    default_results, differences = results, {}
    if winner.number:
        tables = pool_predictions([folder.defaults]), pool_predictions([folder.best])
        before, after = shared_predictions(*tables, results.positive)
        default_results, differences = folder.defaults.results(), before.difference_to(after)
    outcome = SearchResult(
        folder.path,
        strategy.metric,
        winner.number,
        winner.values,
        results,
        default_results,
        {name: differences[name] for name in PRESENTATIONS[results.kind].compared if name in differences},
        _table(trials, strategy.metric, len(start.inner)),
        strategy.importances(trials),
        [],
    )
    return outcome._replace(verdict=_on_the_test_set(outcome) + _on_the_trials(search, start, trials, winner))


def metric_in_words(metric: str) -> str:
    """Return the name of `metric` as it stands in a sentence."""
    return _IN_WORDS.get(metric, metric.upper())


def _table(trials: list[Trial], metric: str, folds: int) -> pd.DataFrame:
    rows = [
        {"trial": trial.number, "state": trial.state}
        | {f"inner_{metric}": trial.score if trial.state == "complete" else None, "difference": trial.minus(trials[0])}
        | {f"fold_{fold}": trial.scores[fold] if fold < len(trial.scores) else None for fold in range(folds)}
        for trial in trials
    ]
    table = pd.DataFrame(rows)
    settings = pd.DataFrame([trial.values for trial in trials], dtype=object)
    table = table.astype(dict.fromkeys(table.columns[2:], float))
    return pd.concat([table, settings], axis=1).assign(cause=[trial.cause for trial in trials])


def _on_the_test_set(outcome: SearchResult) -> list[str]:
    metric, name = outcome.metric, metric_in_words(outcome.metric)
    ours, theirs = (
        format_figure(metric, getattr(one.test, metric)) for one in (outcome.results, outcome.default_results)
    )
    if not outcome.winner:
        return [
            "The search gained nothing: no trial beat the recipe's own settings on the inner folds.",
            f"So the run in best/ has those settings. Its {name} on the test set is {ours}.",
        ]
    difference = outcome.differences[metric]
    if difference is None or not difference.is_clear:
        headline = "The search gained nothing that the test set can show."
    elif difference.value * SIGNS[metric] > 0:
        headline = "The search found better settings than the recipe's own."
    else:
        headline = "The search gained nothing: on the test set, its winner is worse than the recipe's own settings."
    return [
        headline,
        f"On the test set, the {name} of trial {outcome.winner} is {ours}, and that of the recipe's own settings is "
        f"{theirs}. The difference is {format_difference(metric, difference)}.",
    ]


def _on_the_trials(search: Search, start: Start, trials: list[Trial], winner: Trial) -> list[str]:
    metric, sentences = start.strategy.metric, []
    if winner.number:
        ours, theirs = (format_figure(metric, one.score) for one in (winner, trials[0]))
        sentences.append(
            f"On the inner folds they scored {ours} and {theirs}. The winner was picked from {len(trials)} trials by "
            "that score, which therefore flatters it. Report the test score."
        )
    if failed := [trial for trial in trials if trial.state == "failed"]:
        sentences.append(f"{len(failed)} of the {len(trials)} trials failed, and trials.csv says why.")
    if (column := search.config.leave_out) and not start.defaults.data.split.given:
        sentences.append(
            f"Each trial was scored on a {column} that it had not seen. The test set is drawn from every {column}, so "
            "it does not show how the winner does at a new one."
        )
    if earlier := start.folder.earlier_winners():
        sentences.append(
            f"The search was extended after its test set had been scored, so {len(earlier) + 1} winners have now been "
            "tested. The others are in earlier/. Do not choose among them by their test scores."
        )
    return sentences
