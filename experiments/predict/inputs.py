"""Reading the files, folders and arrays that are given to a model, with files decoded on several cores."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from chestlab.cores import map_in_threads
from chestlab.datamodules.downloads.store import how_to_get, locate_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.layouts.files import walk_images
from chestlab.datamodules.readers import LeftOutError, Preprocessing, UnreadableError, decode_file
from chestlab.datamodules.readers.array import read_array
from chestlab.datamodules.readers.evidence import Evidence
from chestlab.datamodules.readers.grey_scale import choose_scale, has_scale, infer_scale
from chestlab.datamodules.readers.margins import WHOLE, Box
from chestlab.datamodules.readers.notes import Notes
from chestlab.datamodules.readers.volume import is_volume
from chestlab.datamodules.series import rejoined_series
from chestlab.errors import ChestlabError
from chestlab.terminal import progress

Location = str | os.PathLike[str]
Input = Location | ArrayLike | Sequence[Location]

_MOST_THREADS = 16


class Item(NamedTuple):
    """One preprocessed image to predict on, and where it came from."""

    path: str  # or `array N`, counting the images that were given as arrays
    pixels: np.ndarray
    scan: tuple[Path, str]  # the volume or folder, and within a folder the series or patient
    series: tuple[Path, str] | None = None  # of a DICOM file, with its folder
    position: float = 0
    modality: str = ""
    size: tuple[int, int] = (0, 0)  # width and height as stored
    relative: str = ""  # the file's path, relative to the folder that was given
    slice: int = -1  # the slice's index in a volume, or -1 for a 2D file
    stack: str = ""  # as in `DecodedImage`
    box: Box = WHOLE  # the part of the image that `pixels` show


def read_inputs(
    inputs: Sequence[Input],
    preprocessing: Preprocessing,
    on_failure: Callable[[str], None],
    notices: list[str],
    in_scans: bool = False,
) -> Iterator[Item]:
    """Read and preprocess the inputs of a prediction, lazily.

    Args:
        inputs: Files, folders, arrays, tensors, PIL images, or lists of these.
        preprocessing: The model's preprocessing.
        on_failure: Called with a message for each file that cannot be read.
        notices: Gets messages about what was inferred or left out. It is complete once the iterator is exhausted.
        in_scans: Look up patient ids, so that `whole_scans` can tell apart several scans in one folder.

    Yields:
        One item for each image or slice.

    Raises:
        ChestlabError: If an array is not an image or a stack of images.
    """
    notes, names = Notes(), (f"array {number}" for number in count())
    given: list[Any] = [one for many in inputs for one in (many if isinstance(many, list | tuple) else [many])]
    for are_paths, members in groupby(given, key=lambda one: isinstance(one, str | os.PathLike)):
        if are_paths:
            paths = list(map(locate_images, members))
            yield from _read_files(
                paths, preprocessing, on_failure, notices, notes, _patients(paths) if in_scans else {}
            )
            continue
        for stack in members:
            scan = None
            for image in read_array(_as_array(stack), preprocessing):
                name = next(names)
                notes.add(name, [choose_scale(image.evidence, preprocessing).note])
                scan = scan or (Path(name), "")
                yield Item(name, image.for_model(preprocessing)[0], scan)
    notices += notes.notices()


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Image.Image) and value.mode[0] not in "IF":  # palette indices are not grey levels
        value = value.convert("L")
    return np.asarray(value.numpy(force=True) if isinstance(value, Tensor) else value)


def _read_files(
    paths: Sequence[Location],
    preprocessing: Preprocessing,
    on_failure: Callable[[str], None],
    notices: list[str],
    notes: Notes,
    patients: dict[Path, str],
) -> Iterator[Item]:
    surveyed = has_scale(preprocessing)

    def read_ahead(entry: tuple[Path, str]) -> tuple[tuple[Path, str], _File | None]:
        # Volumes wait for their turn, because several at once would fill the memory.
        return entry, None if is_volume(entry[0]) else _read_file(*entry, preprocessing, patients)

    reads = map_in_threads(read_ahead, _files(paths, on_failure, notices), _MOST_THREADS)
    for (file, relative), read in progress(reads, "Predicting", _count_files(paths)):
        if read is None or read.preprocessing is not preprocessing:
            read = _read_file(file, relative, preprocessing, patients)
        if not surveyed and read.evidence and read.evidence.kind != "hounsfield":
            # The model has no grey scale for such files, so one is inferred from them, as in `evaluate`.
            preprocessing, inferred = infer_scale(_survey(paths, preprocessing), preprocessing)
            notices += inferred
            surveyed, read = True, _read_file(file, relative, preprocessing, patients)
        if read.failure:
            on_failure(read.failure)
        notes.add(str(file), read.notes)
        yield from read.items


class _File(NamedTuple):
    """One file as it was read with `preprocessing`."""

    preprocessing: Preprocessing
    items: Sequence[Item] = ()
    evidence: Evidence | None = None
    notes: Sequence[str] = ()
    failure: str = ""


def _read_file(file: Path, relative: str, preprocessing: Preprocessing, patients: dict[Path, str]) -> _File:
    try:
        images = decode_file(file, preprocessing)
    except LeftOutError as error:
        return _File(preprocessing, notes=[error.note])
    except UnreadableError as error:
        return _File(preprocessing, failure=str(error))
    items, evidence = [], images[0].evidence
    for image in images:
        name = f"{file}#{image.slice}" if image.slice >= 0 else str(file)
        series = (file.parent, image.series) if image.series else None
        scan = (file, "") if image.slice >= 0 else series or (file.parent, patients.get(file, ""))
        pixels, box = image.for_model(preprocessing)
        facts = image.position, image.modality, image.size
        items.append(Item(name, pixels, scan, series, *facts, relative, image.slice, image.stack, box))
    return _File(preprocessing, items, evidence, [*images[0].notes, choose_scale(evidence, preprocessing).note])


def _patients(paths: Sequence[Location]) -> dict[Path, str]:
    """Return each file's scan or patient id, as in training, so that a folder may hold several scans."""
    patients: dict[Path, str] = {}
    for folder in filter(Path.is_dir, map(Path, paths)):
        with suppress(ChestlabError, OSError):  # the error is reported later, when the folder is read
            patients |= {
                folder / sample.path: sample.scan_id or sample.patient
                for sample in find_samples(folder, labelled=False).samples
            }
    sizes = Counter((file.parent, patient) for file, patient in patients.items())
    grouped = {folder for (folder, _), size in sizes.items() if size > 1}  # elsewhere the ids only number the slices
    return {file: patient for file, patient in patients.items() if file.parent in grouped}


def _files(
    paths: Sequence[Location], on_failure: Callable[[str], None], notices: list[str]
) -> Iterator[tuple[Path, str]]:
    for path in map(Path, paths):
        if advice := how_to_get(path):
            on_failure(f"{path} does not exist.{advice}")
            continue
        file = None
        try:
            files = walk_images(path, notices) if path.is_dir() else [path]
            for file in files:
                yield file, file.name if file == path else file.relative_to(path).as_posix()
        except OSError as error:
            on_failure(f"{error.filename or path} cannot be read: {error.strerror}")
        else:
            if file is None:
                on_failure(f"{path} holds no images")


def _count_files(paths: Sequence[Location]) -> int:
    """Walk the folders once more to show the time left, because a list of all files would grow with the input."""
    return sum(1 for _ in _files(paths, lambda failure: None, []))


def _survey(paths: Sequence[Location], preprocessing: Preprocessing) -> Iterator[Evidence | None]:
    """Yield each file's evidence for its grey scale. Unreadable files are skipped here, and reported later."""
    for file, _ in progress(_files(paths, lambda failure: None, []), "Finding the grey scale", _count_files(paths)):
        with suppress(UnreadableError):
            yield decode_file(file, preprocessing)[0].evidence


def whole_scans(items: Iterable[Item]) -> Iterator[tuple[str, list[Item]]]:
    """Group `items` into scans, even where the files of several series are mixed in one folder.

    Yields:
        The name of each scan, and its slices in order of position.
    """
    open_scans: dict[tuple[Path, str], list[Item]] = {}

    def close(keys: list[tuple[Path, str]]) -> Iterator[tuple[str, list[Item]]]:
        scans = _by_scan([item for key in keys for item in open_scans.pop(key)])
        for (place, name), members in scans.items():
            is_alone = sum(other == place for other, _ in scans) == 1
            slices = sorted(members, key=lambda item: item.position)
            if len(slices) == 1:
                yield slices[0].path, slices
            else:
                yield str(place) if is_alone else f"{place}#{name[:24]}", slices

    for item in items:
        if item.scan not in open_scans:
            yield from close([key for key in open_scans if not item.scan[0].is_relative_to(key[0])])
        open_scans.setdefault(item.scan, []).append(item)
    yield from close(list(open_scans))


def _by_scan(items: list[Item]) -> dict[tuple[Path, str], list[Item]]:
    """Group items by scan. As in training, slices that each have their own series UID are joined if they stack."""
    series = [item.series[1] if item.series else "" for item in items]
    joined = rejoined_series(series, [item.stack for item in items], [item.position for item in items])
    scans: dict[tuple[Path, str], list[Item]] = {}
    for item, before, after in zip(items, series, joined, strict=True):
        scans.setdefault(item.scan if after == before else (item.scan[0], after), []).append(item)
    return scans
