"""The two kinds of download: a set on Kaggle, and files at plain addresses. Each client is imported when it is used."""

import logging
import tarfile
import zlib
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any
from zipfile import BadZipFile, ZipFile

from pydantic import Field, PositiveInt

from chestlab.environment import environment
from chestlab.errors import ChestlabError
from chestlab.settings import Settings
from chestlab.storage import fingerprint
from chestlab.terminal import progress, say

# What unpacking raises. The last is for a method of compression that a damaged header names.
_BAD_ARCHIVE = (BadZipFile, tarfile.TarError, zlib.error, EOFError, NotImplementedError)


class DamagedDownloadError(ChestlabError):
    """What arrived is not what was published."""


class Kaggle(Settings):
    """A set on Kaggle. kagglehub shows progress, resumes, checks the server's MD5, and unpacks within its folder."""

    kaggle: str = Field(description="OWNER/SET, or OWNER/SET/versions/N")
    size: PositiveInt = Field(description="About how many bytes are downloaded")

    @property
    def origin(self) -> str:
        """The address of the set's page."""
        return f"https://www.kaggle.com/datasets/{self.kaggle}"

    def fetch(self, work: Path) -> Path:
        """Download and unpack beneath `work`, going on from what is there, and return the folder of the files.

        Raises:
            DamagedDownloadError: If the archive fails a check.
            OSError: If the server or the disk fails.
        """
        import kagglehub
        from kagglehub.exceptions import DataCorruptionError

        # kagglehub resumes in its cache, but not in an `output_dir`. In a hosted notebook it would mount the set.
        cache = work / "kaggle"
        with environment({"KAGGLEHUB_CACHE": str(cache), "DISABLE_KAGGLE_CACHE": "1", "DISABLE_COLAB_CACHE": "1"}):
            try:
                return Path(kagglehub.dataset_download(self.kaggle))
            except OSError:  # some errors of requests are ValueErrors too
                raise
            except (DataCorruptionError, ValueError, *_BAD_ARCHIVE) as error:
                archives = list(cache.glob("datasets/*/*/*.archive"))
                if not archives and not isinstance(error, DataCorruptionError):
                    raise ChestlabError(f"kagglehub failed: {error}") from error
                for archive in archives:
                    archive.unlink()
                raise DamagedDownloadError(f"Kaggle's archive is damaged: {error}") from error


class File(Settings):
    """What is known of one published file."""

    md5: str | None = None
    size: PositiveInt | None = Field(default=None, description="Its exact number of bytes")
    url: str | None = Field(default=None, description="The address of its folder, where that is not the set's")


class Files(Settings):
    """Files at plain addresses, fetched by pooch. A zip file is replaced by what it holds."""

    url: str = Field(description="The address at which the paths of `files` start")
    files: dict[str, File]
    size: PositiveInt = Field(description="About how many bytes are downloaded")

    @property
    def origin(self) -> str:
        """The address that the files are downloaded from."""
        return self.url

    def fetch(self, work: Path) -> Path:
        """Download the files beneath `work`, skipping those that are finished, and return their folder.

        Raises:
            DamagedDownloadError: If a file has the wrong size or MD5 sum, or cannot be unpacked.
            OSError: If the server or the disk fails.
        """
        folder = work / "files"
        for number, (name, file) in enumerate(self.files.items(), 1):
            done, target = work / f"{fingerprint(name)}.done", folder / name
            if done.exists() and folder.exists():
                continue
            say(f"File {number} of {len(self.files)}: {name}")
            _retrieve(f"{file.url or self.url}/{name}", file, target, work / f"{fingerprint(name)}.part")
            if target.suffix == ".zip":
                _unzip(target)
            done.touch()
        return folder


def _retrieve(url: str, file: File, target: Path, part: Path) -> None:
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    downloader = partial(_resume, part=part, size=file.size)
    try:
        pooch.retrieve(url, file.md5 and f"md5:{file.md5}", target.name, target.parent, downloader=downloader)
    except (OSError, ChestlabError):
        raise
    except ValueError as error:
        raise DamagedDownloadError(f"{url} does not have the published MD5 sum, {file.md5}.") from error


def _resume(url: str, output: str, _: Any, *, part: Path, size: int | None) -> None:
    """A downloader for pooch, which by itself starts each file anew. The bytes so far are kept in `part`."""
    import pooch
    import requests

    with part.open("ab") as stream:

        def restart_if_whole(response: requests.Response, **_: Any) -> None:
            if response.status_code == requests.codes.ok:  # the server does not send ranges
                stream.truncate(0)

        def download(start: int) -> None:
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
            options = {"headers": headers, "hooks": {"response": restart_if_whole}, "timeout": 60}
            pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, **options)(url, stream, None)

        try:
            download(stream.tell())
        except requests.HTTPError as error:
            if error.response is None or error.response.status_code != requests.codes.range_not_satisfiable:
                raise
            download(0)
    received = part.stat().st_size
    if size not in (None, received):
        part.unlink()
        raise DamagedDownloadError(f"{url} has {received:,} bytes, but the published file has {size:,}.")
    part.replace(output)


def _unzip(archive: Path) -> None:
    """Unpack an archive and delete it. One that names a path outside its folder is treated as damaged."""
    try:
        with ZipFile(archive) as zipped:
            for name in zipped.namelist():
                path = PureWindowsPath(name)  # which splits at either slash
                if path.anchor or ".." in path.parts:
                    raise BadZipFile(f"it names a file outside its folder, {name}")
            for member in progress(zipped.infolist(), "Unpacking"):
                zipped.extract(member, archive.parent)
    except _BAD_ARCHIVE as error:
        archive.unlink()
        raise DamagedDownloadError(f"{archive.name} cannot be unpacked: {error}.") from error
    archive.unlink()
