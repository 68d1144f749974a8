"""Hashing a file's content. Image ids are made from these digests and stored in runs, so they must not change."""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from chestlab.datamodules.readers.volume import voxel_file
from chestlab.errors import ChestlabError
from chestlab.storage import fingerprint

MEMO_FOLDER = "hashes"
_LARGE_FILE_BYTES = 16_000_000
_SETTLED_SECONDS = 3  # file systems count time in steps of up to two seconds


class HashedFile(NamedTuple):
    """A file, and the digest that it had when it was first read."""

    path: Path
    digest: str
    cache: Path

    def has_changed(self) -> bool:
        """Hash the file again, and return whether its digest differs."""
        return file_digest(self.path, self.cache) != self.digest


def file_digest(file: Path, cache: Path) -> str:
    """Return a digest of the content of `file`, and of its voxel file if that is separate.

    It is empty if the file cannot be opened, which decoding then reports. The hashes of large files are kept in
    `cache`.
    """
    try:
        if not file.is_file():
            return ""
        return fingerprint([_content_hash(part, cache) for part in dict.fromkeys([file, voxel_file(file)])])
    except (OSError, ValueError):
        return ""


def file_state(file: Path) -> str:
    """Return 16 hexadecimal digits that change whenever `file` or its voxel file does, without reading either.

    They cover the path, the inode, the size and the times, including the time of the last change of any kind, which no
    program can set back. The result is empty where that proves nothing: for a file that cannot be found, for one so
    new that it could change again within the same tick of the clock, and on Windows, which keeps no such time.
    """
    try:
        statuses = [part.stat() for part in dict.fromkeys([file, voxel_file(file)])]
    except (OSError, ValueError, ChestlabError):
        return ""
    if os.name == "nt" or not all(0 < one.st_ctime < time.time() - _SETTLED_SECONDS for one in statuses):
        return ""
    facts = [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in statuses]
    return hashlib.blake2b(os.fsencode(f"{file.absolute()} {facts}"), digest_size=8).hexdigest()


def _content_hash(file: Path, cache: Path) -> str:
    status = file.stat()
    memo = None
    if status.st_size > _LARGE_FILE_BYTES:  # keep the hash, or every launch would read LUNA16's 120 GB again
        identity = [str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        memo = cache / MEMO_FOLDER / fingerprint(identity)
        with suppress(OSError, ValueError):
            if re.fullmatch("[0-9a-f]{64}", known := memo.read_text()):
                return known
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if memo:
        with suppress(OSError):  # a cache that cannot be written does not make the file unreadable
            memo.parent.mkdir(exist_ok=True)
            memo.write_text(digest)
    return digest
