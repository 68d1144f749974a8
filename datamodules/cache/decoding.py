"""Decoding every file once, into memory-mapped arrays keyed by content and preprocessing."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from filelock import FileLock
from platformdirs import user_cache_path

from chestlab.cores import usable_cores
from chestlab.datamodules.cache.digests import HashedFile, file_digest
from chestlab.datamodules.cache.packs import THUMBNAIL_SIZE, Entry, JoinedRows, Pack, Place, Stored
from chestlab.datamodules.cache.shelf import Shelf, scale_key, settings_key
from chestlab.datamodules.cache.space import cache_limit, cache_usage, clear_cache
from chestlab.datamodules.readers import LeftOutError, Preprocessing, UnreadableError, read_pictures
from chestlab.datamodules.readers.grey_scale import choose_scale, infer_scale
from chestlab.datamodules.readers.margins import Box
from chestlab.datamodules.readers.volume import is_volume
from chestlab.errors import ChestlabError, DataChangedError
from chestlab.storage import fingerprint
from chestlab.terminal import progress

__all__ = [
    "BOX_COLUMNS",
    "THUMBNAIL_SIZE",
    "Decoded",
    "cache_folder",
    "cache_limit",
    "cache_usage",
    "clear_cache",
    "decode_once",
    "hash_files",
]

BOX_COLUMNS = [f"box_{edge}" for edge in Box._fields]  # the part of the file that the pixels show
_COLUMNS = ["file", "cache_row", "slice", "width", "height", "format", "mode"]
_COLUMNS += ["header_patient", "series", "stack", "position", "modality", *BOX_COLUMNS]
_CHANGED = "changed while it was being read"

T = TypeVar("T")
R = TypeVar("R")
Rows = np.ndarray | JoinedRows


@dataclass(frozen=True)
class Decoded:
    """A file is known here by its position in the list of files."""

    digests: list[str]  # of each file's content
    pictures: pd.DataFrame  # a row per picture, in the files' order; `cache_row` indexes the two arrays
    pixels: Rows  # uint8 (rows, size, size)
    thumbnails: Rows  # uint8 (rows, 32, 32), of the whole file, whatever the preprocessing
    unreadable: dict[int, str]
    notes: dict[int, list[str]]  # for `Notes`
    preprocessing: Preprocessing  # with the grey scale that was inferred
    scale_notices: list[str]


def cache_folder(chosen: Path | None = None) -> Path:
    return chosen or Path(os.environ.get("CHESTLAB_CACHE") or user_cache_path("chestlab"))


def hash_files(files: Sequence[Path], cache: Path) -> list[str]:
    """The digest of each file's content, or an empty one if it cannot be opened."""
    if not files:
        return []
    with _explaining_faults(cache):
        return list(_in_threads(lambda file: file_digest(file, cache), files, "Checking files"))


def decode_once(
    files: Sequence[Path], preprocessing: Preprocessing, cache: Path, fixed: list[str] | None = None
) -> Decoded:
    """Decode the files that the cache lacks. Of processes that share a disk and a set, one does it.

    `fixed` has the files' digests, if they were hashed earlier. A file that the cache holds is then not opened, and
    any other raises a `DataChangedError` if its content has changed.
    """
    digests = fixed or hash_files(files, cache)
    hashed = [HashedFile(file, digest, cache) for file, digest in zip(files, digests, strict=True)]
    with writing_in_turn(cache, [settings_key(preprocessing), digests]):
        decoded = _fill(Shelf(cache, preprocessing, set(digests)), hashed, preprocessing)
    changed = [files[number] for number, reason in decoded.unreadable.items() if reason == _CHANGED]
    if fixed and changed:
        raise DataChangedError.of(changed)
    return decoded


@contextmanager
def writing_in_turn(cache: Path, work: object) -> Iterator[None]:
    """This only saves doing `work` twice: packs are safe without the lock, so its file need not stay."""
    lock = cache / f"chestlab-{fingerprint(work)}.lock"
    with _explaining_faults(cache), FileLock(lock):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def joined_packs(places: Sequence[Place], size: int) -> tuple[Rows, Rows, dict[Pack, int]]:
    """The pixels and the thumbnails of the packs that hold `places`, and at which row each pack starts."""
    packs = list(dict.fromkeys(place.pack for place in places))
    for pack in packs:
        with suppress(OSError):
            os.utime(pack.folder)  # eviction goes by this
    starts = dict(zip(packs, accumulate((len(pack.pixels) for pack in packs), initial=0), strict=False))
    pixels, thumbnails = [pack.pixels for pack in packs], [pack.thumbnails for pack in packs]
    return _joined(pixels, size), _joined(thumbnails, THUMBNAIL_SIZE), starts


@contextmanager
def _explaining_faults(cache: Path) -> Iterator[None]:
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ChestlabError(
            f"The cache {cache} cannot be written: {error.strerror or error}. "
            "Set CHESTLAB_CACHE (or data.cache, which overrides it) to a folder with room that you may write to."
        ) from error


def _fill(shelf: Shelf, files: Sequence[HashedFile], given: Preprocessing) -> Decoded:
    """A new file may change the set's grey scale. Then those that were read with another are decoded again."""
    failures: dict[int, str] = {}  # never stored, since a failure may be a passing one
    digests = [file.digest for file in files]

    def read(number: int, preprocessing: Preprocessing) -> Stored | str:
        result = _decode(files[number].path, digests[number], preprocessing)
        return _CHANGED if files[number].has_changed() else result  # or its pixels would go under the old digest

    def decoded(numbers: list[int], preprocessing: Preprocessing) -> Iterator[Stored]:
        threads = 2 if any(is_volume(files[number].path) for number in numbers) else 8  # each holds one whole volume
        results = _in_threads(lambda number: read(number, preprocessing), numbers, "Decoding images", threads)
        for number, result in zip(numbers, results, strict=True):
            if isinstance(result, str):
                failures[number] = result
            else:
                yield result

    while True:
        preprocessing, notices = infer_scale(map(shelf.evidence.get, digests), given)
        places = [shelf.find(digest, preprocessing) for digest in digests]
        lacking = [number for number, place in enumerate(places) if place is None]
        alone = {"", *(digests[number] for number in failures)}  # a copy under another name may yet be readable
        one_of_each = {n if digests[n] in alone else digests[n]: n for n in lacking if n not in failures}
        if not one_of_each:
            unreadable = {number: failures[number] for number in lacking}
            return _assemble(digests, places, unreadable, preprocessing, notices)
        shelf.store(decoded(list(one_of_each.values()), preprocessing))


def _decode(file: Path, digest: str, preprocessing: Preprocessing) -> Stored | str:
    """A string says why the file is unreadable."""
    try:
        pictures = read_pictures(file, preprocessing)
    except LeftOutError as error:
        return Entry(digest, "", None, [error.note], []), np.empty(0, np.uint8), np.empty(0, np.uint8)
    except UnreadableError as error:
        return error.reason
    if not digest:
        return _CHANGED
    evidence, notes = pictures[0].evidence, pictures[0].notes
    pixels, boxes = zip(*(picture.for_model(preprocessing) for picture in pictures), strict=True)
    facts = [
        [p.slice, *p.size, p.format, p.mode, p.patient, p.series, p.stack, p.position, p.modality, *box]
        for p, box in zip(pictures, boxes, strict=True)
    ]
    return (
        Entry(digest, scale_key(evidence, preprocessing), evidence, notes, facts),
        np.stack(pixels),
        np.stack([picture.resized(THUMBNAIL_SIZE) for picture in pictures]),
    )


def _assemble(
    digests: list[str],
    places: list[Place | None],
    unreadable: dict[int, str],
    preprocessing: Preprocessing,
    scale_notices: list[str],
) -> Decoded:
    pixels, thumbnails, first_rows = joined_packs(list(filter(None, places)), preprocessing.image_size)
    rows, notes = [], {}
    for number, (entry, pack, row) in ((number, place) for number, place in enumerate(places) if place):
        rows += [(number, at, *facts) for at, facts in enumerate(entry.pictures, first_rows[pack] + row)]
        if said := list(filter(None, [*entry.notes, choose_scale(entry.evidence, preprocessing).note])):
            notes[number] = said
    pictures = pd.DataFrame(rows, columns=_COLUMNS).astype({"file": int, "cache_row": int, "slice": int})
    return Decoded(digests, pictures, pixels, thumbnails, unreadable, notes, preprocessing, scale_notices)


def _joined(parts: list[np.ndarray], side: int) -> Rows:
    return parts[0] if len(parts) == 1 else JoinedRows(parts, side)


def _in_threads(work: Callable[[T], R], items: Sequence[T], description: str, most: int = 8) -> Iterator[R]:
    def results() -> Iterator[R]:
        with ThreadPoolExecutor(min(most, usable_cores())) as pool:
            for start in range(0, len(items), 64):  # in portions, so that results cannot pile up
                yield from pool.map(work, items[start : start + 64])

    return iter(progress(results(), description, len(items)))
