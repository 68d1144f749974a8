"""Which file holds a picture's mask: the one that a manifest names, or one of its name in a folder of masks."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from chestlab.datamodules.layouts.class_folders import NEUTRAL_FOLDERS
from chestlab.datamodules.layouts.columns import state_of
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.readers import without_image_suffix
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import ChestlabError, some_of


class MaskKind(NamedTuple):
    folders: str  # a pattern for their names
    headings: str  # a pattern for a `heading_key`
    ending: str  # of a name beside its picture


LUNGS = MaskKind(r"(lungs?[ _-]?)?masks?|seg-lungs.*", r"(lungs?)?mask(path|file|filename)?s?", "[_-]mask")
LESIONS = MaskKind(r"infection[ _-]?masks?", r"(infection|lesion)mask(path|file|filename)?s?", "[_-]infection[_-]mask")

_NO_MASKS = (".raw", ".zraw", ".csv", ".txt", ".json")


def find_masks(table: SampleTable, kind: MaskKind = LUNGS) -> dict[str, Path]:
    """By the sample's path, for those that have one. Refuses what is named and missing, or fits several pictures."""
    for heading, cells in table.attributes.items():
        if cells and re.fullmatch(kind.headings, heading_key(heading)) and not all(map(state_of, cells.values())):
            return _named_in_column(table, heading, kind)
    root = Path(os.path.abspath(table.root))  # noqa: PTH100 (`resolve` would leave a folder of links)
    top = root.parent if root.name.casefold() in NEUTRAL_FOLDERS else root
    search = _Search(top, kind)
    found = {sample.path: mask for sample in table.samples if (mask := search.mask_of(root / sample.path))}
    uses = Counter(found.values())
    if shared := [path for path, mask in found.items() if uses[mask] > 1]:
        raise ChestlabError(
            f"One mask, {found[shared[0]]}, fits several pictures by its name: {some_of(shared, 3)}. "
            "Give the masks the same folders as the pictures, or name each in a manifest's `mask` column."
        )
    return found


def _named_in_column(table: SampleTable, heading: str, kind: MaskKind) -> dict[str, Path]:
    cells = table.attributes[heading]
    written = {sample.path: cells[sample.path] for sample in table.samples if sample.path in cells}
    by_ending = _by_ending(table.root) if not all(_as_written(table.root, cell) for cell in written.values()) else {}
    pictures, files = {table.root / sample.path for sample in table.samples}, {}
    for path, cell in written.items():
        file = _as_written(table.root, cell)
        fits = [file] if file else next(filter(None, map(by_ending.get, _endings(cell))), [])
        fits = [one for one in fits if one not in pictures]
        in_folders = [one for one in fits if re.fullmatch(kind.folders, one.parent.name, re.IGNORECASE)]
        if len(fits := in_folders or fits) == 1:
            files[path] = fits[0]
    if missing := [cell for path, cell in written.items() if path not in files]:
        raise ChestlabError(
            f"The column '{heading}' names masks that are not beneath {table.root}, or are there twice: "
            f"{some_of(missing, 3)}. Leave the cell empty where a picture has no mask."
        )
    return files


def _as_written(root: Path, cell: str) -> Path | None:
    file = root / cell.replace("\\", "/")
    return file if os.path.isfile(file) else None  # noqa: PTH113 (unlike Path's, it takes any text)


def _by_ending(root: Path) -> dict[str, list[Path]]:
    """For a name that lacks its folder or its suffix, or a path from another machine."""
    files = defaultdict(list)
    for file in root.rglob("[!.]*"):
        if file.suffix.lower() not in _NO_MASKS and file.is_file():
            for ending in _endings(file.relative_to(root).as_posix()):
                files[ending].append(file)
    return files


def _endings(path: str) -> list[str]:
    """The longest first."""
    parts = _name(path.replace("\\", "/")).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class _Search:
    """Each folder is listed once."""

    def __init__(self, top: Path, kind: MaskKind) -> None:
        self._top, self._kind = top, kind
        self._mask_folders, self._by_name = cache(self._list_mask_folders), cache(self._list_files)

    def mask_of(self, picture: Path) -> Path | None:
        """The nearest folder of masks counts. It may stand in place of the pictures' folder, or above a copy of it."""
        name = _name(picture.name)
        if beside := self._by_name(picture.parent, True).get(name):
            return beside
        for above in (folder for folder in picture.parents if folder.is_relative_to(self._top)):
            below = picture.parent.relative_to(above).parts
            for folder in self._mask_folders(above):
                for parts in (below, below[1:], ()):
                    if mask := self._by_name(folder.joinpath(*parts), False).get(name):
                        return mask
        return None

    def _list_mask_folders(self, folder: Path) -> list[Path]:
        named = (path for path in folder.iterdir() if re.fullmatch(self._kind.folders, path.name, re.IGNORECASE))
        return sorted(filter(Path.is_dir, named))

    def _list_files(self, folder: Path, needs_ending: bool) -> dict[str, Path]:
        files = (path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() not in _NO_MASKS)
        named = ((*re.subn(f"{self._kind.ending}$", "", _name(file.name)), file) for file in files)
        return {name: file for name, ends, file in named if (ends or not needs_ending) and file.is_file()}


def _name(file: str) -> str:
    return unicodedata.normalize("NFC", without_image_suffix(file)).casefold()
