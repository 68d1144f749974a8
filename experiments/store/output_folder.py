"""The output folder of `evaluate` or `adapt`. It must be new or empty, or hold earlier output of the same command."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chestlab.errors import ChestlabError
from chestlab.ownership import check_outside_data, check_replaceable, locked, staged
from chestlab.storage import FORMAT, fingerprint, read_versioned_json, write_json

_RECORD = ".chestlab-origin.json"


@dataclass(frozen=True)
class OutputFolder:
    """Where a command writes its results.

    Attributes:
        path: The folder, which need not exist.
        holds: What the command makes, in words: "an evaluation".
        names: The files that the command may write, relative to `path`. A name that ends in `/` is a folder of them.
        origin: What the results are made from, such as "the model". Only hashes of the values are stored.
    """

    path: Path
    holds: str
    names: Sequence[str]
    origin: Mapping[str, Any]

    def check(self, inputs: Sequence[Path]) -> None:
        """Check that the folder may be written to, before the work begins.

        Raises:
            ChestlabError: If it lies in one of `inputs`, holds anything else, or has a file that the user changed.
        """
        for name in self.names:
            check_outside_data(self.path / name, inputs)
        self._check_is_free()

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a folder to write the results into. They reach `path` once all of them are written."""
        with locked(self.path):
            self._check_is_free()  # again, as another command may have taken the folder meanwhile
            write_json(self.path / _RECORD, {"format": FORMAT, "holds": self.holds, "origin": self._hashes()})
            with staged(self.path) as staging:
                yield staging
                for earlier in self._in_folders():  # other options make other files
                    earlier.unlink()

    def _check_is_free(self) -> None:
        own = {Path(name).parts[0] for name in self.names}
        present = {path.name for path in self.path.glob("[!.]*")} - {"wandb"}  # the client's own files
        record = read_versioned_json(self.path / _RECORD) if present and (self.path / _RECORD).is_file() else {}
        if self.path.is_file() or not present <= own or record.get("holds", self.holds) != self.holds:
            raise ChestlabError(f"{self.path} holds something other than {self.holds}. Choose a new folder as --out.")
        check_replaceable([*(self.path / name for name in self.names if not name.endswith("/")), *self._in_folders()])
        if not present:
            return
        if not record:
            raise ChestlabError(
                f"{self.path} holds results, and no record of what they were made from. "
                "Choose a new folder as --out, or delete this one."
            )
        if changed := [what for what, value in self._hashes().items() if record.get("origin", {}).get(what) != value]:
            raise ChestlabError(
                f"{self.path} holds {self.holds} that differs in {' and '.join(changed)}. "
                "Choose a new folder as --out, or delete this one."
            )

    def _in_folders(self) -> list[Path]:
        return [file for name in self.names if name.endswith("/") for file in (self.path / name).glob("[!.]*")]

    def _hashes(self) -> dict[str, str]:
        return {what: fingerprint(value) for what, value in self.origin.items()}
