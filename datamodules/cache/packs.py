"""Reading and writing packs. A pack is a cache folder with the images of many files, and never changes."""

import json
import os
import secrets
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from chestlab.datamodules.readers.evidence import Evidence
from chestlab.storage import write_file

THUMBNAIL_SIZE = 32
PIXELS, THUMBNAILS, INDEX = "pixels.u8", "thumbnails.u8", "index.json"
CONTENTS = "contents.json"  # written last, so a pack without it is unfinished
_PACK_BYTES = 1_000_000_000  # limits the work that a killed process loses, and the step by which the cache shrinks


class Entry(NamedTuple):
    """A pack's record of one decoded file."""

    digest: str
    scale: str  # the grey scale that was used, if the file states none
    evidence: Evidence | None
    notes: Sequence[str]
    images: list[list[Any]]  # each image's size, format and header fields; empty if the file is left out

    @property
    def key(self) -> str:
        """The file's digest and grey scale, by which the entry is looked up."""
        return f"{self.digest} {self.scale}"


Stored = tuple[Entry, np.ndarray, np.ndarray]  # with its pixels and its thumbnails


@dataclass(frozen=True, eq=False)
class Pack:
    """An open pack. It is marked as in use for as long as `pixels` is mapped."""

    folder: Path
    pixels: np.ndarray
    thumbnails: np.ndarray


class Place(NamedTuple):
    """Where in the cache one file's images are."""

    entry: Entry
    pack: Pack
    row: int  # of the entry's first image

    def stored(self) -> Stored:
        """Return the entry with its pixels and its thumbnails."""
        rows = slice(self.row, self.row + len(self.entry.images))
        return self.entry, self.pack.pixels[rows], self.pack.thumbnails[rows]


class JoinedRows:
    """Several memory maps, indexed as if they were one array."""

    def __init__(self, parts: Sequence[np.ndarray], side: int) -> None:
        self._parts = [np.asarray(part) for part in parts]  # views: a memmap is slow to index
        self._starts = np.cumsum([0, *map(len, parts)])
        self.shape = (int(self._starts[-1]), side, side)

    def __getitem__(self, rows: Any) -> np.ndarray:
        flat = np.ravel(rows)
        parts = np.searchsorted(self._starts, flat, side="right") - 1
        result = np.empty((len(flat), *self.shape[1:]), np.uint8)
        for place, (part, row) in enumerate(zip(parts.tolist(), (flat - self._starts[parts]).tolist(), strict=True)):
            result[place] = self._parts[part][row]
        return result.reshape(*np.shape(rows), *self.shape[1:])


def listed_keys(folder: Path) -> set[str]:
    """Return the keys of the pack in `folder` without opening it. An unfinished pack has none."""
    try:
        return set(map(str, json.loads((folder / CONTENTS).read_bytes())["keys"]))
    except (OSError, ValueError, KeyError, TypeError):
        return set()


def open_pack(folder: Path, size: int) -> list[Place]:
    """Map the pack in `folder`, whose images are `size` pixels wide, and return the place of each file.

    The list is empty if the pack is damaged or has just been evicted.
    """
    try:
        with (folder / PIXELS).open("rb") as pixels, (folder / THUMBNAILS).open("rb") as thumbnails:
            _mark_in_use(pixels)
            if json.loads((folder / CONTENTS).read_bytes())["checksums"] != _checksums(folder):
                return []
            entries = [
                Entry(digest, scale, evidence and Evidence(*evidence), tuple(notes), images)
                for digest, scale, evidence, notes, images in json.loads((folder / INDEX).read_bytes())
            ]
            *rows, count = np.cumsum([0, *(len(entry.images) for entry in entries)]).tolist()
            pack = Pack(folder, _mapped(pixels, count, size), _mapped(thumbnails, count, THUMBNAIL_SIZE))
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []
    return [Place(entry, pack, row) for entry, row in zip(entries, rows, strict=True)]


def write_packs(cache: Path, settings_key: str, size: int, files: Iterable[Stored]) -> Iterator[list[Place]]:
    """Store decoded files in as many new packs as they need.

    Args:
        cache: The cache folder.
        settings_key: The start of each pack's name.
        size: The images' width and height.
        files: The decoded files.

    Yields:
        The places in each pack, once it is finished.

    Raises:
        OSError: If a pack cannot be written.
    """
    remaining = iter(files)
    for first in remaining:
        folder = cache / f"{settings_key}-{secrets.token_hex(8)}"
        folder.mkdir(mode=0o700)
        with (folder / PIXELS).open("w+b") as pixels:
            _mark_in_use(pixels)
            _fill_pack(folder, pixels, chain([first], remaining))
            places = open_pack(folder, size)
        if not places:
            raise OSError(f"{folder.name} was removed or changed while it was being written")
        yield places


def _fill_pack(folder: Path, pixels: BinaryIO, files: Iterator[Stored]) -> None:
    entries = []
    with (folder / THUMBNAILS).open("wb") as thumbnails:
        for entry, images, small_images in files:
            entries.append(entry)
            pixels.write(images.tobytes())
            thumbnails.write(small_images.tobytes())
            if pixels.tell() >= _PACK_BYTES:
                break
        for file in (pixels, thumbnails):
            file.flush()
            os.fsync(file.fileno())
    write_file(folder / INDEX, json.dumps(entries))
    write_file(folder / CONTENTS, json.dumps({"keys": [one.key for one in entries], "checksums": _checksums(folder)}))


def claim(file: BinaryIO) -> bool:
    """Try to lock `file` exclusively until it is closed. Return False if it is in use, even by this process."""
    if sys.platform != "win32":  # Windows itself refuses to delete a file that is in use
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)  # some network disks have no locks
    return True


def _mark_in_use(file: BinaryIO) -> None:
    """Take a shared lock. It lasts as long as any memory map of `file`, and ends even if the process is killed."""
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)


def _mapped(file: BinaryIO, count: int, side: int) -> np.ndarray:
    shape = (count, side, side)
    return np.memmap(file, np.uint8, "r", shape=shape) if count else np.empty(shape, np.uint8)


def _checksums(folder: Path) -> list[int]:
    checksums = []
    for name in (PIXELS, THUMBNAILS, INDEX):
        checksum = 0
        with (folder / name).open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
        checksums.append(checksum)
    return checksums
