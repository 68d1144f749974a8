"""What Optuna decides: which values to try next, which trials to give up, and which settings mattered.

Its study is built anew from the trials' files for each question. So there is no database to lock or to damage, and a
search that is resumed goes on as it would have.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log

import numpy as np
import optuna
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from chestlab.experiments.tuning.folder import Trial
from chestlab.experiments.tuning.space import Space, Values

# The metrics that a search can go by, and whether more is better. The first that the target has is the default.
SIGNS = {"auc": 1, "balanced_accuracy": 1, "accuracy": 1, "f1": 1, "mae": -1, "rmse": -1}
FEWEST_FOR_IMPORTANCE = 8

_RANDOM_TRIALS = 6
_COMPLETE_BEFORE_PRUNING = 3
_GUIDED_DRAWS, _MOST_DRAWS = 5, 300  # to find values that no trial has had
# Optuna ignores failed trials, and would go on drawing values like theirs. Pruned ones count as poor.
_STATES = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.PRUNED,
}


@dataclass(frozen=True)
class Strategy:
    """Searches `space` for the best `metric`. The methods take all `trials` so far, of which the first is trial 0."""

    space: Space
    metric: str
    seed: int

    def gain(self, trial: Trial, defaults: Trial, folds: int | None = None) -> float | None:
        """Return how much better `trial` is than the trial `defaults`, as `Trial.minus` does for `folds`."""
        difference = trial.minus(defaults, folds)
        return None if difference is None else SIGNS[self.metric] * difference

    def winner(self, trials: Sequence[Trial]) -> Trial:
        """Return the best trial that ran every fold. Of equals it is the earliest, and so trial 0 if none is better."""
        complete = [trial for trial in trials if trial.state == "complete"]
        return max(complete, key=lambda trial: self.gain(trial, trials[0]) or 0)

    def suggest(self, trials: Sequence[Trial]) -> Values | None:
        """Return values that none of the `trials` has had, or None if the space seems to have no more."""
        study = _study([self._as_optuna(trial, trials[0]) for trial in trials])
        distributions = {key: one.distribution for key, one in self.space.items()}
        seeds = np.random.default_rng([self.seed, len(trials)]).integers(2**31, size=_MOST_DRAWS).tolist()
        for draw, seed in enumerate(seeds):
            if draw < _GUIDED_DRAWS:
                study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
            else:
                study.sampler = optuna.samplers.RandomSampler(seed)
            drawn = study.ask(distributions).params
            values = {key: one.value_of(drawn[key]) for key, one in self.space.items()}
            if all(values != trial.values for trial in trials):
                return values
        return None

    def is_poor(self, trial: Trial, trials: Sequence[Trial]) -> bool:
        """Return whether `trial`, over its folds so far, is behind the median of the complete `trials` there."""
        gain = self.gain(trial, trials[0])
        if trial.number == 0 or gain is None:
            return False
        study = _study([self._as_optuna(one, trials[0]) for one in trials if one.state == "complete"])
        # The pruner judges a trial by its best step, so it is shown only the latest, which covers the earlier ones.
        latest = optuna.trial.create_trial(state=TrialState.RUNNING, intermediate_values={len(trial.scores): gain})
        return optuna.pruners.MedianPruner(n_startup_trials=_COMPLETE_BEFORE_PRUNING).prune(study, latest)

    def importances(self, trials: Sequence[Trial]) -> dict[str, float]:
        """Return each setting's share in how the `trials` differ, by fANOVA. With too few trials it is empty."""
        gains = [(trial, self.gain(trial, trials[0])) for trial in trials if trial.state in ("complete", "pruned")]
        known = [self._frozen(trial, TrialState.COMPLETE, gain) for trial, gain in gains if gain is not None]
        known = [_on_linear_scales(one) for one in known if len(one.params) == len(self.space)]
        if len(known) < FEWEST_FOR_IMPORTANCE or len({one.value for one in known}) == 1:
            return {}
        evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=32, seed=self.seed)
        try:
            shares = optuna.importance.get_param_importances(_study(known), evaluator=evaluator)
        except RuntimeError:  # no tree of its forest found anything to explain
            return {}
        return {key: float(share) for key, share in shares.items()}

    def _as_optuna(self, trial: Trial, defaults: Trial) -> FrozenTrial:
        gains = {folds: self.gain(trial, defaults, folds) for folds in range(1, len(trial.scores) + 1)}
        value = (self.gain(trial, defaults) or 0) if trial.state == "complete" else None
        steps = {folds: gain for folds, gain in gains.items() if gain is not None}
        return self._frozen(trial, _STATES[trial.state], value, steps)

    def _frozen(
        self, trial: Trial, state: TrialState, value: float | None, steps: dict[int, float] | None = None
    ) -> FrozenTrial:
        """A value of trial 0 may lie outside the space, and is then left out."""
        drawn = {key: one.as_drawn(trial.values[key]) for key, one in self.space.items()}
        params = {key: one for key, one in drawn.items() if one is not None}
        distributions = {key: self.space[key].distribution for key in params}
        return optuna.trial.create_trial(
            state=state, value=value, params=params, distributions=distributions, intermediate_values=steps
        )


def _on_linear_scales(trial: FrozenTrial) -> FrozenTrial:
    """fANOVA weighs a range evenly even if it was searched on a log scale, and so would overlook its lower end."""
    params, distributions = dict(trial.params), dict(trial.distributions)
    for key, one in trial.distributions.items():
        if isinstance(one, FloatDistribution | IntDistribution) and one.log:
            params[key], distributions[key] = log(params[key]), FloatDistribution(log(one.low), log(one.high))
    return optuna.trial.create_trial(value=trial.value, params=params, distributions=distributions)


def _study(trials: Sequence[FrozenTrial]) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # or it announces each study
    study = optuna.create_study(direction="maximize")
    optuna.logging.set_verbosity(verbosity)
    study.add_trials(trials)
    return study
