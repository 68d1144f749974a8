"""DICOM files, with or without a preamble, compressed or not."""

from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi, pixel_array

from chestlab.datamodules.readers.picture import (
    Picture,
    Preprocessing,
    apply_window,
    check_size,
    luminance,
    to_unit_range,
)
from chestlab.datamodules.readers.volume import choose_slices
from chestlab.errors import ChestlabError
from chestlab.storage import fingerprint

# Anonymisers write these for everyone, so they identify no one.
_PLACEHOLDER_IDS = {"", "0", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "removed"}


def read_dicom(path: Path, preprocessing: Preprocessing) -> list[Picture]:
    header = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if "Rows" not in header or "PixelData" not in header:
        raise ChestlabError("is a DICOM file without a picture")
    frames = int(header.get("NumberOfFrames") or 1)
    check_size(header.Columns, header.Rows, frames)
    if "TransferSyntaxUID" not in header.file_meta:
        implicit, _ = header.original_encoding
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian

    def frame(index: int) -> np.ndarray:
        return _upright(_displayed(pixel_array(header, index=index), header, index, preprocessing), header)

    patient = str(header.get("PatientID") or "").strip()
    series = header.get("SeriesInstanceUID")
    return [
        Picture(
            frame(index),
            format="DICOM",
            mode=f"{header.BitsStored}-bit",
            slice=index if frames > 1 else -1,
            patient="" if patient.casefold() in _PLACEHOLDER_IDS else patient,
            series=fingerprint(str(series)) if series else "",
            position=_position(header),
        )
        for index in choose_slices(frame, frames, preprocessing.slices_per_scan)
    ]


def _displayed(stored: np.ndarray, header: pydicom.Dataset, index: int, preprocessing: Preprocessing) -> np.ndarray:
    if header.PhotometricInterpretation == "PALETTE COLOR":
        stored = apply_color_lut(stored, header)
    if stored.ndim == 3:
        return luminance(to_unit_range(stored, preprocessing))

    values = apply_modality_lut(stored, _rescale_source(header, index))
    if header.get("Modality") == "CT" and header.BitsStored > 8:  # 8 bits are a screenshot, already windowed
        # The file's own window is usually for soft tissue. Hounsfield units rise with density however they are shown.
        return apply_window(values, preprocessing.window_level, preprocessing.window_width)
    if header.get("VOILUTSequence"):
        bits = header.VOILUTSequence[0].LUTDescriptor[2]
        pixels = (apply_voi(np.rint(values).astype(np.int32), header) / (2**bits - 1)).astype(np.float32).clip(0, 1)
    elif header.get("WindowCenter") is not None and (width := _first(header.get("WindowWidth") or 0)) > 1:
        pixels = apply_window(values, _first(header.WindowCenter) - 0.5, width - 1)
    else:
        pixels = to_unit_range(values, preprocessing)
    return 1 - pixels if header.PhotometricInterpretation == "MONOCHROME1" else pixels


def _rescale_source(header: pydicom.Dataset, index: int) -> pydicom.Dataset:
    """Multi-frame files keep slope and intercept in their functional groups."""
    per_frame = list(header.get("PerFrameFunctionalGroupsSequence", []))[index : index + 1]
    for group in [*per_frame, *header.get("SharedFunctionalGroupsSequence", [])]:
        if group.get("PixelValueTransformationSequence"):
            return group.PixelValueTransformationSequence[0]
    return header


def _upright(pixels: np.ndarray, header: pydicom.Dataset) -> np.ndarray:
    """Turn an axial slice so that the front is at the top and the patient's left is on the right."""
    axes = np.array(header.get("ImageOrientationPatient") or [1, 0, 0, 0, 1, 0], float).reshape(2, 3)
    if np.abs(axes[:, 2]).max() > 0.7:  # not axial
        return pixels
    if abs(axes[0, 1]) > abs(axes[0, 0]):
        pixels, axes = pixels.T, axes[::-1]
    return np.ascontiguousarray(pixels[:: -1 if axes[1, 1] < 0 else 1, :: -1 if axes[0, 0] < 0 else 1])


def _position(header: pydicom.Dataset) -> float:
    position = header.get("ImagePositionPatient")
    return float(position[2] if position else header.get("InstanceNumber") or 0)


def _first(value: Any) -> float:
    return float(np.ravel(value)[0])
