"""Decoding every file once, into memory-mapped arrays keyed by content and preprocessing."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from filelock import FileLock
from platformdirs import user_cache_path

from chestlab.datamodules.readers import Preprocessing, UnreadableError, read_pictures
from chestlab.datamodules.readers.volume import is_volume, voxel_file
from chestlab.storage import atomic_write, fingerprint, write_file
from chestlab.terminal import progress

THUMBNAIL_SIZE = 32
_VERSION = 1  # raise it when a reader's output changes
_LARGE_FILE_BYTES = 16_000_000
_COLUMNS = ["file", "slice", "width", "height", "format", "mode", "header_patient", "series", "position"]

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Decoded:
    digests: list[str]  # of each file's content
    pictures: pd.DataFrame  # a row per picture; `file` is its position in the list of files
    pixels: np.ndarray  # uint8 (pictures, size, size)
    thumbnails: np.ndarray  # uint8 (pictures, 32, 32), the same for every image size
    unreadable: dict[int, str]


def cache_folder(chosen: Path | None = None) -> Path:
    return chosen or Path(os.environ.get("CHESTLAB_CACHE") or user_cache_path("chestlab"))


def decode_once(files: Sequence[Path], preprocessing: Preprocessing, cache: Path) -> Decoded:
    """Open the files' cache entry, building it first if need be. Of processes that share a disk, one builds it."""
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    digests = list(_in_threads(lambda file: _digest(file, cache), files, "Checking files"))
    entry = cache / fingerprint([_VERSION, preprocessing.model_dump(), digests])
    entry.mkdir(mode=0o700, exist_ok=True)
    with FileLock(entry / "lock"):
        decoded = _open(entry, digests, preprocessing.image_size)
        if decoded is None or decoded.unreadable:  # a failure may have been a passing one
            _build(entry, files, preprocessing)
            decoded = _open(entry, digests, preprocessing.image_size)
    if decoded is None:
        raise OSError(f"The cache entry {entry} was removed while it was being built.")
    return decoded


def _digest(file: Path, cache: Path) -> str:
    try:
        parts = dict.fromkeys([file, voxel_file(file)])
        return fingerprint([_content_hash(part, cache) for part in parts])
    except (OSError, ValueError):
        return "unreadable"  # decoding will say why


def _content_hash(file: Path, cache: Path) -> str:
    status = file.stat()
    memo = None
    if status.st_size > _LARGE_FILE_BYTES:  # or every launch would read LUNA16's 120 GB again
        identity = [str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        memo = cache / "hashes" / fingerprint(identity)
        if memo.is_file() and len(known := memo.read_text()) == 64:
            return known
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if memo:
        memo.parent.mkdir(exist_ok=True)
        memo.write_text(digest)
    return digest


def _build(entry: Path, files: Sequence[Path], preprocessing: Preprocessing) -> None:
    def decode(file: Path) -> list[tuple[list[Any], np.ndarray, np.ndarray]] | str:
        try:
            pictures = read_pictures(file, preprocessing)
        except UnreadableError as error:
            return error.reason
        return [
            (
                [p.slice, p.pixels.shape[1], p.pixels.shape[0], p.format, p.mode, p.patient, p.series, p.position],
                p.resized(preprocessing.image_size),
                p.resized(THUMBNAIL_SIZE),
            )
            for p in pictures
        ]

    rows, unreadable = [], []
    (entry / "index.json").unlink(missing_ok=True)
    threads = 2 if any(map(is_volume, files)) else 8  # each thread holds one whole volume
    with atomic_write(entry / "pixels.u8") as pixels, atomic_write(entry / "thumbnails.u8") as thumbnails:
        for number, result in enumerate(_in_threads(decode, files, "Decoding images", threads)):
            if isinstance(result, str):
                unreadable.append([number, result])
                continue
            for facts, image, thumbnail in result:
                rows.append([number, *facts])
                pixels.write(image.tobytes())
                thumbnails.write(thumbnail.tobytes())
    write_file(entry / "index.json", json.dumps({"pictures": rows, "unreadable": unreadable}))


def _open(entry: Path, digests: list[str], size: int) -> Decoded | None:
    """None if the entry is missing or damaged."""
    try:
        index = json.loads((entry / "index.json").read_bytes())
        count = len(index["pictures"])
        pixels, thumbnails = (
            np.memmap(entry / name, np.uint8, "r", shape=(count, side, side))
            if count
            else np.empty((0, side, side), np.uint8)
            for name, side in [("pixels.u8", size), ("thumbnails.u8", THUMBNAIL_SIZE)]
        )
    except (FileNotFoundError, ValueError):
        return None
    pictures = pd.DataFrame(index["pictures"], columns=_COLUMNS).astype({"file": int, "slice": int})
    return Decoded(digests, pictures, pixels, thumbnails, dict(index["unreadable"]))


def _in_threads(work: Callable[[T], R], items: Sequence[T], description: str, most: int = 8) -> Iterator[R]:
    def results() -> Iterator[R]:
        with ThreadPoolExecutor(min(most, os.cpu_count() or 1)) as pool:
            for start in range(0, len(items), 64):  # in portions, so that results cannot pile up
                yield from pool.map(work, items[start : start + 64])

    return iter(progress(results(), description, len(items)))
