from itertools import product

import numpy as np
import pytest
from optuna.distributions import FloatDistribution

from chestlab.experiments.tuning.folder import Trial
from chestlab.experiments.tuning.space import Choices, Range
from chestlab.experiments.tuning.strategy import Strategy

SPACE = {"rate": Range(FloatDistribution(1e-4, 1, log=True)), "idle": Choices([[1], [1, 2], None])}


def trial(number, scores, state="complete", **values):
    return Trial(number=number, values=values or {"rate": "auto", "idle": None}, scores=scores, state=state)


@pytest.mark.parametrize(("metric", "sign"), [("auc", 1), ("mae", -1)])
def test_it_homes_in_on_the_best_value_and_names_the_setting_that_matters(metric, sign):
    strategy, trials = Strategy(SPACE, metric, seed=0), [trial(0, [-sign * 1.0])]
    for number in range(1, 24):
        values = strategy.suggest(trials)
        trials.append(trial(number, [-sign * abs(np.log10(values["rate"]) + 3)], **values))
    errors = [abs(one.scores[0]) for one in trials]
    assert np.median(errors[12:]) < 0.6  # that of random values is 1
    assert strategy.winner(trials).number == np.argmin(errors)
    assert strategy.importances(trials)["rate"] > 0.8
    assert strategy.suggest(trials[:10]) == trials[10].values  # so a resumed search goes the same way


def test_a_small_space_is_tried_once_through():
    strategy = Strategy({"a": Choices([1, 2, 3]), "b": Choices([True, False])}, "auc", seed=0)
    trials = [trial(0, [0.5], a=1, b=True)]
    while values := strategy.suggest(trials):
        trials.append(trial(len(trials), [], "failed" if len(trials) == 2 else "running", **values))
    assert sorted(tuple(one.values.values()) for one in trials) == list(product([1, 2, 3], [False, True]))


def test_a_trial_is_pruned_by_its_folds_so_far_however_hard_they_are():
    strategy = Strategy(SPACE, "auc", seed=0)
    complete = [trial(number, [0.9 + gain, 0.6 + gain, 0.7]) for number, gain in enumerate([0, 0.01, 0.02])]
    poor = [[0.9], [0.95, 0.5]]
    for scores in [*poor, [0.92], [0.92, 0.61], [None]]:
        assert strategy.is_poor(trial(3, scores, "running"), complete) == (scores in poor)
    assert not strategy.is_poor(trial(2, [0.1], "running"), complete[:2])  # too few to judge by


def test_only_a_complete_trial_that_is_better_takes_the_place_of_the_defaults():
    trials = [trial(0, [0.8, 0.8]), trial(1, [0.8, 0.8]), trial(2, [0.99], "pruned"), trial(3, [0.99], "failed")]
    assert Strategy(SPACE, "auc", seed=0).winner(trials).number == 0
