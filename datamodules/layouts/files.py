"""Finding the images beneath a folder."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from chestlab.datamodules.readers import looks_like_image
from chestlab.datamodules.samples import natural_order
from chestlab.errors import ChestlabError, some_of

_CLUTTER = re.compile(r"\..*|__macosx|@eadir|thumbs\.db|desktop\.ini|dicomdir", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"((lung|infection)[ _-]?)?masks?|seg-lungs.*", re.IGNORECASE)
_MASK_FILE = re.compile(r".+[_-]mask(\.\w+)+", re.IGNORECASE)
_COMPANIONS = {".csv", ".tsv", ".xlsx", ".txt", ".md", ".json", ".raw", ".zraw"}


def walk_images(folder: Path, notices: list[str]) -> Iterator[Path]:
    """Yield the image files beneath `folder` in natural order; at the end, add what was passed over to `notices`."""
    masks: list[str] = []
    others: list[str] = []

    def walk(here: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        real = here.resolve()
        if real in ancestors:  # a link that leads back up
            return
        for name, is_folder in _entries(here):
            path = here / name
            if (_MASK_FOLDER if is_folder else _MASK_FILE).fullmatch(name):
                masks.append(path.relative_to(folder).as_posix())
            elif is_folder:
                yield from walk(path, ancestors | {real})
            elif path.suffix.lower() in _COMPANIONS:
                continue
            elif looks_like_image(path):
                yield path
            else:
                others.append(path.relative_to(folder).as_posix())

    yield from walk(folder, frozenset())
    if masks:
        notices.append(f"Masks are not read as images: {some_of(masks, 3)}.")
    if others:
        notices.append(f"Not images, so passed over: {some_of(others, 3)}.")


def list_images(folder: Path, notices: list[str]) -> list[str]:
    """The relative paths of the images beneath `folder`, of which there must be some."""
    paths = [path.relative_to(folder).as_posix() for path in walk_images(folder, notices)]
    if not paths:
        archives = [path.name for path in folder.rglob("*.zip")]
        advice = f"Unzip {some_of(archives)} first." if archives else "Expected one folder of images per class."
        raise ChestlabError(f"No images in {folder}. {advice}")
    return paths


def _entries(folder: Path) -> list[tuple[str, bool]]:
    with os.scandir(folder) as scan:
        entries = [
            (entry.name, entry.is_dir())
            for entry in scan
            # Reading a pipe would block for ever; a broken link is kept, to be reported.
            if not _CLUTTER.fullmatch(entry.name) and (entry.is_dir() or entry.is_file() or entry.is_symlink())
        ]
    return sorted(entries, key=lambda entry: natural_order(entry[0]))
