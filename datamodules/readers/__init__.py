"""Reading image files, in the same way for training and prediction. Content decides the format, not the suffix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from chestlab.datamodules.readers.decoded_image import DecodedImage, NotAChestImage, Preprocessing
from chestlab.datamodules.readers.raster import read_raster
from chestlab.datamodules.readers.volume import VOLUME_SUFFIXES, is_volume, read_volume
from chestlab.errors import ChestlabError

__all__ = [
    "DecodedImage",
    "LeftOutError",
    "Preprocessing",
    "UnreadableError",
    "decode_file",
    "explaining_faults",
    "is_dicom",
    "looks_like_image",
    "read_image",
    "without_image_suffix",
]

_IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".dcm", ".dicom", ".ima"}
_KNOWN_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, [*VOLUME_SUFFIXES, *_IMAGE_SUFFIXES]))})\Z", re.IGNORECASE)
_RASTER_START = re.compile(rb"\x89PNG|\xff\xd8\xff|II\*\x00|MM\x00\*|BM.{4}\x00{4}", re.DOTALL)
# "DICM" after the preamble or, in old files, a first tag of group 2 or 8
_DICOM_START = re.compile(rb".{128}DICM|[\x02\x08]\x00[\x00-\x20]\x00", re.DOTALL)


class UnreadableError(ChestlabError):
    """The file at `path` cannot be read. `reason` continues a sentence that starts with the file's name."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}"


class LeftOutError(UnreadableError):
    """The file is intact but holds no image to classify. A set or a prediction goes on without it."""

    @property
    def note(self) -> str:
        """The sentence for `Notes`, with `{files}` in place of the files' names."""
        return f"Left out {{files}}: each {self.reason}."


def read_image(path: str | PathLike[str], preprocessing: Preprocessing | None = None) -> np.ndarray:
    """Read one image at its own size.

    Args:
        path: A raster image such as a PNG, a DICOM file, or a NIfTI or MetaImage volume. Of a volume, the middle one of
            the slices that show lung is read.
        preprocessing: The CT window and the grey scale. By default, Hounsfield units go through the lung window.

    Returns:
        float32 (H, W) in [0, 1], with dense tissue bright.

    Raises:
        ChestlabError: If the file cannot be read, or holds no image to classify.
    """
    one_slice = (preprocessing or Preprocessing()).model_copy(update={"slices_per_scan": 1})
    return decode_file(Path(path), one_slice)[0].pixels


def decode_file(path: Path, preprocessing: Preprocessing) -> list[DecodedImage]:
    """Decode the file at `path`, and return its one image or the slices that `preprocessing` chooses.

    Raises:
        LeftOutError: If the file is intact but holds no image to classify, such as a dose report.
        UnreadableError: If it cannot be read.
    """
    with explaining_faults(path):
        start = _first_bytes(path)
        if not start:
            raise ChestlabError("is empty")
        if _DICOM_START.match(start):
            from chestlab.datamodules.readers.dicom import read_dicom

            return read_dicom(path, preprocessing)
        if is_volume(path):
            return read_volume(path, preprocessing)
        return [read_raster(path, preprocessing)]


@contextmanager
def explaining_faults(path: Path) -> Iterator[None]:
    """Turn any error within this block into an `UnreadableError` or a `LeftOutError` that names `path`."""
    try:
        yield
    except NotAChestImage as error:
        raise LeftOutError(path, f"is {error}") from error
    except ChestlabError as error:
        raise UnreadableError(path, str(error)) from error
    except UnidentifiedImageError as error:
        raise UnreadableError(path, "is not an image in a known format") from error
    except Exception as error:  # decoders raise all kinds on damaged files
        cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
        raise UnreadableError(path, f"cannot be read: {cause}") from error


def is_dicom(path: Path) -> bool:
    """Return whether the file at `path` starts as a DICOM file does."""
    return bool(_DICOM_START.match(_first_bytes(path)))


def looks_like_image(path: Path) -> bool:
    """Return whether the suffix or the first bytes of `path` are those of an image or a volume."""
    if path.suffix.lower() in _IMAGE_SUFFIXES or is_volume(path):
        return True
    try:
        start = _first_bytes(path)
    except OSError:
        return True  # so that it is reported as unreadable instead of being ignored
    return bool(_DICOM_START.match(start) or _RASTER_START.match(start))


def without_image_suffix(name: str) -> str:
    """Return `name` without a known image suffix. Others stay, since a DICOM file's name may be dotted numbers."""
    return _KNOWN_SUFFIX.sub("", name)


def _first_bytes(path: Path) -> bytes:
    if path.is_fifo():
        raise OSError("it is a pipe, not a file")  # opening it would block for ever
    with path.open("rb") as file:
        return file.read(132)
