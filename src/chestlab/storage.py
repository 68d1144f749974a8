"""Writing files atomically, reading chestlab's versioned JSON files, and hashing."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from chestlab.errors import ChestlabError

FORMAT = 4  # the version that stored JSON files carry; experiments/store/migrations.py reads earlier ones


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Write `content` to `path` atomically, creating its folder. Text is encoded as UTF-8."""
    with atomic_write(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` atomically as JSON. NaN and infinity raise a `ValueError`."""
    write_file(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Return the content of the JSON file at `path`, which must have a `format` number.

    Raises:
        ChestlabError: If the file is damaged, or was written by a newer version of chestlab.
    """
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise ChestlabError(f"{path} is damaged, or was not written by chestlab.") from error
    if version > FORMAT:
        raise ChestlabError(f"{path} has format {version}, and this chestlab reads up to {FORMAT}. Upgrade chestlab.")
    return content


def fingerprint(content: Any) -> str:
    """Return a hash of `content` in 16 hexadecimal digits. It may be anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def file_hash(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
