"""Reading images that are sorted into class folders: `[wrapper/][split/]class/[split/][patient/]image`."""

from itertools import groupby
from pathlib import Path

from chestlab.datamodules.layouts.patient_folders import Branch, look_like_ids
from chestlab.datamodules.layouts.patient_names import names_a_person
from chestlab.datamodules.layouts.patients import Ids, Place, infer_patients
from chestlab.datamodules.layouts.vocabulary import (
    has_digit,
    holds_many_patients,
    is_day,
    is_numeric_date,
    is_public_class,
    is_site,
    is_storage,
    mostly,
)
from chestlab.datamodules.samples import Sample, SampleTable, class_names, split_name
from chestlab.errors import ChestlabError, some_of

UNLABELLED = "unlabelled images"
NEUTRAL_FOLDERS = {"images", "image", "imgs", "img"}  # these name neither a class nor a patient

# For each folder with images, the names in its path without wrappers, splits and neutral folders.
Folders = dict[str, list[str]]


class NoClassFoldersError(ChestlabError):
    """A folder holds images, but its subfolders are not classes."""


def read_class_folders(root: Path, paths: list[str], notices: list[str], infer_ids: bool) -> SampleTable:
    """Return a table in which each image's class is its folder. Images in no class folder are left out.

    Args:
        root: The set's folder.
        paths: The images' paths, relative to `root`.
        notices: A list to which any notice is appended. It becomes the table's.
        infer_ids: Whether to infer patient ids from the paths.
    """
    folders = _from_the_class_down(paths, notices)
    splits = {folder: next(filter(None, map(split_name, folder.split("/"))), "") for folder in folders}
    if len(set(splits.values())) == 1:  # a lone `train` folder is a wrapper, not a split
        splits = dict.fromkeys(folders, "")
    if loose := [path for path in paths if not folders[_parent(path)]]:
        notices.append(f"Left out, as they are in no class folder: {some_of(loose, 3)}.")
    paths = [path for path in paths if folders[_parent(path)]]
    places = _places(paths, folders)
    ids = infer_patients(places, notices, within_classes=True) if infer_ids else Ids.unknown(len(paths))
    samples = [
        Sample(path, place.branch.label, patient, split=splits[_parent(path)], scan_id=scan)
        for path, place, patient, scan in zip(paths, places, *ids, strict=True)
    ]
    return SampleTable(root, "class folders", samples, notices)


def read_unlabelled(root: Path, paths: list[str], notices: list[str], infer_ids: bool) -> SampleTable:
    """Return a table of images without labels. The arguments are those of `read_class_folders`.

    If the images do lie in class folders, their patients get the same ids as they would with labels.
    """
    folders = _from_the_class_down(paths, [])
    top = {parts[0] for parts in folders.values() if parts}
    in_classes = len(top) > 1 and not look_like_ids(top) and not mostly(map(names_a_person, top))
    if not in_classes:
        folders = {folder: ["", *_meaningful(folder)] for folder in folders}
    places = _places(paths, folders)
    ids = infer_patients(places, notices, within_classes=in_classes) if infer_ids else Ids.unknown(len(paths))
    samples = [Sample(path, patient=patient, scan_id=scan) for path, patient, scan in zip(paths, *ids, strict=True)]
    return SampleTable(root, UNLABELLED, samples, notices)


def are_no_classes(names: set[str]) -> bool:
    """Return whether the folder `names` are clearly patients or parts of a download, and so not classes."""
    return mostly(map(names_a_person, names)) or all(map(is_storage, names))


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _places(paths: list[str], folders: Folders) -> list[Place]:
    names = class_names(parts[0] for parts in folders.values() if parts)
    branches = {f: Branch(names[parts[0]] if parts else "", tuple(parts[1:])) for f, parts in folders.items()}
    return [Place(branches[folder], name) for folder, _, name in (path.rpartition("/") for path in paths)]


def _from_the_class_down(paths: list[str], notices: list[str]) -> Folders:
    folders = {folder: _meaningful(folder) for folder in dict.fromkeys(map(_parent, paths))}
    folders = _below_uneven_wrappers(folders)
    depth = _wrapper_depth(list(folders.values()))
    return _class_first({folder: parts[depth:] for folder, parts in folders.items()}, notices)


def _meaningful(folder: str) -> list[str]:
    parts = (part for part in folder.split("/") if part and part.lower() not in NEUTRAL_FOLDERS)
    return [name for name, _ in groupby(part for part in parts if not split_name(part))]  # unzipping leaves a/a/


def _below_uneven_wrappers(folders: Folders) -> Folders:
    """Drop wrappers that only some splits have. In `train/a` beside `x/test/a`, `x` is not a class."""
    below, wrappers = {}, set()
    for folder in folders:
        parts = folder.split("/")
        depth = next((depth for depth, part in enumerate(parts) if split_name(part)), len(parts))
        below[folder] = _meaningful("/".join(parts[depth:]))
        wrappers.add("/".join([*parts[:depth], ""]))
    nested = len(wrappers) > 1 and all(wrapper.startswith(min(wrappers, key=len)) for wrapper in wrappers)
    return below if nested and all(below.values()) else folders


def _wrapper_depth(folders: list[list[str]]) -> int:
    """Count the leading folders that hold everything. One named like a public class is a class, even alone."""
    depth = 0
    while True:
        names = {parts[depth] for parts in folders if len(parts) > depth}
        below = {parts[depth + 1] for parts in folders if len(parts) > depth + 1}
        if len(names) != 1 or not below:
            return depth
        if is_public_class(names.pop()) and not any(map(is_public_class, below)):
            return depth
        depth += 1


def _class_first(folders: Folders, notices: list[str]) -> Folders:
    """Swap the first two levels if their names show that the layout is `patient/class/` or `site/class/`."""
    pairs = {(parts[0], "".join(parts[1:2])) for parts in folders.values() if parts}
    first, second = {name for name, _ in pairs}, {name for _, name in pairs}
    if len(second) < 2 or "" in second or any(map(is_public_class, first)):
        return folders
    if not all(map(is_public_class, second)):
        many_ids = len(first) > 3 * len(second) and all(map(has_digit, first))
        recurring = len(pairs) >= 2 * len(second) and not look_like_ids(second)
        if not (recurring and (many_ids or all(map(_lies_above_classes, first))) and all(map(_could_be_class, second))):
            return folders
        notices.append(f"The classes are taken from the second level of folders: {some_of(sorted(second))}.")
    return {folder: parts[1::-1] + parts[2:] for folder, parts in folders.items()}


def _lies_above_classes(name: str) -> bool:
    return any(is_kind(name) for is_kind in (names_a_person, is_site, is_storage, is_day, is_numeric_date))


def _could_be_class(name: str) -> bool:
    return is_public_class(name) or not (has_digit(name) or holds_many_patients(name))
