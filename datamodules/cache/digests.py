"""Hashing a file's content. Image ids are made from these digests and stored in runs, so they must not change."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from chestlab.datamodules.readers.volume import voxel_file
from chestlab.storage import fingerprint

MEMO_FOLDER = "hashes"
_LARGE_FILE_BYTES = 16_000_000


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
