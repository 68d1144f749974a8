"""What a run checks, writes and prints before its first stage."""

from pathlib import Path

from chestlab.errors import ChestlabError
from chestlab.experiments.config.recipes import dump_config, load_config
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.reporting.summary import print_classes_by_site
from chestlab.experiments.run.identity import changed_settings, identity_of
from chestlab.experiments.run.lungs_choice import WHOLE_IMAGES
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.stored import StoredRun, split_fingerprint
from chestlab.experiments.store.tables import write_csv
from chestlab.ownership import foreign, make_way, remember
from chestlab.storage import fingerprint, write_file
from chestlab.terminal import notify, say


def check_ranks_agree(plan: Plan, cluster: Cluster) -> None:
    """Check that every rank of `cluster` made the same `plan`. All ranks must call this together.

    Raises:
        ChestlabError: If they see different data or settings.
    """
    identities = cluster.gather(fingerprint(identity_of(plan)))

    def check() -> None:
        if len(set(identities)) > 1:
            raise ChestlabError(
                "The ranks see different data or settings. Every node needs the same files and command."
            )

    cluster.on_leader(check)


def write_inputs(plan: Plan, folder: RunFolder) -> None:
    """Write the config.yaml and splits.csv of `plan` into `folder`, with the current paths.

    A file that the user has edited is left alone if it still describes the run.
    """
    config, splits, rows = folder / "config.yaml", folder / "splits.csv", plan.data.split.images.rows
    if not (foreign([config]) and _describes(config, folder)):
        make_way(foreign([config]))
        write_file(config, dump_config(plan.config))
        remember(config)
    if not (foreign([splits]) and StoredRun.read(folder)) and split_fingerprint(rows) == plan.data.fingerprint:
        make_way(foreign([splits]))
        write_csv(splits, rows[SPLIT_COLUMNS])
        remember(splits)


def _describes(config: Path, folder: RunFolder) -> bool:
    try:
        return not changed_settings(folder.record()["identity"]["settings"], load_config(str(config)))
    except ChestlabError:
        return False


def introduce(plan: Plan, folder: RunFolder, is_fold: bool) -> None:
    """Print the data, split and notices of `plan`, which runs in `folder`. With `is_fold`, print only the split."""
    split, table = plan.data.split, plan.data.split.images.table
    counts = split.images.rows["split"].value_counts()
    if not is_fold:
        say(f"{plan.config.recipe}, {plan.config.profile} profile -> {folder.path}", "bold")
        classes = table.name if plan.config.product == "backbone" else ", ".join(split.images.classes)
        synthetic = "Synthetic " if table.synthetic else ""
        say(f"{synthetic}{table.layout}: {len(split.images)} {split.images.level}s of {classes}")
        if plan.config.product == "classifier":
            print_classes_by_site(split.images.rows, table.label_kind)
    if not plan.folds:
        sizes = ", ".join(f"{counts.get(name, 0)} {name}" for name in ("train", "val", "test"))
        say(f"{split.description[0].upper()}{split.description[1:]}: {sizes}")
    if is_fold:
        return
    for notice in plan.data.notices:
        if notice != WHOLE_IMAGES:  # `prepare` has printed that one already
            notify(notice)
