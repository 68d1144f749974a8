"""Where downloaded sets are kept, and how a set's name becomes a path. It imports nothing heavy."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from chestlab.storage import write_file
from chestlab.yaml_files import read_yaml

# A file in a set's folder that holds its name. It is written last, so a folder that has it is complete.
MARKER = ".chestlab-set"


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    """Return the entries of known_sets.yaml by name, without validating them."""
    return read_yaml(Path(__file__).with_name("known_sets.yaml"))["sets"]


def store_folder() -> Path:
    """Return the folder that downloads go to by default: `CHESTLAB_DATA`, or else the user's data folder."""
    return Path(os.environ.get("CHESTLAB_DATA") or user_data_path("chestlab") / "sets").expanduser().absolute()


def downloaded_folder(name: str) -> Path | None:
    """Return the folder that `chestlab data` made for the set `name`, or None if there is no complete one."""
    folders = [store_folder() / name]
    if elsewhere := _content(_pointer(name)):
        folders.insert(0, Path(elsewhere))
    return next((folder for folder in folders if set_in(folder) == name), None)


def downloaded_data(name: str) -> Path | None:
    """Return the folder or manifest that is read for the set `name`, or None if it has not been downloaded."""
    folder = downloaded_folder(name)
    return folder and folder / catalogue()[name]["path"]


def remember_folder(name: str, folder: Path) -> None:
    """Make `name` stand for `folder`, which may lie outside the store."""
    if folder == (store_folder() / name).resolve():
        _pointer(name).unlink(missing_ok=True)  # so that the store can be moved
    else:
        write_file(_pointer(name), os.fsencode(folder))


def set_in(folder: Path) -> str | None:
    """Return the name of the known set that was downloaded as `folder`, if any."""
    name = _content(folder / MARKER)
    return name if name in catalogue() else None


def set_around(path: Path) -> str | None:
    """Return the name of the downloaded set for which `path` is read, if any."""
    for folder in (path, *path.parents):
        name = set_in(folder)
        if name and path == folder / catalogue()[name]["path"]:
            return name
    return None


def locate(location: str | os.PathLike[str], start: Path = Path()) -> Path:
    """Turn what a user gave as data into the path to read.

    Args:
        location: A path, the name of a downloaded set, or a path within one, such as `kermany/chest_xray/test`.
            A file or folder of that name wins over the set.
        start: Where a relative path starts.

    Returns:
        The path, which need not exist. For a download, that is the part which its description names.
    """
    given = Path(location)
    first = given.parts[0] if given.parts else ""
    path = start / given
    if first in catalogue() and not os.path.lexists(start / first):
        folder = downloaded_folder(first)
        path = folder.joinpath(*given.parts[1:]) if folder else path
    name = set_in(path)
    return path / catalogue()[name]["path"] if name else path


def locate_images(location: str | os.PathLike[str]) -> Path:
    """Like `locate`, for commands that read no manifest: a download that has one is located at its folder."""
    path = locate(location)
    return path.parent if path != Path(location) and path.is_file() and set_around(path) else path


def how_to_get(path: Path) -> str:
    """Return a sentence on how to download the known set that the missing `path` names, or an empty string."""
    missing = (one.name for one in (path, *path.parents) if not os.path.lexists(one))
    name = next((name for name in missing if name in catalogue() and not downloaded_folder(name)), None)
    return f" To download the public set of that name, run `chestlab data {name}`." if name else ""


def _pointer(name: str) -> Path:
    return store_folder() / f"{name}.location"


def _content(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except (OSError, ValueError):  # whatever is wrong with a user's path is reported where it is read
        return ""
