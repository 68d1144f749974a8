"""Decoding DICOM's 12-bit JPEG with SimpleITK, because pydicom needs a GPL plug-in for it."""

import tempfile
from pathlib import Path

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, get_frame

from chestlab.errors import ChestlabError

_END_OF_IMAGE = b"\xff\xd9"


def is_jpeg_12_bit(header: Dataset) -> bool:
    """Return whether `header` says that the pixels are a grey JPEG of more than 8 bits."""
    extended = header.file_meta.TransferSyntaxUID == uid.JPEGExtended12Bit
    return extended and header.BitsStored > 8 and header.SamplesPerPixel == 1


def decode_jpeg_12_bit(header: Dataset, frame: int) -> np.ndarray:
    """Return the stored values of `frame` in `header`, as (H, W).

    The frame is decoded from a temporary file with minimal tags, because ITK would apply the others in its own way.

    Raises:
        ChestlabError: If the JPEG is cut off or damaged.
    """
    import SimpleITK

    jpeg = get_frame(header.PixelData, frame, number_of_frames=int(header.get("NumberOfFrames") or 1))
    if _END_OF_IMAGE not in jpeg[-16:]:  # the decoder would fill in the rest
        raise ChestlabError("is cut off; was the download interrupted?")
    bare = Dataset()
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = uid.JPEGExtended12Bit
    bare.SOPClassUID, bare.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    bare.Rows, bare.Columns, bare.SamplesPerPixel = header.Rows, header.Columns, 1
    bare.PhotometricInterpretation, bare.PixelRepresentation = "MONOCHROME2", 0
    bare.BitsAllocated, bare.BitsStored, bare.HighBit = 12, 12, 11  # at 16, GDCM first tries a decoder that complains
    bare.add_new("PixelData", "OB", encapsulate([jpeg]))
    with tempfile.TemporaryDirectory() as scratch:
        bare.save_as(path := Path(scratch, "frame.dcm"), enforce_file_format=True)
        try:
            stored = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO="GDCMImageIO"))[0]
        except RuntimeError as error:
            raise ChestlabError("holds a damaged 12-bit JPEG") from error
    if header.PixelRepresentation:
        unused_bits = 16 - min(header.BitsStored, 12)
        return stored.astype(np.int16) << unused_bits >> unused_bits
    return stored
