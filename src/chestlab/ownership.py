"""Protecting users' files: a command replaces only unchanged files that chestlab wrote, and never writes into data.

A hidden ledger lists the hashes of the files that were written. It lies beside them, or in the folder given as `root`.
A command that accepts any output name passes its own name as `by`, so that it cannot replace another command's results.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from chestlab.errors import ChestlabError, some_of
from chestlab.storage import file_hash, fingerprint
from chestlab.terminal import notify

LEDGER = ".chestlab-written"
LOCK = ".lock"
_STAGING = ".chestlab-partial"


def remember(*paths: Path, root: Path | None = None, by: str = "") -> None:
    """Record in the ledger that chestlab wrote these files, so that it may replace them later.

    Args:
        *paths: The files, which must exist.
        root: The folder of the ledger. By default it is each file's own folder.
        by: The name of the command, if only that command may replace them.
    """
    for path in paths:
        _enter(path, root or path.parent, by)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and lock it within this block. The lock is released even if the process is killed.

    Raises:
        ChestlabError: If another process holds the lock.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=3)  # time enough for a killed run's workers to leave
    except Timeout:
        raise ChestlabError(f"Another chestlab process is using {folder}. Wait for it, or stop it.") from None
    with lock:
        yield


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files move into `folder` once all are written. Hold `locked(folder)` meanwhile.

    Each file is listed before it moves, so a command that is killed at any point still knows its own files.
    """
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # what a killed command left
    staging.mkdir()
    try:
        yield staging
        for file in sorted(path for path in staging.rglob("[!.]*") if path.is_file()):
            target = folder / file.relative_to(staging)
            target.parent.mkdir(exist_ok=True)
            _enter(file, target.parent, "")
            file.replace(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def foreign(paths: Iterable[Path], root: Path | None = None, by: str = "") -> list[Path]:
    """Return those of `paths` that exist and that chestlab did not write, or that have been changed since.

    `root` and `by` must be the same as they were for `remember`.
    """
    existing = [path for path in paths if os.path.lexists(path)]
    ledgers = {(root or path.parent) / LEDGER for path in existing}
    written = {line for ledger in ledgers if ledger.is_file() for line in ledger.read_text("latin-1").split()}
    return [path for path in existing if not path.is_file() or _entry(path, by) not in written]


def check_replaceable(paths: Iterable[Path], option: str = "--out", by: str = "") -> None:
    """Check that writing to `paths` would destroy no file of the user's.

    Args:
        paths: The files that are about to be written.
        option: The option that chose them, for the message.
        by: The name of the command, as it is given to `remember`.

    Raises:
        ChestlabError: If one exists and is not an unchanged earlier output.
    """
    if others := foreign(paths, by=by):
        raise ChestlabError(
            f"{some_of(map(str, others), 3)} would be replaced, but is not an earlier output of this command, or has "
            f"been changed since. Move it away, or choose another {option}."
        )


def make_way(paths: Iterable[Path], root: Path | None = None) -> None:
    """Clear `paths` in a folder of chestlab's own, whose ledger is in `root` or else beside them.

    Unchanged outputs are deleted. Any other file is renamed, and the user is told.
    """
    paths = list(paths)
    for path in foreign(paths, root):
        names = (path.with_name(f"{path.stem}.kept-{number}{path.suffix}") for number in count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        notify(f"{path} is written anew. The earlier one is kept as {kept.name}.")
    for path in paths:
        path.unlink(missing_ok=True)


def check_outside_data(out: Path, data: Iterable[Path | None], option: str = "--out") -> None:
    """Check that the output path `out`, which `option` chose, lies in none of the `data` folders.

    Raises:
        ChestlabError: If it lies inside one.
    """
    # Unlike `Path.resolve`, `realpath` does not raise on a link that loops.
    real = Path(os.path.realpath(out))
    for path in data:
        if path and real.is_relative_to(os.path.realpath(path)):
            raise ChestlabError(
                f"{out} lies inside the data, {path}, where nothing is written. Choose another {option}."
            )


def data_places(location: Path, files: Iterable[str]) -> list[Path]:
    """Return the paths that hold a set's data, and that must therefore not be written to.

    Args:
        location: The set's folder or manifest.
        files: The paths that a manifest lists, relative to its folder.

    Returns:
        The folder, or else the manifest and the folders of its files. A folder that contains the manifest is left out,
        because it may be a whole project's.
    """
    if location.is_dir():
        return [location]
    folders = {Path(os.path.realpath(location.parent / folder)) for folder in set(map(os.path.dirname, files))}
    return [location, *(folder for folder in folders if not location.resolve().is_relative_to(folder))]


def _enter(path: Path, folder: Path, by: str) -> None:
    with (folder / LEDGER).open("a") as ledger:  # appended, so that jobs can share a folder
        ledger.write(f"{_entry(path, by)}\n")


def _entry(path: Path, by: str) -> str:
    return fingerprint([by + path.name, file_hash(path)])
