"""The stored state of a run, which the leader reads once so that every rank can plan from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from chestlab import __version__
from chestlab.errors import ChestlabError
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.migrations import current_identity
from chestlab.experiments.store.tables import read_csv
from chestlab.storage import fingerprint


@dataclass(frozen=True, eq=False)
class StoredRun:
    """What a run folder records about its run.

    Attributes:
        path: The run folder.
        version: The version of chestlab that began the run.
        identity: The identity in run.json, in the current format.
        rows: The rows of splits.csv, with each image's `file`.
        done: The done.json of each step, by its name.
        is_finished: Whether all results are there.
    """

    path: Path
    version: str
    identity: dict[str, Any]
    rows: pd.DataFrame
    done: dict[str, dict[str, Any]]
    is_finished: bool

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        """Read the run in `folder`. Return None if splits.csv is missing or was edited, which could cause a leak.

        Raises:
            ChestlabError: If run.json is missing or damaged.
        """
        record = folder.record()
        try:
            rows = read_csv(folder / "splits.csv", SPLIT_COLUMNS)[SPLIT_COLUMNS]
        except (FileNotFoundError, ChestlabError):
            return None
        if split_fingerprint(rows) != record["identity"]["data"]:
            return None
        file = rows["path"].str.removeprefix("./")
        file = file.mask(rows["id"].str.contains(r"s\d"), file.str.replace(r"#\d+$", "", regex=True))
        done = {name: folder.done(name) for name in record["identity"]["steps"]}
        identity = current_identity(record, folder.path)
        return cls(folder.path, record["chestlab"], identity, rows.assign(file=file), done, folder.is_finished)

    @property
    def is_older(self) -> bool:
        """Whether another version of chestlab began the run, and so may have read the same data differently."""
        return self.version != __version__


def split_fingerprint(rows: pd.DataFrame) -> str:
    """Return a hash of the ids, labels, groups and splits in `rows`. Runs with the same hash can be compared."""
    rows = rows.assign(group=pd.factorize(rows["group"])[0])
    return fingerprint([rows[column].tolist() for column in ("id", "label", "group", "split")])
