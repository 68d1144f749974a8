"""DICOM files, with or without a preamble, compressed or not."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, pixel_array

from chestlab.datamodules.readers.decoded_image import DecodedImage, Preprocessing, check_size
from chestlab.datamodules.readers.dicom_contents import check_is_chest_image, modality_of
from chestlab.datamodules.readers.dicom_display import choose_display
from chestlab.datamodules.readers.dicom_frames import frame_positions, is_axial, rescale_tags, upright
from chestlab.datamodules.readers.htj2k import decode_htj2k, is_htj2k
from chestlab.datamodules.readers.jpeg_12_bit import decode_jpeg_12_bit, is_jpeg_12_bit
from chestlab.datamodules.readers.volume import choose_slices
from chestlab.storage import fingerprint

# Anonymisers write these for everyone, so they identify no one.
_PLACEHOLDER_IDS = {"", "0", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "removed"}
_FRAMES_EXAMINED = 16
_NOT_AXIAL = "The CT in {files} is coronal or sagittal, not axial. It is used all the same."


def read_dicom(path: Path, preprocessing: Preprocessing) -> list[DecodedImage]:
    """Return the image in the DICOM file at `path`, or the frames that `preprocessing` chooses, from feet to head.

    Raises:
        ChestlabError: NotAChestImage: If the file is a report, a localizer or another object that is not classified.
        ChestlabError: If its pixels are missing, damaged or too large. pydicom raises errors of its own too.
    """
    header = pydicom.dcmread(path, force=True, defer_size="1 MB")
    check_is_chest_image(header)
    frames = int(header.get("NumberOfFrames") or 1)
    check_size(header.Columns, header.Rows, frames)
    if "TransferSyntaxUID" not in header.file_meta:
        implicit, _ = header.original_encoding
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian

    @lru_cache(_FRAMES_EXAMINED)
    def values(frame: int) -> np.ndarray:
        return _modality_values(header, frame)

    examined = np.linspace(0, frames - 1, min(frames, _FRAMES_EXAMINED)).astype(int).tolist()
    display = choose_display(np.stack([values(frame) for frame in examined]), header, preprocessing)

    def shown(frame: int) -> np.ndarray:
        return upright(display.show(values(frame)), header, frame)

    positions = frame_positions(header, frames)
    feet_first = sorted(range(frames), key=positions.__getitem__)
    chosen = choose_slices(lambda place: shown(feet_first[place]), frames, preprocessing.slices_per_scan)
    patient = str(header.get("PatientID") or "").strip()
    patient = "" if patient.casefold() in _PLACEHOLDER_IDS else patient
    series = header.get("SeriesInstanceUID")
    notes = display.notes
    if header.get("Modality") == "CT" and not is_axial(header, 0):
        notes += (_NOT_AXIAL,)
    return [
        DecodedImage(
            shown(frame),
            format="DICOM",
            mode=f"{header.BitsStored}-bit",
            slice=frame if frames > 1 else -1,
            patient=patient,
            modality=modality_of(header),
            series=fingerprint(str(series)) if series else "",
            stack=_stack(header, patient) if frames == 1 else "",
            position=positions[frame],
            evidence=display.evidence,
            notes=notes,
        ).within_scan(preprocessing)
        for frame in (feet_first[place] for place in chosen)
    ]


def _stack(header: pydicom.Dataset, patient: str) -> str:
    """A hash of what the axial CT slices of one series have in common besides its UID. Empty for other images."""
    study, place = header.get("StudyInstanceUID"), header.get("ImagePositionPatient")
    if header.get("Modality") != "CT" or not (study or patient) or not place or not is_axial(header, 0):
        return ""
    tags = ["SeriesNumber", "Rows", "Columns", "PixelSpacing", "SliceThickness", "ConvolutionKernel"]
    # Only the x of the position is used, because a tilted gantry shifts y from slice to slice.
    return fingerprint([patient, str(study), round(float(place[0])), *(str(header.get(tag)) for tag in tags)])


def _modality_values(header: pydicom.Dataset, frame: int) -> np.ndarray:
    """Return a frame's values after the rescale or modality LUT as (H, W), or its colours as (H, W, 3)."""
    if is_jpeg_12_bit(header):
        stored = decode_jpeg_12_bit(header, frame)
    elif is_htj2k(header):
        stored = decode_htj2k(header, frame)
    else:
        stored = pixel_array(header, index=frame)
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored, header)
    return stored if stored.ndim == 3 else apply_modality_lut(stored, rescale_tags(header, frame))
