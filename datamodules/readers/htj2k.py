"""DICOM's High-Throughput JPEG 2000, which GDCM does not decode."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import get_frame


def is_htj2k(header: Dataset) -> bool:
    """Return whether `header` says that the pixels are compressed as High-Throughput JPEG 2000."""
    return header.file_meta.TransferSyntaxUID in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)


def decode_htj2k(header: Dataset, frame: int) -> np.ndarray:
    """Return the stored values of `frame` in `header`, as (H, W) or (H, W, 3)."""
    import openjpeg

    stored = openjpeg.decode(
        get_frame(header.PixelData, frame, number_of_frames=int(header.get("NumberOfFrames") or 1))
    )
    if header.PixelRepresentation and stored.dtype.kind == "u":  # some encoders store two's complement as unsigned
        unused_bits = 32 - header.BitsStored
        return stored.astype(np.int32) << unused_bits >> unused_bits
    return stored
