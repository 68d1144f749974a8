"""Finding the images beneath a folder."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from chestlab.datamodules.readers import looks_like_image
from chestlab.datamodules.samples import natural_order, split_name
from chestlab.errors import ChestlabError, some_of

_CLUTTER = re.compile(r"\..*|__macosx|@eadir|thumbs\.db|desktop\.ini|dicomdir", re.IGNORECASE)
_MASK_FOLDER = re.compile(r"((left|right)[ _-]?)?((lungs?|infection|manual)[ _-]?)?masks?|seg-lungs.*", re.IGNORECASE)
_MASK_FILE = re.compile(r".+[_-]mask(\.\w+)+", re.IGNORECASE)
_COMPANIONS = {".csv", ".tsv", ".xlsx", ".txt", ".md", ".json", ".raw", ".zraw"}
_ARCHIVES = {".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"}
_ARRAY_FILES = {".npz", ".npy", ".h5", ".hdf5", ".mat", ".pt", ".pkl", ".parquet", ".tfrec", ".tfrecord"}
_PAIRS_COMPARED = 5


def walk_images(folder: Path, notices: list[str]) -> Iterator[Path]:
    """Yield the image files beneath `folder` in natural order; at the end, add what was passed over to `notices`."""
    return (folder / path for path in relative_images(folder, notices))


def relative_images(folder: Path, notices: list[str]) -> Iterator[str]:
    """Like `walk_images`, but yield paths relative to `folder`, with forward slashes."""
    masks: list[str] = []
    others: list[str] = []

    def walk(here: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
        real = here.resolve()
        if real in ancestors:  # a link that leads back up
            return
        for name, is_folder in _entries(here):
            path = here / name
            if (_MASK_FOLDER if is_folder else _MASK_FILE).fullmatch(name):
                masks.append(prefix + name)
            elif is_folder:
                yield from walk(path, f"{prefix}{name}/", ancestors | {real})
            elif path.suffix.lower() in _COMPANIONS:
                continue
            elif looks_like_image(path):
                yield prefix + name
            else:
                others.append(prefix + name)

    yield from walk(folder, "", frozenset())
    if masks:
        notices.append(f"Masks are not read as images: {some_of(masks, 3)}.")
    if others:
        notices.append(f"Not images, so passed over: {some_of(others, 3)}.")


def list_images(folder: Path, notices: list[str]) -> list[str]:
    """Return the paths of the images relative to `folder`, and append to `notices` what was left out.

    Raises:
        ChestlabError: If there are no images.
    """
    if paths := list(relative_images(folder, notices)):
        return without_nested_duplicates(folder, paths, notices)
    packed = next(filter(None, map(why_packed, sorted(folder.rglob("[!.]*.*")))), "")
    raise ChestlabError(f"No images in {folder}. {packed or 'Expected one folder of images per class.'}")


def why_packed(path: Path) -> str:
    """Return advice for the user if `path` is an archive or an array file, and otherwise an empty string."""
    if path.suffix.lower() in _ARRAY_FILES:
        return (
            f"{path.name} is an array file, which chestlab does not read. Save its images as PNG files in one "
            f"folder per class (split/class/image keeps a given split), and give that folder."
        )
    return f"Unzip {path.name} first, as it is an archive." if path.suffix.lower() in _ARCHIVES else ""


def without_nested_duplicates(root: Path, paths: list[str], notices: list[str]) -> list[str]:
    """Return `paths`, which start at `root`, without a folder that repeats the one around it.

    Some archives hold everything twice, as `x/train/1.png` and `x/x/train/1.png`. What was left out is appended to
    `notices`.
    """
    present, sizes = set(paths), Counter[str]()
    twins = defaultdict(list)
    for path in paths:
        parts = path.split("/")
        # Skip the innermost folder unless it is x/x/, as it may be a class whose images were copied from beside it.
        for depth in range(1, len(parts) - (parts[-3:-2] != parts[-2:-1])):
            folder = "/".join(parts[:depth])
            sizes[folder] += 1
            if (outer := "/".join(parts[: depth - 1] + parts[depth:])) in present:
                twins[folder].append((path, outer))
    duplicates: set[str] = set()
    for folder, pairs in twins.items():
        pairs = [pair for pair in pairs if duplicates.isdisjoint(pair)]
        is_split = split_name(folder.rpartition("/")[2])
        if 2 * len(pairs) > sizes[folder] and not is_split and _are_identical(root, pairs):
            duplicates.update(path for path, _ in pairs)
            notices.append(f"Left out {len(pairs)} images in {folder}/, which repeats the folder around it.")
    return [path for path in paths if path not in duplicates]


def _are_identical(root: Path, pairs: list[tuple[str, str]]) -> bool:
    compared = pairs[:: max(1, len(pairs) // _PAIRS_COMPARED)]
    try:
        return all(filecmp.cmp(root / inner, root / outer, shallow=False) for inner, outer in compared)
    except OSError:
        return False


def _entries(folder: Path) -> list[tuple[str, bool]]:
    entries = []
    with os.scandir(folder) as scan:
        for entry in scan:
            if _CLUTTER.fullmatch(entry.name):
                continue
            if entry.is_symlink():  # a broken or looping link is kept, to be reported
                entries.append((entry.name, os.path.isdir(entry)))  # noqa: PTH112 (never raises)
            elif entry.is_dir() or entry.is_file():  # reading a pipe would block for ever
                entries.append((entry.name, entry.is_dir()))
    return sorted(entries, key=lambda entry: natural_order(entry[0]))
