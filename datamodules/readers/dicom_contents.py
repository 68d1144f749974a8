"""Telling the images of a chest from the rest of a scanner's export."""

import re

import numpy as np
from pydicom import Dataset, uid

from chestlab.datamodules.readers.decoded_image import NotAChestImage
from chestlab.errors import ChestlabError

_PAPERWORK = {"SR", "PR", "KO", "DOC", "REG", "RTSTRUCT", "RTPLAN", "RTRECORD"}
_MAPS = {"SEG", "RTDOSE"}
_X_RAYS = {"CR", "DX", "DR", "RG"}
_OTHER_SCANS = {"MR", "US", "MG", "PT", "NM", "XA", "RF", "XC", "ES", "SM", "GM", "OP", "OCT", "OPT", "PX", "IO", "ECG"}
# The words that manufacturers use in ImageType or in a CT series' description.
_LOCALIZER = re.compile(r"locali[sz]er|scout|topogram|surview|scanogram", re.IGNORECASE)
_DOSE_PAGE = re.compile(
    r"dose[ _]?(info|report|record|summary|screen|sheet)|patient protocol|som\d prot", re.IGNORECASE
)


def check_is_chest_image(header: Dataset) -> None:
    """Check that the DICOM file with this `header` holds an image to classify.

    Raises:
        ChestlabError: NotAChestImage: If it is an intact file of another kind, such as a report, a segmentation or a
            localizer.
        ChestlabError: If it should hold an image, but has no pixels.
    """
    modality = str(header.get("Modality") or "")
    if "Rows" not in header or "PixelData" not in header:
        if modality in _PAPERWORK | _MAPS or _has_class_without_image(header):
            raise NotAChestImage("a DICOM object without an image, such as a report or a presentation state")
        raise ChestlabError("is a DICOM file without an image; was it cut off?")
    if modality in _PAPERWORK | _MAPS:
        raise NotAChestImage("a document, a segmentation or a dose map")
    if modality in _X_RAYS:  # an X-ray is kept even if it was saved from a screen
        return

    image_type = [str(word).upper() for word in np.ravel(header.get("ImageType") or [])]
    words = " ".join(image_type)
    if modality == "CT" and "AXIAL" not in image_type:
        words += f" {header.get('SeriesDescription') or ''}"
    if _LOCALIZER.search(words):
        raise NotAChestImage("a localizer (scout view)")

    if _DOSE_PAGE.search(words) or (modality == "CT" and "SCREEN SAVE" in image_type):
        raise NotAChestImage("a dose report or another saved screen")


def modality_of(header: Dataset) -> str:
    """Return `X-ray`, `CT` or another modality code from `header`, or an empty string for a vague code such as `OT`."""
    code = str(header.get("Modality") or "").upper()
    return "X-ray" if code in _X_RAYS else code if code in {"CT", *_OTHER_SCANS} else ""


def _has_class_without_image(header: Dataset) -> bool:
    sop_class = uid.UID(str(header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID") or ""))
    if sop_class.is_private:
        return sop_class.is_valid and "Rows" not in header
    return sop_class.type == "SOP Class" and "Image Storage" not in sop_class.name
