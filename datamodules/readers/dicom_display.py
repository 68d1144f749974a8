"""Mapping a DICOM file's values to grey, by the CT window or else by the file's own table, window or bit depth."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut, apply_voi, apply_windowing

from chestlab.datamodules.readers.decoded_image import Preprocessing, apply_window, luminance
from chestlab.datamodules.readers.dicom_frames import rescale_tags
from chestlab.datamodules.readers.dicom_polarity import is_negative
from chestlab.datamodules.readers.evidence import BONE, USUAL_CT_OFFSET, Evidence, examine, sample_of
from chestlab.datamodules.readers.grey_scale import Scale, choose_scale, is_of_lower_depth

Show = Callable[[np.ndarray], np.ndarray]

_STALE_WINDOW = "Ignored the DICOM window of {files}: it does not fit the pixels, and would leave them nearly blank."


class Display(NamedTuple):
    """How to map a file's values to grey, with the evidence for that choice and any notes for the user."""

    show: Show  # values -> float32 (H, W) in [0, 1]
    evidence: Evidence | None = None
    notes: tuple[str, ...] = ()


def choose_display(frames: np.ndarray, header: Dataset, preprocessing: Preprocessing) -> Display:
    """Choose one mapping to grey for all frames of a file.

    Args:
        frames: The values of some of its frames, as (n, H, W) or in colour as (n, H, W, 3).
        header: The file's tags.
        preprocessing: The CT window and the grey scale.
    """
    if frames.ndim == 4:
        colours = _by_evidence(examine(frames), preprocessing)
        return colours._replace(show=lambda values: luminance(colours.show(values)))
    if header.get("Modality") == "CT" and header.BitsStored > 8:  # an 8-bit CT is a screenshot, and already windowed
        # Ignore the file's own window, which is usually for soft tissue, and its polarity: Hounsfield units always rise
        # with density.
        return _ct(frames, rescale_tags(header, 0), preprocessing)

    window = _own_window(header)
    if window and not _is_stale(window, frames, header):
        grey = Display(window)
    else:
        grey = _by_depth(frames, header, preprocessing)._replace(notes=(_STALE_WINDOW,) if window else ())
    inverts, notes = is_negative(header, lambda: grey.show(frames[len(frames) // 2]))
    return Display((lambda values: 1 - grey.show(values)) if inverts else grey.show, grey.evidence, grey.notes + notes)


def _by_evidence(evidence: Evidence | None, preprocessing: Preprocessing) -> Display:
    scale = choose_scale(evidence, preprocessing)
    return Display(lambda values: scale.apply(values, preprocessing), evidence)


def _ct(frames: np.ndarray, rescale: Dataset, preprocessing: Preprocessing) -> Display:
    evidence = None if rescale.get("RescaleIntercept") or rescale.get("ModalityLUTSequence") else examine(frames)
    if evidence is None or evidence.kind != "unsigned":
        return Display(lambda values: Scale(ct_offset=0).apply(values, preprocessing))
    # Converters may write an intercept of 0 for values that have an offset. A missing intercept is weaker evidence
    # still, so then a bright image is enough to assume the usual offset.
    if evidence.ct_offset is None and "RescaleIntercept" not in rescale and np.mean(sample_of(frames) > BONE) >= 0.1:
        evidence = evidence._replace(ct_offset=USUAL_CT_OFFSET)
    return _by_evidence(evidence._replace(kind="ct"), preprocessing)


def _by_depth(frames: np.ndarray, header: Dataset, preprocessing: Preprocessing) -> Display:
    evidence, stated = examine(frames), _stated_range(header)
    if stated is None or (evidence and evidence.kind == "hounsfield"):
        return _by_evidence(evidence, preprocessing)
    black, white = stated
    if evidence and evidence.kind == "unsigned" and not evidence.blank and is_of_lower_depth(evidence, white):
        return _by_evidence(evidence, preprocessing)  # BitsStored may be left over from before a conversion
    return Display(lambda values: ((values - black) / (white - black)).clip(0, 1).astype(np.float32))


def _stated_range(header: Dataset) -> tuple[float, float] | None:
    """Return the range that `BitsStored` can hold. It is None for 16, which converters write whatever the depth."""
    rescale = rescale_tags(header, 0)
    if header.BitsStored >= 16 or header.PixelRepresentation or rescale.get("ModalityLUTSequence"):
        return None
    black, white = sorted(apply_modality_lut(np.array([0.0, 2**header.BitsStored - 1]), rescale).tolist())
    return (black, white) if black < white else None


def _own_window(header: Dataset) -> Show | None:
    if any(table.get("LUTData") for table in header.get("VOILUTSequence") or []):
        return _lookup_table(header)
    if header.get("WindowCenter") is None or not header.get("WindowWidth"):
        return None
    centre, width = _first(header.WindowCenter), _first(header.WindowWidth)
    function = str(header.get("VOILUTFunction") or "").upper()
    if function in ("SIGMOID", "LINEAR_EXACT") and width > 0:
        # pydicom scales its output to the range that the header implies, so give it a header that implies 0 to 1.
        tags = Dataset()
        tags.PhotometricInterpretation, tags.BitsStored, tags.PixelRepresentation = "MONOCHROME2", 1, 0
        tags.WindowCenter, tags.WindowWidth, tags.VOILUTFunction = centre, width, function
        return np.errstate(over="ignore")(lambda values: apply_windowing(values, tags).astype(np.float32))
    # This is the standard's LINEAR function. pydicom's rounds differently, and stored models were trained on this one.
    return (lambda values: apply_window(values, centre - 0.5, width - 1)) if width > 1 else None


def _lookup_table(header: Dataset) -> Show:
    """pydicom indexes a table in its entries' own type, which wraps at 8 bits, so it gets one with 16-bit entries."""
    table = next(table for table in header.VOILUTSequence if table.get("LUTData"))
    length, first, bits = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        word = "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        entries = np.frombuffer(entries, word if len(entries) >= 2 * (length or 2**16) else "u1").tolist()
    white = 2 ** max(bits, int(max(entries)).bit_length()) - 1
    wide, tags = Dataset(), Dataset()
    wide.add_new("LUTDescriptor", "US", [len(entries) % 2**16, 0, 16])
    wide.add_new("LUTData", "US", list(entries))
    tags.VOILUTSequence = [wide]

    def show(values: np.ndarray) -> np.ndarray:
        places = (np.rint(values).astype(np.int32) - first).clip(0, len(entries) - 1)
        return (apply_voi(places, tags) / white).astype(np.float32)

    return show


def _is_stale(window: Show, frames: np.ndarray, header: Dataset) -> bool:
    """Whether the window was meant for another depth: converters change the pixels and keep the tags."""
    if (stated := _stated_range(header)) and np.ptp(window(np.linspace(*stated, 256))) < 0.3:
        return True
    sample = sample_of(frames)
    anatomy = sample[(sample > sample.min()) & (sample < sample.max())]  # background and markers lie at the ends
    if not anatomy.size:
        return bool(np.ptp(sample) > 0 and np.ptp(window(sample)) == 0)
    shown = window(anatomy)
    black, white = np.mean(shown < 0.07), np.mean(shown > 0.93)
    ends_far_too_low = white > 0.6 and window(np.percentile(anatomy, [99]) / 8)[0] == 1
    return bool(max(black, white) > 0.95 or ends_far_too_low)


def _first(value: Any) -> float:
    return float(np.ravel(value)[0])
