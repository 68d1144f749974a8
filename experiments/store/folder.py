"""The folder of one run: its identity, its results, and which of its stages are done."""

import io
import json
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from chestlab import __version__
from chestlab.datamodules.sets import places_of
from chestlab.errors import ChestlabError
from chestlab.experiments.config.documents import read_document
from chestlab.experiments.metrics.results import AnyResults, read_results
from chestlab.experiments.store.tables import read_csv
from chestlab.ownership import LOCK, locked
from chestlab.storage import FORMAT, atomic_write, read_versioned_json, write_json

CHECKPOINT = "last.ckpt"
HISTORY = "history.csv"
WEIGHTS = "weights.safetensors"
SPLIT_COLUMNS = ["id", "path", "label", "group", "split"]
_DONE = "done.json"
_RESULTS = ("metrics.json", "predictions.csv", "report.html", "model/model.json")
_OWN_HIDDEN_FILES = {LOCK, ".run.json.partial"}


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the folder of one run at `path`. `folder / name` is the path of a file in it."""

    path: Path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def stage(self, name: str) -> Path:
        """Return the folder of the step `name`."""
        return self.path / "stages" / name

    def fold(self, number: int) -> "RunFolder":
        """Return the run folder of the fold `number`."""
        return RunFolder(self.path / "folds" / str(number))

    @property
    def is_finished(self) -> bool:
        """Whether the metrics, predictions, report and model are all there."""
        return all((self / name).is_file() for name in _RESULTS)

    @property
    def is_empty(self) -> bool:
        """Whether the folder does not exist, or holds only chestlab's lock and temporary file."""
        if not self.path.exists():
            return True
        return self.path.is_dir() and {path.name for path in self.path.iterdir()} <= _OWN_HIDDEN_FILES

    def record(self) -> dict[str, Any]:
        """Return the contents of run.json.

        Raises:
            ChestlabError: If it is missing, damaged, or from a later version.
        """
        if not (self / "run.json").is_file():
            raise ChestlabError(f"{self.path} is not a run folder: it has no run.json.")
        return read_versioned_json(self / "run.json")

    def results(self) -> AnyResults:
        """Return the contents of metrics.json.

        Raises:
            ChestlabError: If it is missing or damaged.
        """
        if not (self / "metrics.json").is_file():
            raise ChestlabError(f"{self.path} holds no finished run: it has no metrics.json.")
        return read_results(self / "metrics.json")

    @contextmanager
    def claim(self, identity: dict[str, Any], wandb_id: str | None, check: Callable[[], None]) -> Iterator[None]:
        """Lock the folder for the duration of the block, and write run.json if it is new.

        Args:
            identity: What identifies the run.
            wandb_id: The id of its W&B run. By default a random one is made.
            check: Called under the lock, to raise an error if the folder belongs to another run.

        Raises:
            ChestlabError: If another process holds the lock.
        """
        with locked(self.path):
            check()  # again, as another run may have taken the folder meanwhile
            if not (self / "run.json").is_file():
                record = {"format": FORMAT, "chestlab": __version__, "wandb_id": wandb_id or secrets.token_hex(5)}
                write_json(self / "run.json", record | {"identity": identity})
            yield

    def done(self, name: str) -> dict[str, Any]:
        """Return the done.json of the step `name`. It is empty if the step is unfinished or the file is damaged."""
        try:
            record = json.loads((self.stage(name) / _DONE).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return record if isinstance(record, dict) and {"key", "kind", "inputs"} <= record.keys() else {}

    def history(self, name: str) -> pd.DataFrame:
        """Return the numeric columns of the history.csv of the step `name`, as far as they can be read."""
        path = self.stage(name) / HISTORY
        try:
            whole_lines = path.read_bytes().rpartition(b"\n")[0]
            return pd.read_csv(io.BytesIO(whole_lines)).select_dtypes("number")
        except (FileNotFoundError, ValueError):
            return pd.DataFrame()

    def reopen(self, name: str) -> None:
        """Delete the done.json and the checkpoint of the step `name`, so that it starts again from the beginning."""
        for file in (_DONE, CHECKPOINT):
            (self.stage(name) / file).unlink(missing_ok=True)

    def data_places(self) -> list[Path]:
        """Return the paths of the run's data, or an empty list if the folder no longer records them."""
        try:
            data = read_document(self / "config.yaml")["data"]
            labelled = places_of(data["path"], read_csv(self / "splits.csv")["path"])
            others = [data[name] for name in ("unlabeled", "pretrain", "masks") if data.get(name)]
            return labelled + [place for one in others for place in places_of(one)]
        except (ChestlabError, OSError, KeyError, TypeError):
            return []

    def mark_done(self, name: str, record: dict[str, Any]) -> None:
        """Write `record` as the done.json of the step `name`."""
        write_json(self.stage(name) / _DONE, record)

    def find_stage(self, key: str) -> str | None:
        """Return the name of the finished step that has this `key`, or None if there is none."""
        names = (marker.parent.name for marker in self.path.glob(f"stages/*/{_DONE}"))
        return next((name for name in names if self.done(name).get("key") == key), None)

    def take_over(self, name: str, source_run: "RunFolder", source: str) -> None:
        """Copy the step `source` of `source_run` to the step `name`, without its checkpoint and its done.json."""
        for file in sorted(source_run.stage(source).glob("[!.]*")):
            if file.is_file() and file.name not in (CHECKPOINT, _DONE):
                with file.open("rb") as original, atomic_write(self.stage(name) / file.name) as copy:
                    shutil.copyfileobj(original, copy)


def find_runs(paths: Iterable[Path]) -> list[RunFolder]:
    """Return the runs in `paths`, each of which is a run, a study, or a folder of either.

    Raises:
        ChestlabError: If a path holds no run.
    """
    runs = []
    for path in paths:
        records = sorted(record for depth in range(6) for record in path.glob("*/" * depth + "run.json"))
        if not records:
            raise ChestlabError(f"{path} is not a run folder, and holds none: there is no run.json.")
        runs += [RunFolder(record.parent) for record in records]
    return runs
