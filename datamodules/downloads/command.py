"""`chestlab data`: listing the known sets, and downloading one whole or not at all."""

import os
import shutil
import sys
from pathlib import Path

from rich.table import Table

from chestlab.datamodules.downloads.known import KnownSet, known_set
from chestlab.datamodules.downloads.sources import DamagedDownloadError
from chestlab.datamodules.downloads.store import (
    MARKER,
    catalogue,
    downloaded_folder,
    remember_folder,
    set_in,
    store_folder,
)
from chestlab.datamodules.layouts.files import relative_images
from chestlab.errors import ChestlabError
from chestlab.ownership import locked
from chestlab.storage import write_file
from chestlab.terminal import notify, say

LARGE_BYTES = 10**9  # a download of this size needs the user's consent


def list_sets() -> None:
    """Print each known set with its size and licence, and where it is."""
    table = Table("Name", "Holds", "Size", "Licence", "Here", box=None, pad_edge=False)
    table.columns[0].no_wrap = table.columns[2].no_wrap = True
    table.columns[-1].overflow = "fold"
    for name in catalogue():
        known, folder = known_set(name), downloaded_folder(name)
        where = "yes" if folder == store_folder() / name else str(folder or "no")
        table.add_row(name, known.about, _size(known.download.size), known.licence, where)
    say(table)
    say(f"`chestlab data NAME` downloads a set to {store_folder()} (CHESTLAB_DATA), or to --out DIR.")


def download_set(name: str, out: Path | None = None, yes: bool = False) -> Path:
    """Download a known set unless it is here already, and make its name stand for it.

    Args:
        name: One of the known sets.
        out: The folder in which the set's own folder is made; by default the store.
        yes: Start a large download without asking.

    Returns:
        The set's folder.

    Raises:
        ChestlabError: If the name is unknown, the folder holds other files, the user declines, or the download fails.
    """
    known = known_set(name)
    folder = _destination(name, out)
    say(f"{name}: {known.about}", "bold")
    say(f"Size: about {_size(known.download.size)}\nLicence: {known.licence}\nCredit: {known.credit}")
    if set_in(folder) != name:
        _check_free(folder)
        say(f"From: {known.download.origin}\nTo: {folder}")
        _note_lack_of_room(folder, known.download.size)
        if known.download.size >= LARGE_BYTES and not yes:
            _ask(name, known.download.size)
        store_folder().mkdir(parents=True, exist_ok=True)  # the folder is noted there, so fail now if it cannot be
        _download(name, known, folder)
    if downloaded_folder(name) != folder:
        remember_folder(name, folder.resolve())
    say(f"{name} is in {folder}. Give its name wherever a data path goes, as in `chestlab audit {name}`.")
    if os.path.lexists(name) and Path(name).resolve() != folder.resolve():
        notify(f"In this folder, the name means ./{name} and not the download.")
    return folder


def _destination(name: str, out: Path | None) -> Path:
    if out is None:
        return downloaded_folder(name) or (store_folder() / name).resolve()
    out = Path(os.path.realpath(out.expanduser()))
    is_own_folder = set_in(out) == name or (out.name == name and not os.path.ismount(out))
    return out if is_own_folder else Path(os.path.realpath(out / name))


def _check_free(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ChestlabError(
            f"{folder} exists, and `chestlab data` did not make it. If it holds the set, give that path as the data. "
            "Otherwise move it away, or choose another --out."
        )
    if not _nearest_existing(folder).is_dir():
        raise ChestlabError(f"{_nearest_existing(folder)} is a file. --out takes a folder.")


def _note_lack_of_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(_nearest_existing(folder)).free
    if free < 2 * size:
        notify(f"Unpacking needs about {_size(2 * size)}, and {_size(free)} is free. --out chooses another disk.")


def _ask(name: str, size: int) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise ChestlabError(
            f"{name} is a download of {_size(size)}, and there is no terminal to ask in. "
            "Add --yes to start it (in Python, yes=True)."
        )
    try:
        answer = input(f"Download {_size(size)}? [y/N] ")
    except EOFError:
        answer = ""
    if answer.strip().lower() not in ("y", "yes"):
        raise ChestlabError("Nothing was downloaded.")


def _download(name: str, known: KnownSet, folder: Path) -> None:
    # Readers pass over hidden folders, and one beside the destination can take its place in a single step.
    work = folder.with_name(f".{folder.name}.chestlab-download")
    with locked(work):
        if set_in(folder) != name:  # another process may have finished meanwhile
            files = _fetch(name, known, work)
            write_file(files / MARKER, name)
            _check_free(folder)
            if folder.exists():
                folder.rmdir()
            files.rename(folder)
    shutil.rmtree(work, ignore_errors=True)


def _fetch(name: str, known: KnownSet, work: Path) -> Path:
    origin = known.download.origin
    try:
        files = known.download.fetch(work)
    except DamagedDownloadError as error:
        raise ChestlabError(
            f"{error}\nIt was deleted. Repeat the command, and if that fails too, get {name} by hand from {origin}."
        ) from error
    except OSError as error:  # this includes the errors of requests
        raise ChestlabError(
            f"{name} could not be downloaded from {origin}: {error}\n"
            f"The same command resumes. What has arrived is kept in {work}."
        ) from error
    if not (files / known.path).exists() or not _has_images(files, known.discard):
        raise ChestlabError(
            f"The download of {name} is missing its images or `{known.path}`, so its publisher may have changed it. "
            f"Its files are in {files}. Move them elsewhere and give their path, or delete {work} to try again."
        )
    for part in known.discard:
        shutil.rmtree(files / part, ignore_errors=True)
    return files


def _has_images(folder: Path, discard: list[Path]) -> bool:
    return any(not any(map(Path(image).is_relative_to, discard)) for image in relative_images(folder, []))


def _nearest_existing(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if one.exists())


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
