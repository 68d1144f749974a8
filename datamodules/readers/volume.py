"""MetaImage and NIfTI volumes, and the choice of their lung-bearing slices."""

import gzip
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from chestlab.datamodules.readers.decoded_image import MAX_SLICES, DecodedImage, Preprocessing, check_size
from chestlab.datamodules.readers.evidence import examine
from chestlab.datamodules.readers.grey_scale import choose_scale
from chestlab.errors import ChestlabError

VOLUME_SUFFIXES = (".mhd", ".mha", ".nii", ".nii.gz")


def is_volume(path: Path) -> bool:
    """Return whether `path` has the suffix of a MetaImage or NIfTI file."""
    return path.name.lower().endswith(VOLUME_SUFFIXES)


def voxel_file(path: Path) -> Path:
    """Return the file that holds the pixels of `path`, which is `path` itself unless that is a MetaImage header.

    Raises:
        ChestlabError: If the header names a file that does not exist.
    """
    if path.suffix.lower() != ".mhd":
        return path
    with path.open("rb") as file:
        named = re.search(rb"ElementDataFile\s*=\s*(.*\S)", file.read(65536))
    if not named or named[1].upper() == b"LOCAL":
        return path
    voxels = path.parent / named[1].decode()
    if not voxels.is_file():
        raise ChestlabError(f"is missing its voxel file {voxels.name}; was the download interrupted?")
    return voxels


def read_volume(path: Path, preprocessing: Preprocessing) -> list[DecodedImage]:
    """Return the slices that `preprocessing` chooses from the volume at `path`, from feet to head.

    Raises:
        ChestlabError: As `read_grey_volume` does.
    """
    import SimpleITK

    file_format, image = _format_of(path), upright(read_grey_volume(path))
    voxels = SimpleITK.GetArrayViewFromImage(image)
    evidence = examine(voxels)
    scale = choose_scale(evidence, preprocessing)

    def scaled(index: int) -> np.ndarray:
        return scale.apply(voxels[index], preprocessing)

    modality = "CT" if evidence and evidence.kind == "hounsfield" else ""
    images = (
        DecodedImage(scaled(index), file_format, str(voxels.dtype), slice=index, modality=modality, evidence=evidence)
        for index in choose_slices(scaled, len(voxels), preprocessing.slices_per_scan)
    )
    return [one.within_scan(preprocessing) for one in images]


def _format_of(path: Path) -> str:
    return "MetaImage" if path.suffix.lower() in (".mhd", ".mha") else "NIfTI"


def read_header(path: Path) -> Any:
    """Return an ITK reader that has read the size, spacing, origin and direction of `path`, but no voxels."""
    import SimpleITK

    # A tilted gantry shears the axes. Only their rough direction matters here, so ITK may square them, and quietly.
    os.environ.setdefault("ITK_NIFTI_SFORM_PERMISSIVE", "1")
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    voxel_file(path)
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def read_grey_volume(path: Path) -> Any:
    """Return the volume at `path` as an ITK image with three axes.

    Raises:
        ChestlabError: If it is damaged, cut off or too large, or has a time axis or several channels.
    """
    import SimpleITK

    file_format = _format_of(path)
    try:
        reader = read_header(path)
        size = reader.GetSize()
        if any(length > 1 for length in size[3:]) or reader.GetNumberOfComponents() > 1:
            raise ChestlabError("has a time axis or several channels; expected one grey volume")
        check_size(*size[:3])
        if file_format == "NIfTI":
            _check_nifti_is_whole(path, reader)
        if len(size) > 3:
            reader.SetExtractSize([*size[:3], *[0] * len(size[3:])])
        image = reader.Execute()
    except RuntimeError as error:
        raise ChestlabError(f"is damaged or is not {file_format}") from error
    return SimpleITK.JoinSeries(image) if len(size) == 2 else image


def upright(image: Any) -> Any:
    """Reorient the ITK `image` to axial slices from the feet up.

    A single slice stays in its own plane, with the front or the head at the top.
    """
    import SimpleITK

    image = SimpleITK.DICOMOrient(image, "LPS")
    across, front_to_back, slices = image.GetSize()
    if slices > 1 and 1 in (across, front_to_back):
        return SimpleITK.DICOMOrient(image, "LIP" if front_to_back == 1 else "PIL")
    return image


def choose_slices(read_slice: Callable[[int], np.ndarray], n_slices: int, wanted: int) -> list[int]:
    """Return the indices of evenly spaced slices, among those with at least a quarter of the largest lung area.

    Args:
        read_slice: Returns the slice at an index, as floats in [0, 1].
        n_slices: How many slices the volume has.
        wanted: The most to choose. `MAX_SLICES` chooses every slice, with or without lung.
    """
    if n_slices == 1 or wanted >= MAX_SLICES:
        return list(range(n_slices))
    areas = np.array([_lung_area(read_slice(index)) for index in range(n_slices)])
    bearing = np.flatnonzero(areas >= areas.max() / 4)
    return [int(part[len(part) // 2]) for part in np.array_split(bearing, min(wanted, len(bearing)))]


def _lung_area(pixels: np.ndarray) -> int:
    """Estimate the lung area as the number of dark pixels that tissue encloses."""
    from scipy import ndimage

    step = max(1, min(pixels.shape) // 128)
    tissue = pixels[::step, ::step] > 0.55
    return int(ndimage.binary_erosion(ndimage.binary_fill_holes(tissue) & ~tissue).sum())


def _check_nifti_is_whole(path: Path, reader: Any) -> None:
    """ITK fills the missing end of a cut-off NIfTI file with zeros, without a word."""
    voxel_bytes = int(np.prod(reader.GetSize())) * int(reader.GetMetaData("bitpix")) // 8
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        if file.seek(0, io.SEEK_END) < float(reader.GetMetaData("vox_offset")) + voxel_bytes:
            raise ChestlabError("is cut off; was the download interrupted?")
