"""Measuring and freeing the cache's disk space. Only files that chestlab wrote and is not using are deleted."""

import os
import re
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from chestlab.datamodules.cache.digests import MEMO_FOLDER
from chestlab.datamodules.cache.memos import MEMO_FILE
from chestlab.datamodules.cache.packs import CONTENTS, INDEX, PIXELS, THUMBNAILS, claim
from chestlab.errors import ChestlabError

DEFAULT_LIMIT_GB = 20

_PACK = re.compile(r"[0-9a-f]{16}(-[0-9a-f]{16})?")  # version 0.1 named its entries by the first half alone
_LOCK = re.compile(r"chestlab-[0-9a-f]{16}\.lock")
_MEMO = re.compile(r"[0-9a-f]{16}")
_SEGMENTER = re.compile(r"chestlab-segmenter-[0-9a-f]{16}\.safetensors")
_OLD_LOCK = "lock"
_PACK_FILES = [form.format(name) for name in (CONTENTS, INDEX, THUMBNAILS, PIXELS) for form in ("{}", ".{}.partial")]
_JUST_STARTED_SECONDS = 60


class _Occupant(NamedTuple):
    finished: bool
    last_used: int
    size: int
    folder: Path


def cache_usage(folder: Path) -> int:
    """Return how many bytes chestlab keeps in the cache `folder`."""
    return sum(pack.size for pack in _packs(folder)) + sum(map(_size, _memos(folder) + _single_files(folder)))


def clear_cache(folder: Path) -> int:
    """Empty the cache `folder`, except for what a run is using, and return how many bytes were freed.

    Raises:
        ChestlabError: If a file cannot be deleted.
    """
    before = cache_usage(folder)
    try:
        for pack in _packs(folder):
            remove_pack(pack.folder)
        _remove_stale_locks(folder)
        memos = _memos(folder)
        for file in memos + _single_files(folder):
            file.unlink(missing_ok=True)
    except OSError as error:
        raise ChestlabError(f"The cache {folder} (CHESTLAB_CACHE) cannot be cleared: {error.strerror}.") from error
    if memos:
        with suppress(OSError):  # the folder also holds files that are not chestlab's
            (folder / MEMO_FOLDER).rmdir()
    return max(0, before - cache_usage(folder))


def cache_limit() -> float:
    """Return the cache's size limit in bytes, which `CHESTLAB_CACHE_GB` sets.

    Raises:
        ChestlabError: If that variable is negative or not a number.
    """
    text = os.environ.get("CHESTLAB_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise ChestlabError(f"CHESTLAB_CACHE_GB is '{text}'. Expected a number of gigabytes, such as 50 or 0.5.")


def evict(cache: Path, limit: float, needed: Collection[Path]) -> None:
    """Remove unfinished packs from `cache`, and then the least recently used until the rest fit in `limit` bytes.

    Packs that are in use, and the folders in `needed`, are kept.
    """
    packs = sorted(_packs(cache))
    total = sum(pack.size for pack in packs)
    for pack in packs:
        if (total > limit or not pack.finished) and pack.folder not in needed:
            with suppress(OSError):  # in a shared cache, the pack may belong to another user
                if remove_pack(pack.folder):
                    total -= pack.size
    with suppress(OSError):
        _remove_stale_locks(cache)


def segmenter_file(cache: Path, key: str) -> Path:
    """Return where in `cache` the segmenter with this `key` is kept. Segmenters are small, and never evicted."""
    return cache / f"chestlab-segmenter-{key}.safetensors"


def pack_folders(cache: Path) -> list[Path]:
    """Return the paths in `cache` that are named like packs."""
    return _named(cache, _PACK)


def remove_pack(folder: Path) -> bool:
    """Delete the pack in `folder` and return True, or return False if it is in use."""
    if _may_be_starting(folder):
        return False
    with ExitStack() as claims:
        for name in (PIXELS, _OLD_LOCK):
            with suppress(FileNotFoundError):
                if not claim(claims.enter_context((folder / name).open("r+b"))):
                    return False
        if os.name == "nt":
            claims.close()  # an open file cannot be deleted there
        for name in [*_PACK_FILES, _OLD_LOCK]:
            (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # the folder also holds files that are not chestlab's
        folder.rmdir()
    return True


def _may_be_starting(folder: Path) -> bool:
    """Return whether the pack is so new that its writer may not have marked it as in use yet."""
    with suppress(FileNotFoundError):
        bare = all(file.name == PIXELS for file in folder.iterdir()) and not _size(folder / PIXELS)
        return bare and time.time() - folder.stat().st_mtime < _JUST_STARTED_SECONDS
    return False


def _packs(cache: Path) -> list[_Occupant]:
    packs = []
    for folder in pack_folders(cache):
        with suppress(OSError):  # not a folder, not ours to read, or evicted meanwhile
            names = {file.name for file in folder.iterdir()}.intersection(_PACK_FILES)
            if any(".u8" in name for name in names):  # an index.json alone could be another program's
                finished = (CONTENTS if "-" in folder.name else INDEX) in names
                size = sum(_size(folder / name) for name in names)
                packs.append(_Occupant(finished, folder.stat().st_mtime_ns, size, folder))
    return packs


def _memos(cache: Path) -> list[Path]:
    def holds_a_hash(file: Path) -> bool:
        with suppress(OSError):
            return _size(file) == 64 and bool(re.fullmatch(rb"[0-9a-f]{64}", file.read_bytes()))
        return False

    return list(filter(holds_a_hash, _named(cache / MEMO_FOLDER, _MEMO)))


def _single_files(cache: Path) -> list[Path]:
    return _named(cache, _SEGMENTER) + _named(cache, MEMO_FILE)


def _remove_stale_locks(cache: Path) -> None:
    for lock in _named(cache, _LOCK):
        with suppress(FileNotFoundError), lock.open("r+b") as file:
            if claim(file):
                lock.unlink()


def _named(folder: Path, name: re.Pattern[str]) -> list[Path]:
    """List the entries that match `name`. Links are skipped: chestlab makes none, and they might lead anywhere."""
    return [path for path in folder.glob("*") if name.fullmatch(path.name) and not path.is_symlink()]


def _size(file: Path) -> int:
    with suppress(FileNotFoundError):
        return file.lstat().st_size
    return 0
