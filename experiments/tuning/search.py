"""Loading a search, and putting its test set aside before anything trains."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PositiveInt

from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits.protocols import fold_count
from chestlab.datamodules.splits.splitting import Split
from chestlab.errors import ChestlabError
from chestlab.experiments.config.documents import read_document
from chestlab.experiments.config.durations import Duration
from chestlab.experiments.config.nesting import flatten, merge, nest
from chestlab.experiments.config.recipes import load_config, recipe_names
from chestlab.experiments.config.schema import OTHER_DATA, RunConfig
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.hubs.wandb_session import in_sweep
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.run.folds import fold_config
from chestlab.experiments.run.identity import short_hash
from chestlab.experiments.run.lungs_choice import settle_lungs
from chestlab.experiments.run.preparation import Prepared, prepare
from chestlab.experiments.stages.plan import Plan, make_plan
from chestlab.experiments.tuning.folder import TEST_SET, SearchFolder
from chestlab.experiments.tuning.space import Space, Values, parse_space, shipped_space, value_in
from chestlab.experiments.tuning.strategy import SIGNS, Strategy
from chestlab.settings import Settings
from chestlab.storage import fingerprint
from chestlab.validation import validate

_TRIALS, _INNER_FOLDS = 20, 3  # by default


class TuneSettings(Settings):
    """The settings under `tune`, which `chestlab.tune` describes."""

    trials: PositiveInt | None = None
    max_time: Duration | None = None
    space: Path | dict[str, Any] | None = None
    metric: str | None = None

    @property
    def most_trials(self) -> float:
        """How many trials may begin. With only a time budget there is no limit."""
        return self.trials or (float("inf") if self.max_time else _TRIALS)


@dataclass(frozen=True)
class Search:
    """A loaded search.

    Attributes:
        recipe: The recipe's name or path.
        overrides: The user's changes to it, nested.
        config: The settings that follow from those two, which are the first trial's.
        settings: The budget and the metric.
        entries: The space as it was written.
        space: The space.
        snapshot: From which every trial reads its data.
    """

    recipe: str
    overrides: dict[str, Any]
    config: RunConfig
    settings: TuneSettings
    entries: dict[str, Any]
    space: Space
    snapshot: Snapshot = field(default_factory=Snapshot)

    @property
    def default_values(self) -> Values:
        """The values that the recipe gives the settings of the space."""
        settings = self.config.model_dump(mode="json")
        return {key: value_in(settings, key) for key in self.space}

    def config_with(self, values: Values) -> RunConfig:
        """Return the run's settings with `values` in place of the recipe's.

        Raises:
            ChestlabError: If they are invalid together.
        """
        config = self.config if values == self.default_values else _load(self.recipe, self.overrides, values)
        # Whether lungs can be found depends on the sites that are left out, and the final run must decide alike.
        return settle_lungs(config, self.snapshot) if config.leave_out else config

    def final_config(self, values: Values) -> RunConfig:
        """Return the settings of the ordinary run that trains `values` on all but the test set."""
        return self.config_with(values).model_copy(update={"folds": None, "leave_out": None})

    def inner_config(self, values: Values, fold: int) -> RunConfig:
        """Return the settings of the run that scores `values` on one inner `fold`."""
        config = self.config_with(values)
        folds = None if config.leave_out else config.folds or _INNER_FOLDS
        split = config.split.model_copy(update={"nested": True})
        return fold_config(config.model_copy(update={"split": split, "folds": folds}), fold)


class Start(NamedTuple):
    """A search that has passed every check, and can begin.

    Attributes:
        folder: Its folder.
        identity: What must stay the same for the folder to resume.
        defaults: The plan of the final run with the recipe's own settings, whose test set is the search's.
        inner: The split of each inner fold.
        strategy: Chooses and prunes the trials.
    """

    folder: SearchFolder
    identity: dict[str, Any]
    defaults: Plan
    inner: list[Split]
    strategy: Strategy


def load_search(recipe: str, overrides: Mapping[str, Any]) -> Search:
    """Load a recipe and the space to search.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        overrides: Nested settings. Those under `tune` are the search's own.

    Raises:
        ChestlabError: If a setting or the space is invalid, or the recipe makes no classifier.
    """
    if in_sweep():
        raise ChestlabError("tune is a search of its own. Let the sweep's command be `chestlab run`.")
    overrides = dict(overrides)
    if not isinstance(own := overrides.pop("tune", {}), dict):
        raise ChestlabError("--tune is a group of settings, such as --tune.trials 20.")
    settings, config = validate(TuneSettings, own, "tune"), load_config(recipe, overrides)
    if config.product != "classifier":
        raise ChestlabError(
            f"tune searches for a model of classes, findings or a number, and {config.recipe} trains a "
            f"{config.product} alone. Search the recipe that uses it."
        )
    if taken := [name for name in ("nested", "folds", "leave_out", "test_seed") if getattr(config.split, name)]:
        raise ChestlabError(
            f"tune makes its own inner splits, so it takes no split.{taken[0]}. --folds and --leave-out choose them."
        )
    if isinstance(settings.space, Path):
        entries = read_document(settings.space)
    elif settings.space is None:
        entries = shipped_space([config.recipe, *recipe_names(recipe)], config, flatten(overrides))
    else:
        entries = settings.space
    space = parse_space(_as_json(entries), partial(_load, recipe, overrides))
    return Search(recipe, overrides, config, settings, _as_json(entries), space)


def start_search(search: Search, cluster: Cluster, out: Path | None, reuse: Sequence[Path]) -> Start:
    """Split the data, and check all that the first trial and the final run need. All ranks must call this together.

    Args:
        search: The loaded search.
        cluster: The ranks.
        out: The search's folder. By default it is under `runs/`, and named by a hash.
        reuse: Runs, studies, searches, or folders of them, whose matching stages are reused.

    Raises:
        ChestlabError: If the settings, data or weights cannot be used, or the folder holds something else.
    """
    snapshot, values = search.snapshot, search.default_values

    def plan_of(config: RunConfig) -> Plan:
        return cluster.everywhere(lambda: make_plan(settle_lungs(config, snapshot), snapshot=snapshot))

    defaults, first = plan_of(search.final_config(values)), plan_of(search.inner_config(values, 0))
    count = fold_count(first.data.split.images, first.config.split)
    inner = [first.data.split, *(plan_of(search.inner_config(values, fold)).data.split for fold in range(1, count))]
    metrics = [name for name in SIGNS if name in PRESENTATIONS[defaults.target.kind].compared]
    if (metric := search.settings.metric or metrics[0]) not in metrics:
        raise ChestlabError(f"For these labels, --metric is one of {', '.join(metrics)}, and not {metric}.")

    own = {"metric": metric, "folds": count, "leave_out": search.config.leave_out}
    own |= {f"the space of {key}": entry for key, entry in search.entries.items()}
    identity = flatten(defaults.config.shareable()) | own | {TEST_SET: defaults.data.fingerprint}
    name = "".join(letter if letter.isalnum() else "-" for letter in search.config.recipe)
    folder = SearchFolder(out or Path("runs") / f"tune-{name}-{fingerprint([short_hash(defaults), own])[:8]}")
    cluster.on_leader(lambda: folder.check(identity))
    start = Start(folder, identity, defaults, inner, Strategy(search.space, metric, search.config.seed))
    prepare_final(search, start, search.final_config(values), folder.defaults.path, cluster, reuse)
    return start


def prepare_fold(
    search: Search, start: Start, config: RunConfig, number: int, cluster: Cluster, reuse: Sequence[Path]
) -> Prepared:
    """Prepare one inner fold of a trial, which may reuse the stages of others. All ranks must call this together.

    Args:
        search: The loaded search.
        start: The result of `start_search`.
        config: The fold's settings, from `Search.inner_config`.
        number: The trial's number.
        cluster: The ranks.
        reuse: As for `start_search`.

    Raises:
        ChestlabError: If the trial cannot run, or its settings would have it scored on other images than the others.
    """
    root, fold = start.folder.path, config.split.fold
    patterns = (f"trials/*/folds/{fold}/run.json", "trials/*/folds/0/run.json")  # some stages suit every fold
    begun = cluster.on_leader(lambda: sorted({file.parent for one in patterns for file in root.glob(one)}))
    out = start.folder.trial(number).fold(fold).path
    prepared = prepare(config, cluster, out, [*begun, *reuse], snapshot=search.snapshot)
    split = prepared.plan.data.split
    is_apart = _ids(split, "train", "val", "test").isdisjoint(_ids(start.defaults.data.split, "test"))
    if not is_apart or _ids(split, "test") != _ids(start.inner[fold], "test"):
        raise ChestlabError("These settings divide the images differently, so the trial cannot be set beside the rest.")
    return prepared._replace(is_fold=True, is_trial=True)


def prepare_final(
    search: Search, start: Start, config: RunConfig, out: Path, cluster: Cluster, reuse: Sequence[Path]
) -> Prepared:
    """Prepare a run in `out` that is scored on the test set. The other arguments are as for `prepare_fold`.

    Raises:
        ChestlabError: If it cannot run, or would not have the test set that was put aside.
    """
    prepared = prepare(config, cluster, out, reuse, snapshot=search.snapshot)
    if _ids(prepared.plan.data.split, "test") != _ids(start.defaults.data.split, "test"):
        raise ChestlabError(
            f"{out} would not be scored on the test set that the search put aside. If a run given as --reuse has a "
            "split that an earlier version made, leave it out."
        )
    return prepared


def _ids(split: Split, *parts: str) -> set[str]:
    rows = split.images.rows
    return set(rows["id"][rows["split"].isin(parts)])


def _load(recipe: str, overrides: Mapping[str, Any], values: Values) -> RunConfig:
    """A trial may switch off the only stage that reads a further set, which is then no fault."""
    config = load_config(recipe, merge(overrides, nest(values)))
    unread = dict.fromkeys({*OTHER_DATA} - config.readable_data)
    return config.model_copy(update={"data": config.data.model_copy(update=unread)})


def _as_json(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The space is stored, and must compare equal when it is read back."""
    try:
        return json.loads(json.dumps(entries, default=os.fspath, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ChestlabError(f"A space holds only what JSON can, and no infinite number: {error}") from None
