"""Decoding every file once, into memory-mapped arrays keyed by content and preprocessing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from filelock import FileLock
from platformdirs import user_cache_path

from chestlab.cores import map_in_threads
from chestlab.datamodules.cache.digests import HashedFile, file_digest, file_state
from chestlab.datamodules.cache.memos import read_memo, write_memo
from chestlab.datamodules.cache.packs import THUMBNAIL_SIZE, Entry, JoinedRows, Pack, Place, Stored
from chestlab.datamodules.cache.set_cache import SetCache, scale_key, settings_key
from chestlab.datamodules.cache.space import cache_limit, cache_usage, clear_cache
from chestlab.datamodules.readers import LeftOutError, Preprocessing, UnreadableError, decode_file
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
_FILES_AT_ONCE = 64  # handing a thread one file would cost more than asking for its state
_CHANGED = "changed while it was being read"

T = TypeVar("T")
R = TypeVar("R")
Rows = np.ndarray | JoinedRows


@dataclass(frozen=True)
class Decoded:
    """The decoded images of a list of files. A file is identified by its position in that list."""

    digests: list[str]  # of each file's content
    images: pd.DataFrame  # a row per image, in the files' order; `cache_row` indexes the two arrays
    pixels: Rows  # uint8 (rows, size, size)
    thumbnails: Rows  # uint8 (rows, 32, 32), of the whole file, whatever the preprocessing
    unreadable: dict[int, str]
    notes: dict[int, list[str]]  # what the reader said of each file, for `Notes`
    preprocessing: Preprocessing  # with the grey scale that was inferred
    scale_notices: list[str]


def cache_folder(chosen: Path | None = None) -> Path:
    """Return the `chosen` folder, or else `CHESTLAB_CACHE`, or else the user's cache folder."""
    return chosen or Path(os.environ.get("CHESTLAB_CACHE") or user_cache_path("chestlab"))


def hash_files(files: Sequence[Path], cache: Path) -> list[str]:
    """Return the digest of each of `files`, or an empty string for one that cannot be opened.

    The digests are kept in `cache`, so a file is read again only if its `file_state` has changed.

    Raises:
        ChestlabError: If the cache cannot be written.
    """
    if not files:
        return []
    portions = (files[start : start + _FILES_AT_ONCE] for start in range(0, len(files), _FILES_AT_ONCE))
    states = list(chain.from_iterable(map_in_threads(lambda some: list(map(file_state, some)), portions, 8)))
    start = os.path.commonprefix([str(file.absolute()) for file in files])  # noqa: RUF071 (files may be on two drives)
    name = ["hashes", start.rpartition(os.sep)[0]]
    with writing_in_turn(cache, name):
        memo = read_memo(cache, name)
        known: dict[str, str] = {} if memo is None else dict(memo.astype(str).tolist())
        new = [number for number, state in enumerate(states) if state not in known]
        read = dict(zip(new, _in_threads(lambda n: file_digest(files[n], cache), new, "Checking files"), strict=True))
        digests = [read[number] if number in read else known[state] for number, state in enumerate(states)]
        if any(states[number] and digests[number] for number in new):
            now = {state: digest for state, digest in zip(states, digests, strict=True) if state and digest}
            # Other commands may choose other files of this folder, so a bounded number of earlier entries stay.
            earlier = [entry for entry in known.items() if entry[0] not in now][: max(len(now), 100_000)]
            write_memo(cache, name, np.array([*now.items(), *earlier], "S16"))
    return digests


def decode_once(
    files: Sequence[Path], preprocessing: Preprocessing, cache: Path, fixed: list[str] | None = None
) -> Decoded:
    """Decode the files that are missing from the cache, and open all of them from there.

    If several processes share the cache and ask for the same files, only one decodes them.

    Args:
        files: The files to read.
        preprocessing: How to turn each into square 8-bit images.
        cache: The cache folder.
        fixed: The files' digests, if they were hashed earlier. A file that the cache holds is then not opened.

    Raises:
        ChestlabError: If the cache cannot be written.
        DataChangedError: If a file that has to be decoded no longer matches its digest in `fixed`.
    """
    digests = fixed or hash_files(files, cache)
    hashed = [HashedFile(file, digest, cache) for file, digest in zip(files, digests, strict=True)]
    with writing_in_turn(cache, [settings_key(preprocessing), digests]):
        decoded = _fill(SetCache(cache, preprocessing, set(digests)), hashed, preprocessing)
    changed = [files[number] for number, reason in decoded.unreadable.items() if reason == _CHANGED]
    if fixed and changed:
        raise DataChangedError.of(changed)
    return decoded


@contextmanager
def writing_in_turn(cache: Path, work: object) -> Iterator[None]:
    """Make other processes wait within this block if they would write the same `work` to `cache`.

    `work` is anything that JSON can hold. The lock only avoids doing it twice. Packs are safe without it, so the lock
    file can be deleted afterwards.

    Raises:
        ChestlabError: If the cache cannot be written.
    """
    lock = cache / f"chestlab-{fingerprint(work)}.lock"
    with _explaining_faults(cache), FileLock(lock):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def joined_packs(places: Sequence[Place], size: int) -> tuple[Rows, Rows, dict[Pack, int]]:
    """Return the pixels and thumbnails of the packs that hold `places`, and the row at which each pack starts.

    `size` is the images' width and height.
    """
    packs = list(dict.fromkeys(place.pack for place in places))
    for pack in packs:
        with suppress(OSError):
            os.utime(pack.folder)  # eviction removes the least recently used packs first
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


def _fill(cached: SetCache, files: Sequence[HashedFile], given: Preprocessing) -> Decoded:
    """Decode until nothing is missing. A new file can change the set's grey scale, so some may need decoding again."""
    failures: dict[int, str] = {}  # not cached, because a failure may be temporary
    digests = [file.digest for file in files]

    def read(number: int, preprocessing: Preprocessing) -> Stored | str:
        result = _decode(files[number].path, digests[number], preprocessing)
        # The pixels of a changed file must not be cached under its old digest.
        return _CHANGED if files[number].has_changed() else result

    def decoded(numbers: list[int], preprocessing: Preprocessing) -> Iterator[Stored]:
        # Each thread holds a whole volume in memory.
        threads = 2 if any(is_volume(files[number].path) for number in numbers) else 8
        results = _in_threads(lambda number: read(number, preprocessing), numbers, "Decoding images", threads)
        for number, result in zip(numbers, results, strict=True):
            if isinstance(result, str):
                failures[number] = result
            else:
                yield result

    while True:
        preprocessing, notices = infer_scale(map(cached.evidence.get, digests), given)
        places = [cached.find(digest, preprocessing) for digest in digests]
        missing = [number for number, place in enumerate(places) if place is None]
        alone = {"", *(digests[number] for number in failures)}  # a duplicate under another name may still be readable
        # Identical files are decoded only once.
        one_of_each = {n if digests[n] in alone else digests[n]: n for n in missing if n not in failures}
        if not one_of_each:
            unreadable = {number: failures[number] for number in missing}
            return _assemble(digests, places, unreadable, preprocessing, notices)
        cached.store(decoded(list(one_of_each.values()), preprocessing))


def _decode(file: Path, digest: str, preprocessing: Preprocessing) -> Stored | str:
    """Return what to cache for a file, or the reason why it is unreadable."""
    try:
        images = decode_file(file, preprocessing)
    except LeftOutError as error:
        return Entry(digest, "", None, [error.note], []), np.empty(0, np.uint8), np.empty(0, np.uint8)
    except UnreadableError as error:
        return error.reason
    if not digest:
        return _CHANGED
    evidence, notes = images[0].evidence, images[0].notes
    pixels, boxes = zip(*(image.for_model(preprocessing) for image in images), strict=True)
    facts = [
        [p.slice, *p.size, p.format, p.mode, p.patient, p.series, p.stack, p.position, p.modality, *box]
        for p, box in zip(images, boxes, strict=True)
    ]
    return (
        Entry(digest, scale_key(evidence, preprocessing), evidence, notes, facts),
        np.stack(pixels),
        np.stack([image.resized(THUMBNAIL_SIZE) for image in images]),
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
    for number, place in enumerate(places):
        if not place:
            continue
        entry, pack, row = place
        rows += [(number, at, *facts) for at, facts in enumerate(entry.images, first_rows[pack] + row)]
        if said := list(filter(None, [*entry.notes, choose_scale(entry.evidence, preprocessing).note])):
            notes[number] = said
    images = pd.DataFrame(rows, columns=_COLUMNS).astype({"file": int, "cache_row": int, "slice": int})
    return Decoded(digests, images, pixels, thumbnails, unreadable, notes, preprocessing, scale_notices)


def _joined(parts: list[np.ndarray], side: int) -> Rows:
    return parts[0] if len(parts) == 1 else JoinedRows(parts, side)


def _in_threads(work: Callable[[T], R], items: Sequence[T], description: str, most: int = 8) -> Iterator[R]:
    return iter(progress(map_in_threads(work, items, most), description, len(items)))
