"""Loading, checking and running a study, which repeats the variants of one recipe over seeds or folds."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pandas as pd
from pydantic import Field, NonNegativeInt

from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits.settings import MAX_FOLDS
from chestlab.errors import ChestlabError
from chestlab.experiments.config.documents import locate, read_document, shipped
from chestlab.experiments.config.nesting import flatten, merge, nest
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.config.schema import OTHER_DATA, Names, Overrides, RunConfig
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.distributed.workers import open_workers
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.run.lungs_choice import settle_lungs
from chestlab.experiments.run.preparation import Prepared, find_older_run, prepare
from chestlab.experiments.run.runner import on_ranks, run_each
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.migrations import is_format_1_study
from chestlab.experiments.store.tables import read_csv
from chestlab.experiments.study.table import TABLES, report_study
from chestlab.lightning_modules.networks.sources import RANET
from chestlab.ownership import check_replaceable
from chestlab.settings import Listed, Settings
from chestlab.storage import fingerprint
from chestlab.validation import validate

_SMOKE_STAND_INS = {"resnet50": "tiny_resnet", "densenet169": "tiny_densenet", "densenet201": "tiny_densenet"}


class StudySettings(Settings):
    """The contents of a study's YAML file."""

    recipe: str
    settings: Overrides = {}  # for all variants; keys may be dotted
    variants: Annotated[dict[str, Overrides | None], Field(min_length=1)]
    contrasts: list[tuple[str, str]] | None = None  # (variant, reference); None: each against the first
    only: Names | None = None  # the variants to run
    seeds: Annotated[list[NonNegativeInt], Listed, Field(max_length=100)] = []  # by default three, or one with folds
    folds: int | None = Field(default=None, ge=3, le=MAX_FOLDS)  # for each seed
    only_folds: Annotated[list[NonNegativeInt], Listed] = []  # by default all
    needs: list[Literal["unlabeled", "pretrain"]] = []
    stand_ins: dict[str, str] = {}  # architecture -> the cheaper network to use for it


@dataclass(frozen=True)
class Trial:
    """One run of a study: a variant with one seed and fold."""

    variant: str
    config: RunConfig
    folder: Path  # relative to the study's folder


@dataclass(frozen=True)
class Study:
    """A loaded study, with the validated settings of all its runs."""

    name: str
    trials: list[Trial]
    stand_ins: dict[str, str]  # those that some variant uses
    contrasts: list[tuple[str, str]]
    snapshot: Snapshot = field(default_factory=Snapshot)  # from which every trial reads its data


class StudyResult(NamedTuple):
    """The result of `study`.

    Attributes:
        path: The study's folder.
        runs: The results of each variant's repeats, by the variant's name.
        means: The rows of results.csv: each variant's means and standard deviations.
        differences: The rows of differences.csv: the paired differences between variants.
    """

    path: Path
    runs: dict[str, list[AnyResults]]
    means: pd.DataFrame
    differences: pd.DataFrame


def load_study(name: str, overrides: Mapping[str, Any]) -> Study:
    """Load a study, and validate the settings of all its runs.

    Args:
        name: The name of a built-in study, or the path of a YAML file.
        overrides: Nested settings. Those under `study` change the study itself. The others apply to every run, unless a
            variant sets them.

    Raises:
        ChestlabError: If the study does not exist, or it or one of its variants is invalid.
    """
    path, overrides = locate("study", name), dict(overrides)
    changes = {"seeds": overrides.pop("seed")} if "seed" in overrides else {}
    if not isinstance(own := overrides.pop("study", {}), dict):
        raise ChestlabError("--study is a group of settings, such as --study.seeds 0,1,2.")
    if changes and "seeds" in own:
        raise ChestlabError("--seed and --study.seeds both choose a study's seeds. Give one of them.")
    study = validate(StudySettings, merge(read_document(path), changes, own), "study")
    chosen = study.only or list(study.variants)
    contrasts = [(variant, chosen[0]) for variant in chosen[1:]] if study.contrasts is None else study.contrasts
    if unknown := [variant for variant in chain(chosen, *contrasts) if variant not in study.variants]:
        raise ChestlabError(f"{name} has no variant '{unknown[0]}', only: {'; '.join(study.variants)}.")
    recipe = study.recipe if study.recipe in shipped("recipe") else str(locate("recipe", study.recipe, path.parent))
    # An option for a stage that the study leaves out must not bring it back.
    left_out = {
        key: None for key, value in flatten(nest(study.settings)).items() if value is None and key.startswith("stages.")
    }
    base = merge(nest(study.settings), overrides, nest(left_out))
    stand_ins = study.stand_ins | (_SMOKE_STAND_INS if base.get("profile") == "smoke" else {})

    trials, standing_in = [], set[str]()
    for repeat, randomness in _repeats(study).items():
        for variant in chosen:
            labels = {"wandb": {"group": path.stem}}, base, {"wandb": {"name": f"{variant}, {repeat}"}}
            config = load_config(recipe, merge(*labels, nest(study.variants[variant] or {}), randomness))
            if config.product != "classifier":
                raise ChestlabError(
                    f"A study compares classifiers, and its variant '{variant}' trains a {config.product} alone."
                )
            if config.split.nested and config.seed and config.split.seed is None and config.split.test_seed is None:
                # Every repeat must leave out one test set: that of a final run with the default seed.
                config = config.model_copy(update={"split": config.split.model_copy(update={"test_seed": 0})})
            unread = {"data": dict.fromkeys({*OTHER_DATA} - config.readable_data)}
            settings = merge(config.model_dump(), unread)
            standing_in |= {real for real in stand_ins if _with_stand_ins(settings, {real: ""}) != settings}
            config = RunConfig.model_validate(_with_stand_ins(settings, stand_ins))
            trials.append(Trial(variant, config, Path(re.sub(r"\W+", "-", variant).strip("-").lower()) / repeat))
    _check_trials(name, study, trials)
    used = {real: cheap for real, cheap in stand_ins.items() if real in standing_in}
    return Study(path.stem, trials, used, [pair for pair in contrasts if set(pair) <= set(chosen)])


def check_study(study: Study, cluster: Cluster, out: Path | None, reuse: Sequence[Path]) -> Path:
    """Check the first run of each variant before any of them trains. The arguments are those of `run_study`.

    Returns:
        The study's folder.

    Raises:
        ChestlabError: If a variant cannot run, or the folder holds something else.
    """
    root = out or _default_folder(study)
    if not is_format_1_study(root):
        check_replaceable(root / name for name in TABLES)
    for trial in {trial.variant: trial for trial in reversed(study.trials)}.values():
        _prepare(study, trial, Cluster(cluster.device), root, reuse)
    return root


def run_study(study: Study, cluster: Cluster, out: Path | None = None, reuse: Sequence[Path] = ()) -> Path:
    """Start or resume every run of a study, and write its tables. All ranks must call this together.

    Args:
        study: The loaded study.
        cluster: The ranks.
        out: The study's folder. By default it is under `runs/`, and named by a hash.
        reuse: Runs, studies, or folders of them, whose matching stages are reused.

    Returns:
        The study's folder.

    Raises:
        ChestlabError: If a variant cannot run, or one of the runs fails.
    """
    config = study.trials[0].config
    with open_workers(config.hardware) as workers:
        root = cluster.on_leader(lambda: check_study(study, cluster, out, reuse))
        trials = [replace(trial, config=on_ranks(trial.config, cluster)) for trial in study.trials]
        runs = {trial.folder.as_posix(): partial(_prepare, study, trial, cluster, root, reuse) for trial in trials}
        run_each(runs, root, cluster, workers)
    finished = [(trial.variant, RunFolder(root / trial.folder)) for trial in study.trials]
    cluster.on_leader(lambda: report_study(study.name, config, study.stand_ins, study.contrasts, finished, root))
    return root


def read_study(study: Study, root: Path) -> StudyResult:
    """Return the results and tables of the finished `study` in the folder `root`."""
    runs: dict[str, list[AnyResults]] = {}
    for trial in study.trials:
        runs.setdefault(trial.variant, []).append(RunFolder(root / trial.folder).results())
    tables = (read_csv(root / name) for name in ("results.csv", "differences.csv"))
    means, differences = (
        table.apply(lambda cells: cells if cells.name in ("variant", "reference", "split") else pd.to_numeric(cells))
        for table in tables
    )
    return StudyResult(root, runs, means, differences)


def _prepare(study: Study, trial: Trial, cluster: Cluster, root: Path, reuse: Sequence[Path]) -> Prepared:
    """Prepare a trial, which may reuse the stages and the split of those that have begun."""
    begun = cluster.on_leader(lambda: [record.parent for record in sorted(root.glob("*/*/run.json"))])
    return prepare(trial.config, cluster, root / trial.folder, [*begun, *reuse], snapshot=study.snapshot)


def _default_folder(study: Study) -> Path:
    """Named after the first trial, so that adding seeds or variants resumes in the same folder."""
    first = study.trials[0]
    config = settle_lungs(first.config, study.snapshot)
    folders = Path("runs").glob(f"{glob.escape(study.name)}-{'?' * 8}")
    if older := find_older_run(config, (folder / first.folder for folder in folders), study.snapshot):
        return older.parents[1]
    keys = [step.key for step in make_plan(config, snapshot=study.snapshot).steps]
    return Path("runs") / f"{study.name}-{fingerprint(keys)[:8]}"


def _repeats(study: StudySettings) -> dict[str, Overrides]:
    """The settings of each repeat, by the name of its folder."""
    if not study.folds:
        return {f"seed-{seed}": {"seed": seed} for seed in study.seeds or range(3)}
    return {
        f"seed-{seed}-fold-{fold}": {"seed": seed, "split": {"folds": study.folds, "fold": fold}}
        for seed in study.seeds or [0]
        for fold in study.only_folds or range(study.folds)
    }


def _check_trials(name: str, study: StudySettings, trials: list[Trial]) -> None:
    if len({trial.folder for trial in trials}) < len(trials) or any(len(t.folder.parts) < 2 for t in trials):
        raise ChestlabError(f"The variants of {name} need names that differ in their letters or digits.")
    if study.only_folds and not study.folds:
        raise ChestlabError(f"The study {name} has only_folds, but no folds.")
    for need in study.needs:
        if not any(getattr(trial.config.data, need) for trial in trials):
            option = {"unlabeled": "--unlabeled", "pretrain": "--pretrain-data"}[need]
            raise ChestlabError(f"The study {name} needs {option}.")


def _with_stand_ins(settings: Any, stand_ins: Mapping[str, str], key: str = "") -> Any:
    """Only timm's names are replaced: a user's class or a repository may be called resnet50 too."""
    if isinstance(settings, dict) and "class_path" not in settings:
        return {name: _with_stand_ins(value, stand_ins, name) for name, value in settings.items()}
    if key in ("backbone", "backbones") and isinstance(settings, list):
        return [_with_stand_ins(name, stand_ins, key) for name in settings]
    if key not in ("backbone", "backbones") or not isinstance(settings, str):
        return settings
    name = settings.removeprefix(RANET)
    return settings if ":" in name else settings.removesuffix(name) + stand_ins.get(name.split(".")[0], name)
