"""Carrying out a search: rounds of trials on inner folds, and then the winner and the defaults on the test set.

In each round, every trial under way runs its next fold. Between rounds, poor trials are pruned and new ones begin.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from chestlab.errors import ChestlabError, DataChangedError, ReportedByLeader
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.distributed.workers import Workers, open_workers
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.run.finish_trial import trial_scores
from chestlab.experiments.run.preparation import Prepared
from chestlab.experiments.run.runner import on_ranks, run_each
from chestlab.experiments.run.side_by_side import RunsFailed
from chestlab.experiments.stages.training import TrainingStage
from chestlab.experiments.store.skipped_rows import write_skipped
from chestlab.experiments.tuning.folder import Trial, free_space
from chestlab.experiments.tuning.outcome import outcome_of
from chestlab.experiments.tuning.report import announce, describe_trial, report_search
from chestlab.experiments.tuning.search import Search, Start, prepare_final, prepare_fold, start_search
from chestlab.experiments.tuning.tracking import SearchTracker
from chestlab.terminal import notify, say

_MOST_FAILURES_IN_A_ROW = 10


def run_search(search: Search, cluster: Cluster, out: Path | None = None, reuse: Sequence[Path] = ()) -> Start:
    """Start, resume or extend a search, and report its outcome. All ranks must call this together.

    The arguments are those of `start_search`.

    Returns:
        The search's start, whose folder now holds the results.

    Raises:
        ChestlabError: If `start_search` rejects it, or the recipe's own settings or the winner's final run fail.
    """
    search = replace(search, config=on_ranks(search.config, cluster))
    with open_workers(search.config.hardware) as workers, ExitStack() as held:
        start = start_search(search, cluster, out, reuse)
        folder = start.folder
        cluster.on_leader(lambda: held.enter_context(folder.claim(start.identity)))
        cluster.on_leader(lambda: write_skipped(folder.path, start.defaults.data.skipped))
        announce(search, start)
        tracker = SearchTracker(search, start, cluster.on_leader(lambda: folder.record()["wandb_id"]))
        rounds = _Rounds(search, start, tracker, cluster, workers, reuse, FeatureStore(cluster))
        while under_way := cluster.on_leader(rounds.next_round):
            began = time.monotonic()
            causes = rounds.run(under_way)
            cluster.on_leader(partial(rounds.record, under_way, causes, time.monotonic() - began))
        rounds.run_finals(cluster.on_leader(lambda: start.strategy.winner(folder.trials())))

        def conclude() -> None:
            outcome = outcome_of(search, start)
            tracker.log_outcome(outcome)
            report_search(search, start, outcome)

        cluster.on_leader(conclude)
    return start


@dataclass(frozen=True)
class _Rounds:
    """The state of the search is all in its folder, which only the leader reads and writes."""

    search: Search
    start: Start
    tracker: SearchTracker
    cluster: Cluster
    workers: Workers | None
    reuse: Sequence[Path]
    features: FeatureStore

    def next_round(self) -> list[Trial]:
        """Return a trial for each worker, and begin new ones as far as the budget goes. Only the leader calls this."""
        folder, settings = self.start.folder, self.search.settings
        trials, places = folder.trials(), self.workers.count if self.workers else 1
        has_time = folder.record()["seconds"] < (settings.max_time or float("inf"))

        def under_way() -> list[Trial]:
            return [trial for trial in trials if trial.state == "running"]

        while len(under_way()) < places and len(trials) < settings.most_trials and has_time:
            if [trial.state for trial in trials[-_MOST_FAILURES_IN_A_ROW:]].count("failed") == _MOST_FAILURES_IN_A_ROW:
                values, reason = None, f"the last {_MOST_FAILURES_IN_A_ROW} have all failed"
            else:
                values = self.start.strategy.suggest(trials) if trials else self.search.default_values
                reason = "the space has no other values"
            if values is None:
                if not under_way():
                    notify(f"The search ends after {len(trials)} trials, because {reason}.")
                break
            trials.append(Trial(number=trials[-1].number + 1 if trials else 0, values=values))
            folder.save(trials[-1])
        return under_way()[:places]

    def run(self, trials: Sequence[Trial]) -> dict[int, str]:
        """Run the next fold of each of `trials`, and return the cause for each that failed, by its number."""
        causes, runs, numbers = dict[int, str](), dict[str, Prepared](), dict[str, int]()
        for trial in trials:
            name = f"trial {trial.number} fold {len(trial.scores)}"
            numbers[name] = trial.number
            if cause := self._cause_of_failure(partial(self._prepare, trial, name, runs)):
                causes[trial.number] = cause

        def carry_out() -> None:
            try:
                self._run_each(runs)
            except RunsFailed as failed:
                causes.update({numbers[name]: cause for name, cause in failed.causes.items()})

        if self.workers and runs:
            carry_out()
        elif runs and (cause := self._cause_of_failure(carry_out)):
            causes[trials[0].number] = cause
        return causes

    def record(self, ran: Sequence[Trial], causes: dict[int, str], seconds: float) -> None:
        """Record the scores of the trials that `ran` and the `causes` of failures. Only the leader calls this."""
        folder, strategy = self.start.folder, self.start.strategy
        folder.amend(seconds=folder.record()["seconds"] + seconds)
        if 0 in causes:  # it stays under way, so that the same command tries it again
            raise ChestlabError(f"The recipe's own settings failed, so there is nothing to improve on. {causes[0]}")
        trials = folder.trials()
        for trial in (one for one in trials if one.number in [each.number for each in ran]):
            fold = folder.trial(trial.number).fold(len(trial.scores))
            if trial.number in causes:
                trial.state, trial.cause = "failed", causes[trial.number]
            else:
                trial.scores.append(trial_scores(fold)[strategy.metric])
                if len(trial.scores) == len(self.start.inner):
                    trial.state = "complete"
                elif strategy.is_poor(trial, trials):
                    trial.state = "pruned"
            if trial.number == 0 and trial.state == "complete" and trial.score is None:
                raise ChestlabError(
                    f"The {strategy.metric} is undefined on every inner fold, as it is where each site has one class. "
                    "Search with --folds, or with --metric accuracy."
                )
            folder.save(trial)
            free_space(fold)
            if trial.state != "running":
                say(describe_trial(trial, trials[0], self.start), "bold")
                self.tracker.log_trial(trial, trials[0])

    def run_finals(self, winner: Trial) -> None:
        """Train the `winner` and the recipe's own settings on all but the test set, and score them on it."""
        folder, search = self.start.folder, self.search
        self.cluster.on_leader(lambda: folder.crown(winner.number))

        def prepare(name: str, out: Path, values: dict[str, object]) -> Prepared:
            config = self._as_run(search.final_config(values), name, uploads=out == folder.best.path)
            # Stages that learn from other sets alone, such as a segmenter, are the same in the inner folds.
            patterns = ("defaults/run.json", "earlier/*/run.json", "trials/*/folds/0/run.json")
            begun = self.cluster.on_leader(lambda: [file.parent for one in patterns for file in folder.path.glob(one)])
            prepared = prepare_final(search, self.start, config, out, self.cluster, [*begun, *self.reuse])
            return prepared._replace(is_fold=out != folder.best.path)  # only the winner's results are printed

        runs = {"defaults": partial(prepare, "defaults", folder.defaults.path, search.default_values)}
        runs = (runs if winner.number else {}) | {"best": partial(prepare, "best", folder.best.path, winner.values)}
        run_each(runs, folder.path, self.cluster, self.workers, self.features)

    def _prepare(self, trial: Trial, name: str, runs: dict[str, Prepared]) -> None:
        config = self._as_run(self.search.inner_config(trial.values, len(trial.scores)), name, uploads=False)
        if not any(isinstance(stage, TrainingStage) for stage in config.stages.values()):  # it has no curves to show
            config = config.model_copy(update={"wandb": config.wandb.model_copy(update={"project": None})})
        runs[name] = prepare_fold(self.search, self.start, config, trial.number, self.cluster, self.reuse)

    def _as_run(self, config: RunConfig, name: str, uploads: bool) -> RunConfig:
        return on_ranks(config, self.cluster).model_copy(update={"wandb": self.tracker.settings_for(name, uploads)})

    def _run_each(self, runs: dict[str, Prepared]) -> None:
        prepared: dict[str, Callable[[], Prepared]] = {name: partial(runs.__getitem__, name) for name in runs}
        run_each(prepared, self.start.folder.path, self.cluster, self.workers, self.features, more_to_come=True)

    def _cause_of_failure(self, work: Callable[[], None]) -> str | None:
        """Call `work`, and return why it failed. A fault of the disk or the data is not the trial's, and is raised."""
        try:
            work()
        except (DataChangedError, OSError):
            raise
        except Exception as error:
            is_expected = isinstance(error, ChestlabError | ReportedByLeader)
            if self.cluster.size > 1 and not is_expected:  # the other ranks may not have stopped
                raise
            self.cluster.gather(None)  # this raises if the error was that a rank has been lost
            self.cluster.failed_together = False
            return (str(error) if is_expected else "") or f"{type(error).__name__}: {error}"
        return None
