"""What a run folder says of its run, read once by the leader so that every rank can plan from it."""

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
    path: Path
    version: str  # of the chestlab that began it
    identity: dict[str, Any]
    rows: pd.DataFrame  # splits.csv, with each picture's `file`
    done: dict[str, dict[str, Any]]  # by stage
    is_finished: bool

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        """None if splits.csv is not as the run wrote it: an edited one could put training images in the test set."""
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
        """Another version may have read the same data in another way."""
        return self.version != __version__


def split_fingerprint(rows: pd.DataFrame) -> str:
    """Equal for runs with the same pictures, labels and split: those whose figures can be compared."""
    rows = rows.assign(group=pd.factorize(rows["group"])[0])
    return fingerprint([rows[column].tolist() for column in ("id", "label", "group", "split")])
