"""Which files hold an image's mask: those that a manifest names, or those of its name in a folder of masks."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from chestlab.datamodules.cache.digests import HashedFile
from chestlab.datamodules.layouts.class_folders import NEUTRAL_FOLDERS
from chestlab.datamodules.layouts.columns import state_of
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.masks.kinds import LESIONS, LUNGS, MaskKind
from chestlab.datamodules.readers import without_image_suffix
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import ChestlabError, some_of

__all__ = ["LESIONS", "LUNGS", "Mask", "MaskKind", "find_masks"]


class Mask(NamedTuple):
    """The files that make one image's mask together."""

    image: Path
    files: tuple[Path, ...]
    # Every file that reading the mask opens, once `with_fixed_masks` has hashed them.
    hashed: tuple[HashedFile, ...] = ()


_NO_MASKS = (".raw", ".zraw", ".csv", ".txt", ".json")

Files = dict[str, list[Path]]  # by the sample's path


def find_masks(table: SampleTable, kind: MaskKind = LUNGS) -> dict[str, Mask]:
    """Find the masks of one `kind` for `table`, in a manifest's columns or else by their names.

    A table from `with_fixed_masks` gives the masks that were found then.

    Returns:
        The mask of each sample that has one, by the sample's path.

    Raises:
        ChestlabError: If a mask is named and missing, fits several images, or has only one of its parts.
    """
    fixed = table.masks.get(kind)
    if isinstance(fixed, str):
        raise ChestlabError(fixed)
    if fixed is not None:
        return fixed
    if table.sets:
        return _of_each_set(table, kind)
    files = _find_in_columns(table, kind) or _find_by_name(table, kind)
    return {path: Mask(table.root / path, tuple(sorted(set(found)))) for path, found in files.items()}


def _of_each_set(table: SampleTable, kind: MaskKind) -> dict[str, Mask]:
    """Each set has its own way of naming masks, and never takes another's."""
    used, masks = {sample.path for sample in table.samples}, dict[str, Mask]()
    for one in table.sets:
        own = replace(
            one.table, samples=[sample for sample in one.table.samples if one.joined_path(sample.path) in used]
        )
        masks |= {one.joined_path(path): mask for path, mask in find_masks(own, kind).items()}
    return masks


def _find_in_columns(table: SampleTable, kind: MaskKind) -> Files:
    for heading, cells in table.attributes.items():
        if cells and re.fullmatch(kind.headings, heading_key(heading)) and not all(map(state_of, cells.values())):
            return _named_in_column(table, heading, kind)
    return _joined([_find_in_columns(table, part) for part in kind.parts])


def _find_by_name(table: SampleTable, kind: MaskKind) -> Files:
    root = Path(os.path.abspath(table.root))  # noqa: PTH100 (`resolve` would leave a folder of links)
    top = root.parent if root.name.casefold() in NEUTRAL_FOLDERS else root
    search = _Search(top, kind)
    found = {sample.path: mask for sample in table.samples if (mask := search.mask_of(root / sample.path))}
    uses = Counter(found.values())
    if shared := [path for path, mask in found.items() if uses[mask] > 1]:
        raise ChestlabError(
            f"One mask, {found[shared[0]]}, fits several images by its name: {some_of(shared, 3)}. "
            "Give the masks the same folders as the images, or name each in a manifest's `mask` column."
        )
    whole = {path: [mask] for path, mask in found.items()}
    return whole or _joined([_find_by_name(table, part) for part in kind.parts])


def _joined(parts: list[Files]) -> Files:
    paths = dict.fromkeys(path for part in parts for path in part)
    if incomplete := [path for path in paths if not all(path in part for part in parts)]:
        raise ChestlabError(
            f"These images have a mask for only one lung: {some_of(incomplete, 3)}. "
            "Add the other mask, which may be empty, or remove the one."
        )
    return {path: [file for part in parts for file in part[path]] for path in paths}


def _named_in_column(table: SampleTable, heading: str, kind: MaskKind) -> Files:
    cells, repeated = table.attributes[heading], table.repeated_cells.get(heading, {})
    paths = [sample.path for sample in table.samples if sample.path in cells]
    written = [(path, cell) for path in paths for cell in repeated.get(path, [cells[path]])]
    by_ending = _by_ending(table.root) if not all(_as_written(table.root, cell) for _, cell in written) else {}
    images, files, missing = (
        {table.root / sample.path for sample in table.samples},
        defaultdict[str, list[Path]](list),
        [],
    )
    for path, cell in written:
        file = _as_written(table.root, cell)
        fits = [file] if file else next(filter(None, map(by_ending.get, _endings(cell))), [])
        fits = [one for one in fits if one not in images]
        in_folders = [one for one in fits if re.fullmatch(kind.folders, one.parent.name, re.IGNORECASE)]
        fits = in_folders or fits
        if len(fits) == 1:
            files[path] += fits
        else:
            missing.append(cell)
    if missing:
        raise ChestlabError(
            f"The column '{heading}' names masks that are not beneath {table.root}, or are there twice: "
            f"{some_of(missing, 3)}. Leave the cell empty where an image has no mask."
        )
    return files


def _as_written(root: Path, cell: str) -> Path | None:
    file = root / cell.replace("\\", "/")
    return file if os.path.isfile(file) else None  # noqa: PTH113 (unlike Path's, it takes any text)


def _by_ending(root: Path) -> dict[str, list[Path]]:
    """Index the files by each tail of their path, for cells with no folder or suffix, or from another machine."""
    files = defaultdict(list)
    for file in root.rglob("[!.]*"):
        if file.suffix.lower() not in _NO_MASKS and file.is_file():
            for ending in _endings(file.relative_to(root).as_posix()):
                files[ending].append(file)
    return files


def _endings(path: str) -> list[str]:
    """Return each tail of `path` without its suffix, the longest first."""
    parts = _name(path.replace("\\", "/")).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


class _Search:
    """Looks for masks by their images' names, listing each folder only once."""

    def __init__(self, top: Path, kind: MaskKind) -> None:
        self._top, self._kind = top, kind
        self._places, self._by_name = cache(self._list_places), cache(self._list_files)
        self._mask_folders_around, self._ending = cache(self._list_mask_folders_around), re.compile(f"{kind.ending}$")

    def mask_of(self, image: Path) -> Path | None:
        """Return the mask beside `image`, or else the one in the nearest folder of masks, or None.

        A folder of masks may stand in place of the images' folder, or repeat the folders of the images beneath it.
        """
        for masks in self._places(image.parent):
            if mask := masks.get(_name(image.name)):
                return mask
        return None

    def _list_places(self, own: Path) -> list[dict[str, Path]]:
        """List the masks, by name, of each place that may hold those of the images in `own`, the nearest first."""
        places = [self._by_name(own, True)]
        for above, folder in self._mask_folders_around(own):
            below = own.relative_to(above).parts
            places += [self._by_name(folder.joinpath(*parts), False) for parts in (below, below[1:], ())]
        return list(filter(None, places))

    def _list_mask_folders_around(self, folder: Path) -> list[tuple[Path, Path]]:
        """List the folders of masks in `folder` and in those above it, each after the folder that it was found in."""
        if folder.parts[: len(self._top.parts)] != self._top.parts:
            return []
        further = [] if folder == self._top else self._mask_folders_around(folder.parent)
        return [(folder, found) for found in self._list_mask_folders(folder)] + further

    def _list_mask_folders(self, folder: Path) -> list[Path]:
        """List the folders of masks. One lung's may lie within another, as Montgomery's ManualMask/leftMask does."""
        holders = [folder, *_folders_named(folder, LUNGS.folders)] if self._kind in LUNGS.parts else [folder]
        return [found for holder in holders for found in _folders_named(holder, self._kind.folders)]

    def _list_files(self, folder: Path, needs_ending: bool) -> dict[str, Path]:
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208 (a Path for each name would take most of a run's start)
        except OSError:
            return {}
        named = ((*self._ending.subn("", _name(file)), file) for file in names if not file.startswith("."))
        files = ((name, folder / file) for name, ends, file in named if ends or not needs_ending)
        return {name: file for name, file in files if file.suffix.lower() not in _NO_MASKS and file.is_file()}


def _folders_named(parent: Path, pattern: str) -> list[Path]:
    names = filter(re.compile(pattern, re.IGNORECASE).fullmatch, os.listdir(parent))  # noqa: PTH208
    return sorted(parent / name for name in names if (parent / name).is_dir())


def _name(file: str) -> str:
    return unicodedata.normalize("NFC", without_image_suffix(file)).casefold()
