"""Telling class folders from the folders of a download whose labels are in a file beside them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from chestlab.datamodules.layouts.class_folders import NoClassFoldersError, are_no_classes
from chestlab.datamodules.layouts.columns import Columns
from chestlab.datamodules.layouts.entries import Entries, Entry, read_entries
from chestlab.datamodules.layouts.file_finder import FileFinder
from chestlab.datamodules.layouts.labels import name_classes
from chestlab.datamodules.layouts.lists import split_of_list
from chestlab.datamodules.layouts.patient_folders import look_like_ids
from chestlab.datamodules.layouts.vocabulary import has_digit, is_public_class, mostly
from chestlab.datamodules.samples import SampleTable, class_key, split_name
from chestlab.errors import ChestlabError, some_of

_TABLES = (".csv", ".tsv", ".xlsx", ".txt")
_MOST_TABLES, _ROWS_COMPARED = 20, 2000
_MOST_CLASSES = 20
_AGREEMENT = 0.9


class _Listing(NamedTuple):
    """A table that names some of the images."""

    file: Path
    entries: Entries
    rows: list[tuple[Entry, str]]  # with the class folder of each row's image


def check_class_folders(table: SampleTable, paths: list[str]) -> list[str]:
    """Check that a set's folders really are its classes, by comparing them with any tables beside them.

    Args:
        table: The set as it was read from its folders.
        paths: All of its images.

    Returns:
        Notices about tables that offer other labels or patient ids.

    Raises:
        ChestlabError: If a table gives the images other labels. The message names it.
        NoClassFoldersError: If the folders are clearly patients or parts of a download.
    """
    root, classes = table.root, {sample.label for sample in table.samples}
    files = _tables_beside(root, paths)
    listings = sorted(_listings(table, files, paths), key=_preference)
    evidently_none = are_no_classes(classes)
    evidently_classes = len(classes) > 1 and mostly(map(is_public_class, classes))
    against = [listing.file for listing in listings if evidently_none or _contradicts(listing, classes)]
    if classes and against and (evidently_none or not (evidently_classes or any(map(_agrees, listings)))):
        raise ChestlabError(
            f"The folders in {root} ({some_of(sorted(classes), 3)}) do not seem to be classes, as {against[0].name} "
            f"lists their images with other labels. Give {' or '.join(map(str, against[:2]))} as the data. "
            f"If they are classes, name them with --data.classes."
        )
    if evidently_none:
        tables = against or [file for file in files if file.suffix.lower() != ".txt"]
        found = f", only {some_of(sorted(classes), 3)}" if classes else ""
        advice = f" If {tables[0].relative_to(root)} lists their labels, give that file as the data." if tables else ""
        raise NoClassFoldersError(
            f"{root} holds images but no class folders{found}. Expected one folder of images per class.{advice}"
        )
    has_ids = all(sample.patient for sample in table.samples)
    return [notice for listing in listings if (notice := _what_is_not_used(listing, has_ids))][:2]


def _what_is_not_used(listing: _Listing, has_ids: bool) -> str:
    labels = [(class_key(row.label), class_key(folder)) for row, folder in listing.rows if row.label]
    offers = {
        "other labels": any(label != folder for label, folder in labels),
        "patient ids": not has_ids and any(row.patient not in ("", row.path) for row, _ in listing.rows),
    }
    found = " and ".join(name for name, offered in offers.items() if offered)
    return found and f"The folders are the classes. To use the {found} in {listing.file.name}, give it as the data."


def _tables_beside(root: Path, paths: list[str]) -> list[Path]:
    """List the tables in the wrapper folders that hold all images, and in split folders."""
    folders, prefix = [root], ""
    while True:
        counts = Counter(rest.partition("/")[0] for path in paths if "/" in (rest := path.removeprefix(prefix)))
        folders += [root / prefix / name for name in counts if split_name(name)]
        if len(counts) != 1:
            break
        prefix += f"{next(iter(counts))}/"
        paths = [path for path in paths if path.startswith(prefix)]
        folders.append(root / prefix)
    files = [file for folder in dict.fromkeys(folders) for file in sorted(folder.glob("[!.~]*.*"))]
    tables = [file for file in files if file.suffix.lower() in _TABLES and file.is_file()]
    return sorted(tables, key=lambda file: _TABLES.index(file.suffix.lower()))[:_MOST_TABLES]


def _listings(table: SampleTable, files: list[Path], paths: list[str]) -> Iterator[_Listing]:
    finder, labels = FileFinder(table.root, paths), {sample.path: sample.label for sample in table.samples}
    for file in files:
        try:
            entries = read_entries(file, Columns(), labelled=False)
        except (ChestlabError, OSError):
            continue  # the file is not a table of images
        name_classes(entries.rows)
        rows = []
        for row in entries.rows[:: max(1, len(entries.rows) // _ROWS_COMPARED)]:
            with suppress(ChestlabError):
                rows.append((row, labels.get(finder.find(row.path)[0], "")))
        if len(rows) > 1 and (file.suffix.lower() != ".txt" or any(row.label for row, _ in rows)):
            yield _Listing(file, entries, rows)


def _preference(listing: _Listing) -> tuple[bool, bool, int]:
    labels = {row.label for row, _ in listing.rows} - {""}
    return not 1 < len(labels) <= _MOST_CLASSES, split_of_list(listing.file.name) in ("val", "test"), -len(listing.rows)


def _contradicts(listing: _Listing, classes: set[str]) -> bool:
    if len(classes) > _MOST_CLASSES and look_like_ids(classes) and mostly(map(has_digit, classes)):
        return True
    if len({row.label for row, _ in listing.rows} - {""}) < 2:
        return False
    # A table that covers only one of several class folders refines that class, and contradicts nothing.
    return len(classes) == 1 or len({folder for _, folder in listing.rows}) > 1


def _agrees(listing: _Listing) -> bool:
    """Return whether the table's labels equal, refine or merge the folders, or another column matches them."""
    folders = {folder for _, folder in listing.rows}
    if len(folders) < 2:
        return False
    if pairs := [(row.label, folder) for row, folder in listing.rows if row.label]:
        labels = {label for label, _ in pairs}
        may_be_finer = not mostly(map(has_digit, folders)) or len(folders) <= len(labels)
        if mostly(class_key(label) == class_key(folder) for label, folder in pairs):
            return True
        if (2 * len(labels) <= len(pairs) and _decides(pairs)) or (may_be_finer and _decides(_swapped(pairs))):
            return True
    columns = ([(row.cell(key), folder) for row, folder in listing.rows] for key in listing.entries.unused_headings)
    return not look_like_ids(folders) and any(_decides(pairs) and _decides(_swapped(pairs)) for pairs in columns)


def _decides(pairs: list[tuple[str, str]]) -> bool:
    """Return whether the first of a pair predicts the second, with few exceptions and better than a constant guess."""
    usual: dict[str, int] = {}
    for (first, _), count in Counter(pairs).most_common():
        usual.setdefault(first, count)
    by_guessing = max(Counter(second for _, second in pairs).values())
    return sum(usual.values()) - by_guessing >= _AGREEMENT * (len(pairs) - by_guessing) - 1 and len(usual) > 1


def _swapped(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(second, first) for first, second in pairs]
