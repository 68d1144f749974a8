"""The data as it was when a command started: each set's rows, its files' hashes, its masks and its groups."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from chestlab.datamodules.cache.decoding import hash_files
from chestlab.datamodules.duplicates.scan_slices import all_slices_of_volumes
from chestlab.datamodules.image_set import ImageSet, cache_for
from chestlab.datamodules.masks.fixed import with_fixed_masks
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.samples import Sample, SampleTable
from chestlab.datamodules.scans import Level, load_at_level
from chestlab.datamodules.splits.groups import Groups, find_groups
from chestlab.errors import DataChangedError
from chestlab.storage import fingerprint

T = TypeVar("T")


class Snapshot:
    """Reads each thing once, and gives every fold and every run of a study the same answer.

    It is pickled for workers without its pixels. A worker finds those in the cache by the files' hashes. If they are
    missing there, it decodes the files, and refuses any whose content is no longer what was hashed.
    """

    def __init__(self) -> None:
        self._tables: dict[str, SampleTable] = {}
        self._digests: dict[Path, str] = {}  # two tables may share files
        self._sizes: dict[Path, int] = {}
        self._facts: dict[str, Any] = {}
        self._images: dict[str, ImageSet] = {}
        self._held: list[ImageSet] = []  # kept open, because the cache never evicts what is in use

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_images": {}, "_held": []}

    def table(self, name: object, find: Callable[[], SampleTable], cache: Path | None, masks: bool) -> SampleTable:
        """List a set and hash its files, the first time that it is asked for.

        Args:
            name: Anything that JSON can hold. It must differ wherever `find` would give another table.
            find: Lists the set.
            cache: The cache folder, or None for the default.
            masks: Whether to find and hash the set's masks too.
        """
        key = fingerprint(name)
        if key not in self._tables:
            table = find()
            folder = cache_for(table, cache)
            files = {sample.path: table.root / sample.path for sample in table.samples}
            new = [file for file in files.values() if file not in self._digests]
            self._digests |= dict(zip(new, hash_files(new, folder), strict=True))
            self._sizes |= {file: _size(file) for file in new}
            digests = {path: self._digests[file] for path, file in files.items()}
            table = replace(table, digests=digests, sizes={path: self._sizes[file] for path, file in files.items()})
            self._tables[key] = with_fixed_masks(table, folder) if masks else table
        return self._tables[key]

    def images(self, table: SampleTable, preprocessing: Preprocessing, level: Level, cache: Path | None) -> ImageSet:
        """Decode a `table` that this snapshot returned, or open it from the cache.

        The other arguments are those of `load_at_level`.

        Raises:
            DataChangedError: If a file is no longer what it was when the table was hashed.
        """
        name = next(key for key, one in self._tables.items() if one is table)
        key = fingerprint(["level", name, preprocessing.model_dump(), level, str(cache)])
        if key not in self._images:
            # `auto` looks into the files, so a worker takes the level that was found at the start.
            images = load_at_level(table, preprocessing, self._facts.get(key, level), cache)
            # A worker must skip the very files that were skipped at the start, or its folds would hold other images.
            if changed := self.once([key, "unreadable"], lambda: set(images.unreadable)) ^ set(images.unreadable):
                raise DataChangedError.of(sorted(changed))
            self._images[key], self._facts[key] = images, images.level
            self._held.append(all_slices_of_volumes(images)[0])  # the run's record needs them at its end
        return self._images[key]

    def groups(self, images: ImageSet) -> Groups:
        """Return the groups that a split of `images` must keep together. Duplicates are searched for only once."""
        return self.about(images, "groups", lambda: find_groups(images))

    def about(self, images: ImageSet, name: object, compute: Callable[[], T]) -> T:
        """Like `once`, for a result that depends on the rows of `images` and on their preprocessing."""
        table, rows = images.table, images.fingerprint(*Sample._fields)
        return self.once([name, str(table.root), table.patient_ids, rows, images.preprocessing.model_dump()], compute)

    def once(self, name: object, compute: Callable[[], T]) -> T:
        """Return the result of `compute`, which is called only the first time that `name` is asked for.

        `name` is anything that JSON can hold. The result is pickled for workers, so it must be small, and callers must
        not change it.
        """
        key = fingerprint(name)
        if key not in self._facts:
            self._facts[key] = compute()
        return self._facts[key]


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except (OSError, ValueError):  # decoding will say what is wrong with it
        return 0
