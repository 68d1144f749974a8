"""Keeping small arrays in the cache, such as a set's hashes and duplicates, so that later starts need not compute them.

A memo is only ever a shortcut. One that is missing, damaged or cannot be written costs time and changes no result.
"""

import io
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from chestlab import __version__
from chestlab.storage import fingerprint, write_file

MEMO_FILE = re.compile(r"chestlab-memo-[0-9a-f]{16}\.npz")
_MOST_MEMOS = 256


def read_memo(cache: Path, name: object) -> np.ndarray | None:
    """Return the array that `cache` holds under `name`, or None. `name` is anything that JSON can hold."""
    file = _file(cache, name)
    try:
        with np.load(io.BytesIO(file.read_bytes())) as memo:  # a zip file, whose checksum reveals any damage
            values = memo["values"]
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        return None
    with suppress(OSError):
        os.utime(file)
    return values


def write_memo(cache: Path, name: object, values: np.ndarray) -> None:
    """Keep `values` in `cache` under `name`, and delete the least recently used memos beyond the 256th."""
    content = io.BytesIO()
    np.savez(content, values=values)
    with suppress(OSError):
        write_file(_file(cache, name), content.getvalue())
        memos = [file for file in cache.iterdir() if MEMO_FILE.fullmatch(file.name)]
        for file in sorted(memos, key=lambda one: one.lstat().st_mtime_ns)[:-_MOST_MEMOS]:
            file.unlink()


def _file(cache: Path, name: object) -> Path:
    return cache / f"chestlab-memo-{fingerprint([__version__, name])}.npz"
