"""The local copies of fetched models. Each is laid out as a run folder, and remembers the address of its version."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from chestlab.datamodules.cache.decoding import cache_folder
from chestlab.storage import FORMAT, fingerprint, read_versioned_json, write_file, write_json

_ADDRESS = ".chestlab-fetched.json"


def models_folder() -> Path:
    """Return the folder of all fetched models, which lies in the cache."""
    return cache_folder().absolute() / "models"


def keep(name: str, address: str, digest: str, download: Callable[[Path], None]) -> Path:
    """Return the local copy of one version of a model, and make it if there is none.

    Args:
        name: What the user asked for, whose meaning may change, as that of `:latest` does.
        address: The name of this very version.
        digest: The hub's hash of the version's contents.
        download: Fills an empty folder. If it fails or is killed, no copy is left.
    """
    label = re.sub(r"[^\w.-]+", "-", address.rpartition("/")[2])[:100]
    folder = models_folder() / fingerprint([address, digest]) / label
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(models_folder() / ".lock"):  # the ranks of a run ask at the same time
        if not (folder / _ADDRESS).is_file():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            download(folder)
            write_json(folder / _ADDRESS, {"format": FORMAT, "address": address})
        for one in (name, address):
            write_file(_pointer(one), folder.relative_to(models_folder()).as_posix())
    return folder


def earlier_copy(name: str) -> Path | None:
    """Return the copy that `name` led to when it was last fetched, or None if there is none."""
    if not _pointer(name).is_file():
        return None
    folder = models_folder() / _pointer(name).read_text(encoding="utf-8")
    return folder if address_of(folder) else None


def address_of(folder: Path) -> str | None:
    """Return the address of the version that `folder` is a copy of, or None if it was not fetched."""
    return read_versioned_json(folder / _ADDRESS)["address"] if (folder / _ADDRESS).is_file() else None


def _pointer(name: str) -> Path:
    return models_folder() / "names" / fingerprint(name)
