"""Finding the files that a manifest's rows name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from chestlab.datamodules.layouts.files import relative_images, without_nested_duplicates
from chestlab.errors import ChestlabError

_ABSOLUTE = re.compile(r"[a-z][a-z\d]*:|[/~]")
_KIND_OF_ID = re.compile(r"_(study|series|image)$")  # Kaggle adds it to the name of a folder or file
# MIMIC-CXR's patient 10000032 is the folder p10000032, and CheXpert's patient 7 is patient00007.
_BEFORE_NUMBER = re.compile(r"(?<![^/])(p|s|patient|sub|subject|study|case)?[ _-]?0*(?=\d+(/|$))")


class MissingFileError(ChestlabError):
    """A manifest names a file that does not exist."""

    pass


class FileFinder:
    """Finds a path, a series' folder, a name without its folder or suffix, or a path from another machine.

    Args:
        root: The folder to search beneath.
        images: The images' paths relative to `root`, if they are already listed.
        by_id: The names are ids. `7` then means the folder 7, else a file 7, and else a folder such as p7.
    """

    def __init__(self, root: Path, images: list[str] | None = None, *, by_id: bool = False) -> None:
        self._root, self._listed, self._by_id = root, images, by_id
        self._written_as: dict[str, str] = {}

    def find(self, written: str, hints: Sequence[str] = ()) -> list[str]:
        """Find the images that a manifest's cell names.

        Args:
            written: The cell's text.
            hints: Names of folders that may decide between files with the same name.

        Returns:
            Paths relative to the root: one file, or all images in a folder.

        Raises:
            MissingFileError: If nothing matches.
            ChestlabError: If the cell is empty or ambiguous.
        """
        written = written.replace("\\", "/")
        if not written.strip("/"):
            raise ChestlabError("no file is named")
        path = os.path.join(self._root, written)  # noqa: PTH118
        if os.path.isfile(path):  # noqa: PTH113 (unlike Path's, it takes any text)
            return [self._relative(path)]
        if os.path.isdir(path) and (found := list(relative_images(Path(path), []))):  # noqa: PTH112
            return [self._relative(f"{path}/{name}") for name in found]
        if found := self._search(written, hints):
            return found
        raise MissingFileError(f"'{written}' was not found beneath {self._root}")

    def has(self, written: str) -> bool:
        """Return whether any file or folder matches the name `written`."""
        return bool(self._fits(_folded(written)))

    def _search(self, written: str, hints: Sequence[str]) -> list[str]:
        parts = [part for part in _folded(written).split("/") if part not in ("", ".")]
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            if not (fits := self._fits(tail) or self._fits(_KIND_OF_ID.sub("", tail))):
                continue
            if len(fits) > 1:
                hinted = (self._fits(f"{_folded(hint)}/{tail}") for hint in hints if hint)
                fits = next((found for found in hinted if len(found) == 1), fits)
            if start and not self._has_moved(parts, start, fits, bool(_ABSOLUTE.match(written.casefold()))):
                return []
            if len(fits) > 1:
                more = f" and {len(fits) - 3} more" if len(fits) > 3 else ""
                raise ChestlabError(f"'{written}' could be {', '.join(fits[:3])}{more}")
            if start and (other := self._written_as.setdefault(fits[0], "/".join(parts))) != "/".join(parts):
                raise ChestlabError(f"'{written}' and '{other}' both fit only {fits[0]}")
            return self._contents.get(fits[0], fits)
        return []

    def _has_moved(self, parts: list[str], start: int, fits: list[str], is_absolute: bool) -> bool:
        """Return whether the folders before the tail are another machine's.

        If the last of them also exists here, the data has not moved, and the file is simply missing.
        """
        if _folded(fits[0]).count("/") == len(parts) - start - 1:  # the tail is the whole path
            return True
        return is_absolute and parts[start - 1] not in self._folders

    def _fits(self, tail: str) -> list[str]:
        if not self._by_id:
            return self._files.get(tail) or self._folders.get(tail, [])
        number = _BEFORE_NUMBER.sub("", tail)
        return self._folders.get(tail) or self._files.get(tail) or self._folders_by_number.get(number, [])

    def _relative(self, path: str) -> str:
        return os.path.relpath(path, self._root).replace(os.sep, "/")

    @cached_property
    def _images(self) -> list[str]:
        return self._listed or without_nested_duplicates(self._root, list(relative_images(self._root, [])), [])

    @cached_property
    def _contents(self) -> dict[str, list[str]]:
        contents = defaultdict(list)
        for path in self._images:
            folder = path
            while folder := folder.rpartition("/")[0]:
                contents[folder].append(path)
        return contents

    @cached_property
    def _files(self) -> dict[str, list[str]]:
        bare = ((re.sub(r"(\.nii)?\.\w+$", "", path), path) for path in self._images)
        return _by_ending(pair for name, path in bare for pair in {(name, path), (path, path)})

    @cached_property
    def _folders(self) -> dict[str, list[str]]:
        return _by_ending((folder, folder) for folder in self._contents)

    @cached_property
    def _folders_by_number(self) -> dict[str, list[str]]:
        return _by_ending((_BEFORE_NUMBER.sub("", _folded(folder)), folder) for folder in self._contents)


def _by_ending(names_and_paths: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    index = defaultdict(list)
    for name, path in names_and_paths:
        parts = _folded(name).split("/")
        for start in range(len(parts)):
            index["/".join(parts[start:])].append(path)
    return index


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
