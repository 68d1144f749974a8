"""A search in W&B: one group, with a run for each trial, for the final runs, and for the search as a whole."""

from dataclasses import dataclass
from typing import Any

from chestlab.errors import ChestlabError
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.config.schema import WandbSettings
from chestlab.experiments.reporting.wandb_runs import shielded, wandb_run
from chestlab.experiments.tuning.folder import Trial
from chestlab.experiments.tuning.outcome import SearchResult
from chestlab.experiments.tuning.search import Search, Start
from chestlab.experiments.tuning.space import value_in
from chestlab.experiments.tuning.strategy import SIGNS
from chestlab.settings import as_typed


@dataclass(frozen=True)
class SearchTracker:
    """Logs the `search` with this `start` and `wandb_id`. Without a project it sends nothing."""

    search: Search
    start: Start
    wandb_id: str

    def settings_for(self, part: str, uploads: bool = False) -> WandbSettings:
        """Return the W&B settings of one `part` of the search, such as `trial 3`. Only one that `uploads` does so."""
        settings = self.search.config.wandb
        name = settings.name or f"{self.search.config.recipe}-tune-{self.wandb_id[:6]}"
        changes: dict[str, Any] = {"group": settings.group or name, "name": f"{part}, {name}"}
        return settings.model_copy(update=changes if uploads else changes | {"upload": [], "artifact": None})

    def log_trial(self, trial: Trial, defaults: Trial) -> None:
        """Send the settings and inner scores of a `trial` that has ended, beside the trial `defaults`."""
        settings, metric = self.settings_for(f"trial {trial.number}"), self.start.strategy.metric
        if settings.project is None or trial.is_logged:
            return
        config = flatten(self._shareable(trial)) | {"trial": trial.number}
        options: dict[str, Any] = {
            "id": f"{self.wandb_id}-trial-{trial.number}",
            "name": settings.name,
            "config": config,
        }
        options |= {"job_type": "trial", "client": {"silent": True}}  # three lines of W&B's would follow each of ours
        folder = self.start.folder
        # All trials share the search's folder, so that `wandb leet` draws them together.
        with wandb_run(settings, folder.path, **options) as run, shielded():
            if run:
                run.define_metric("folds/fold", hidden=True)
                run.define_metric("folds/*", step_metric="folds/fold")
                for fold, score in enumerate(trial.scores):
                    so_far = {f"folds/{metric}": score, "folds/difference": trial.minus(defaults, fold + 1)}
                    run.log({"folds/fold": fold} | {key: one for key, one in so_far.items() if one is not None})
                figures = {f"inner/{metric}": trial.score if trial.state == "complete" else None}
                figures["inner/difference"] = trial.minus(defaults)
                run.summary.update({key: one for key, one in figures.items() if one is not None})
                run.summary["trial_state"] = trial.state
                folder.save(trial.model_copy(update={"is_logged": True}))

    def log_outcome(self, outcome: SearchResult) -> None:
        """Send any trial that W&B has not had yet, and then the course and the `outcome` of the search."""
        settings, metric = self.settings_for("search"), outcome.metric
        if settings.project is None:
            return
        trials = self.start.folder.trials()
        for trial in trials:
            self.log_trial(trial, trials[0])
        config = {"recipe": self.search.config.recipe, "tune.metric": metric, "tune.space": list(self.search.space)}
        options: dict[str, Any] = {"id": self.wandb_id, "name": settings.name, "config": config}
        with wandb_run(settings, outcome.path, job_type="search", **options) as run, shielded():
            if run:
                self._log_course(run, trials)
                run.log({"search/trials": self._table(outcome, trials)})
                run.summary.update(_summary(outcome))

    def _log_course(self, run: Any, trials: list[Trial]) -> None:
        metric, scores = self.start.strategy.metric, list[float]()
        sent = run.summary.get("search/trial", -1)  # before the search was extended
        run.define_metric("search/trial", hidden=True)
        run.define_metric("search/*", step_metric="search/trial")
        for trial in trials:
            figures = {"search/trial": trial.number, "search/difference": trial.minus(trials[0])}
            if trial.state == "complete" and trial.score is not None:
                scores.append(trial.score)
            figures[f"search/best_inner_{metric}"] = max(scores, key=lambda score: SIGNS[metric] * score)
            if trial.number > sent:
                run.log({key: one for key, one in figures.items() if one is not None})

    def _table(self, outcome: SearchResult, trials: list[Trial]) -> Any:
        """A value may be a path, and the cause of a failure may quote one, so neither goes up as it is."""
        import wandb

        each = [self._shareable(trial) for trial in trials]
        columns = {key: [value_in(settings, key) for settings in each] for key in self.search.space}
        for key, values in columns.items():
            if not all(type(value) in (int, float) for value in values):  # a column has one type
                columns[key] = list(map(as_typed, values))
        return wandb.Table(dataframe=outcome.trials.drop(columns="cause").assign(**columns))

    def _shareable(self, trial: Trial) -> dict[str, Any]:
        try:
            return self.search.config_with(trial.values).shareable()
        except ChestlabError:  # it failed because its values do not go together
            return {}


def _summary(outcome: SearchResult) -> dict[str, Any]:
    metric = outcome.metric
    summary = {
        "verdict": outcome.verdict[0],
        "winner": outcome.winner,
        f"best/test_{metric}": getattr(outcome.results.test, metric),
        f"defaults/test_{metric}": getattr(outcome.default_results.test, metric),
    }
    if difference := outcome.differences.get(metric):
        summary |= {f"test_difference/{end}": value for end, value in difference._asdict().items()}
    return summary | {f"importance/{key.replace('.', '/')}": share for key, share in outcome.importances.items()}
