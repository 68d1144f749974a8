"""Finding and storing one set's files among the packs of the cache."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from chestlab.datamodules.cache.packs import PIXELS, Place, Stored, listed_keys, open_pack, write_packs
from chestlab.datamodules.cache.space import cache_limit, evict, pack_folders, remove_pack
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.readers.evidence import Evidence
from chestlab.datamodules.readers.grey_scale import SCALE_SETTINGS, choose_scale
from chestlab.storage import fingerprint

_VERSION = 5  # raise it when a reader's output changes
_SMALL_PACK_BYTES = 32_000_000
_MOST_SMALL_PACKS = 16  # each pack keeps two files open


def settings_key(preprocessing: Preprocessing) -> str:
    """Return the cache key of `preprocessing`. It omits the grey scale, because most files do not depend on it."""
    return fingerprint([_VERSION, preprocessing.model_dump(exclude_none=True, exclude=SCALE_SETTINGS)])


def scale_key(evidence: Evidence | None, preprocessing: Preprocessing) -> str:
    """Return the part of an entry's key that names the grey scale chosen for `evidence` under `preprocessing`.

    It is empty for a file that states its own scale, and so has no evidence.
    """
    if evidence is None:
        return ""
    scale = choose_scale(evidence, preprocessing)
    return f"{scale.black:.9g} to {scale.white:.9g}" if scale.ct_offset is None else f"CT + {scale.ct_offset:.9g}"


class SetCache:
    """The part of the cache that holds one set's files.

    Args:
        cache: The cache folder.
        preprocessing: The settings with which the files are decoded.
        digests: The digests of the set's files.
        key: Replaces the key of `preprocessing`, for images that were changed after decoding.
    """

    def __init__(self, cache: Path, preprocessing: Preprocessing, digests: set[str], key: str = "") -> None:
        self._cache, self._limit, self._digests = cache, cache_limit(), digests
        self._settings_key, self._size = key or settings_key(preprocessing), preprocessing.image_size
        self._places: dict[str, Place] = {}
        self._folders: set[Path] = set()
        self.evidence: dict[str, Evidence | None] = {}  # by digest
        self._open_packs()

    def find(self, digest: str, preprocessing: Preprocessing) -> Place | None:
        """Return where the file with `digest` is cached on the grey scale of `preprocessing`, or None."""
        return self._places.get(f"{digest} {scale_key(self.evidence.get(digest), preprocessing)}")

    def store(self, files: Iterable[Stored]) -> None:
        """Write the decoded `files` to new packs, and evict other sets' packs if the cache is over its limit."""
        for places in write_packs(self._cache, self._settings_key, self._size, files):
            self._keep(places)
            evict(self._cache, self._limit, self._folders)

    def _keep(self, places: list[Place]) -> None:
        for place in places:
            if place.entry.digest in self._digests:
                self._places[place.entry.key] = place
                self.evidence[place.entry.digest] = place.entry.evidence
                self._folders.add(place.pack.folder)

    def _open_packs(self) -> None:
        """Open the set's packs. Many small ones, as from a set that grows before each run, are merged first."""
        useful = self._useful_packs()
        small = [folder for folder in useful if _is_small(folder)]
        merged = small if len(small) > _MOST_SMALL_PACKS else []
        for folder in useful:
            if folder not in merged:
                self._keep(self._open(folder))
        self.store(self._contents(merged))
        for folder in merged:
            _discard(folder)

    def _useful_packs(self) -> list[Path]:
        """Return the packs that hold the set's files, largest first, without those that add nothing new."""
        folders = [folder for folder in pack_folders(self._cache) if folder.name.startswith(self._settings_key)]
        listings = {folder: listed_keys(folder) for folder in folders}
        useful, covered = [], set[str]()
        for folder, keys in sorted(listings.items(), key=lambda listing: (-len(listing[1]), listing[0])):
            if keys <= covered:  # merged already, or else damaged or unfinished
                _discard(folder)
            elif any(key.partition(" ")[0] in self._digests for key in keys - covered):
                useful.append(folder)
                covered |= keys
        return useful

    def _contents(self, folders: list[Path]) -> Iterator[Stored]:
        for folder in folders:
            yield from (place.stored() for place in self._open(folder))

    def _open(self, folder: Path) -> list[Place]:
        places = open_pack(folder, self._size)
        if not places:
            _discard(folder)
        return places


def _is_small(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / PIXELS).stat().st_size < _SMALL_PACK_BYTES
    return True


def _discard(folder: Path) -> None:
    with suppress(OSError):  # in a shared cache, the pack may belong to another user
        remove_pack(folder)
