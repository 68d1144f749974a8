"""What `--data` may name: a folder or a manifest, a downloaded set, a sets.yaml, or several of these."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from chestlab.datamodules.downloads.store import locate, set_around
from chestlab.datamodules.samples import class_key
from chestlab.datamodules.sets.description import DataSet, is_sets_file, read_sets_file
from chestlab.errors import ChestlabError
from chestlab.ownership import data_places

Data = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

# Such names say nothing about a set, so it is named after the folder above.
_GENERIC = re.compile(r"(manifest|meta_?data|labels?|annotations?|index|data(set)?|images?|imgs?)([\W_].*)?|\W*", re.I)


def as_paths(data: Data) -> list[Path]:
    """Return each path in `data` once and in order, with a downloaded set's name replaced by its path.

    Raises:
        ChestlabError: If there is none.
    """
    paths: dict[str, Path] = {}
    for one in map(locate, [data] if isinstance(data, str | os.PathLike) else data):
        paths.setdefault(os.path.realpath(one), one)
    if not paths:
        raise ChestlabError("No data was given. Expected a folder of images, a manifest or a sets.yaml.")
    return list(paths.values())


def is_one_plain_set(data: Data) -> bool:
    """Return whether `data` is a single folder or manifest, which is read as it is and has no name."""
    first, *others = as_paths(data)
    return not others and not is_sets_file(first)


def describe_sets(data: Data) -> dict[str, DataSet]:
    """List the sets that the paths in `data` stand for.

    Returns:
        Each set by its name, with an absolute path. A download keeps its name, and any other is named after its path.

    Raises:
        ChestlabError: If a sets.yaml cannot be used, or two sets have one name.
    """
    paths = [path.absolute() for path in as_paths(data)]
    names = _names_for([path for path in paths if not is_sets_file(path)])
    sets: dict[str, DataSet] = {}
    for path in paths:
        described = read_sets_file(path) if is_sets_file(path) else {names[path]: DataSet(path=path)}
        for name, one in described.items():
            if class_key(name) in map(class_key, sets):
                raise ChestlabError(f"Two sets are named '{name}'. Give each a name of its own in a sets.yaml.")
            sets[name] = one
    return sets


def root_of(data: Data) -> Path:
    """Return the folder at which the paths in the table of `data` start. For several paths it is the disk's root."""
    first, *others = as_paths(data)
    if others:
        return Path(first.absolute().anchor)
    return first if first.is_dir() else first.parent


def places_of(data: Data, files: Iterable[str] = ()) -> list[Path]:
    """Return the paths that must not be written to: each set's folder, or its manifest and its images' folders.

    Args:
        data: The data as the user gave it.
        files: The paths in its table.
    """
    if is_one_plain_set(data):
        return data_places(as_paths(data)[0], files)
    locations = [one.path for one in describe_sets(data).values()]
    root, manifests = root_of(data), [path.resolve() for path in locations if not path.is_dir()]
    folders = {Path(os.path.realpath(root / folder)) for folder in set(map(os.path.dirname, files))}
    # As for one set, a manifest's own folder may be a whole project's.
    return locations + [one for one in sorted(folders) if not any(path.is_relative_to(one) for path in manifests)]


def _names_for(paths: list[Path]) -> dict[Path, str]:
    """The shortest names that tell the paths apart."""
    choices = {path: _possible_names(path) for path in paths}
    while True:
        uses = Counter(class_key(names[0]) for names in choices.values())
        clashing = [names for names in choices.values() if uses[class_key(names[0])] > 1 and len(names) > 1]
        if not clashing:
            return {path: names[0] for path, names in choices.items()}
        for names in clashing:
            del names[0]


def _possible_names(path: Path) -> list[str]:
    """List the names that a set at `path` could have, from the shortest to the longest."""
    path = Path(os.path.normpath(path))
    parts = [*path.parts[1:-1], path.name if path.is_dir() else path.stem]
    telling = set_around(path) or next((part for part in reversed(parts) if not _GENERIC.fullmatch(part)), parts[-1])
    return [telling, *("-".join(parts[-count:]) for count in range(2, len(parts) + 1)), "-".join(path.parts[1:])]
