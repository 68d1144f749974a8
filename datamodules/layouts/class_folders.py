"""Folders of class folders: `[wrapper/][split/]class/[split/][patient/]image`."""

from itertools import groupby
from pathlib import Path

from chestlab.datamodules.samples import PUBLIC_CLASSES, Sample, SampleTable, class_names, split_name
from chestlab.errors import ChestlabError, some_of

_NEUTRAL_FOLDERS = {"images", "image", "imgs", "img"}  # these name neither a class nor a patient


class NoClassFoldersError(ChestlabError):
    pass


def read_class_folders(root: Path, paths: list[str], notices: list[str]) -> SampleTable:
    folders = {path: [part for part in path.split("/")[:-1] if part.lower() not in _NEUTRAL_FOLDERS] for path in paths}
    splits = {path: next(filter(None, map(split_name, parts)), "") for path, parts in folders.items()}
    if len(set(splits.values())) == 1:  # a lone `train` folder is a wrapper, not a split
        splits = dict.fromkeys(paths, "")
    # Unzipping often leaves COVID/COVID/.
    folders = {
        path: [name for name, _ in groupby(part for part in parts if not split_name(part))]
        for path, parts in folders.items()
    }
    depth = _wrapper_depth(list(folders.values()))
    folders = _class_first({path: parts[depth:] for path, parts in folders.items()})
    names = class_names(parts[0] for parts in folders.values() if parts)
    if not names:
        manifests = [path.name for path in sorted(root.iterdir()) if path.suffix.lower() in (".csv", ".xlsx")]
        advice = f"If {manifests[0]} lists their labels, give that file as the data." if manifests else ""
        raise NoClassFoldersError(
            f"{root} holds images but no class folders. Expected one folder of images per class. {advice}".strip()
        )
    if loose := [path for path, parts in folders.items() if not parts]:
        notices.append(f"Left out, as they are in no class folder: {some_of(loose, 3)}.")
    samples = [
        Sample(path, names[parts[0]], patient="".join(parts[1:2]), split=splits[path])
        for path, parts in folders.items()
        if parts
    ]
    return SampleTable(root, "class folders", samples, notices)


def _wrapper_depth(folders: list[list[str]]) -> int:
    """How many leading folders hold everything. One with the name of a public class is a class, even alone."""
    depth = 0
    while True:
        names = {parts[depth] for parts in folders if len(parts) > depth}
        has_subfolders = any(len(parts) > depth + 1 for parts in folders)
        if len(names) != 1 or not has_subfolders:
            return depth
        below = class_names(parts[depth + 1] for parts in folders if len(parts) > depth + 1).values()
        if _is_public(names.pop()) and not any(map(_is_public, below)):
            return depth
        depth += 1


def _class_first(folders: dict[str, list[str]]) -> dict[str, list[str]]:
    """`patient/covid/` is told from `class/patient/` by the public class names."""
    first, second = ({"".join(parts[level : level + 1]) for parts in folders.values() if parts} for level in (0, 1))
    if len(second) > 1 and all(map(_is_public, second)) and not any(map(_is_public, first)):
        return {path: parts[1::-1] for path, parts in folders.items()}
    return folders


def _is_public(name: str) -> bool:
    return class_names([name])[name] in PUBLIC_CLASSES
