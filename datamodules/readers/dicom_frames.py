"""Where a DICOM frame lies and how it is rescaled. Enhanced files keep both in functional groups."""

import numpy as np
from pydicom import Dataset


def rescale_tags(header: Dataset, frame: int) -> Dataset:
    """Return the part of `header` that holds the rescale slope and intercept of `frame`."""
    return _tags(header, frame, "PixelValueTransformationSequence")


def is_axial(header: Dataset, frame: int) -> bool:
    """Return whether `frame` is an axial slice according to `header`. One with no stated orientation is."""
    return bool(np.abs(_axes(header, frame)[:, 2]).max() <= 0.7)


def upright(pixels: np.ndarray, header: Dataset, frame: int) -> np.ndarray:
    """Turn the `pixels` of an axial `frame` so that the front is at the top and the patient's left is on the right.

    The orientation comes from `header`. Other planes are returned unchanged.
    """
    if not is_axial(header, frame):
        return pixels
    axes = _axes(header, frame)
    if abs(axes[0, 1]) > abs(axes[0, 0]):
        pixels, axes = pixels.T, axes[::-1]
    return np.ascontiguousarray(pixels[:: -1 if axes[1, 1] < 0 else 1, :: -1 if axes[0, 0] < 0 else 1])


def frame_positions(header: Dataset, frames: int) -> list[float]:
    """Return the position of each of the `frames` frames in `header`, along the axis from feet to head.

    The frames of a coronal or sagittal stack all get the same position, so that sorting keeps their order.
    """
    places = [_tags(header, frame, "PlanePositionSequence").get("ImagePositionPatient") for frame in range(frames)]
    if not all(places):
        return [float(header.get("InstanceNumber") or 0)] * frames
    return [float(place[2]) for place in (places if is_axial(header, 0) else places[:1] * frames)]


def _axes(header: Dataset, frame: int) -> np.ndarray:
    orientation = _tags(header, frame, "PlaneOrientationSequence").get("ImageOrientationPatient")
    return np.array(orientation or [1, 0, 0, 0, 1, 0], float).reshape(2, 3)


def _tags(header: Dataset, frame: int, sequence: str) -> Dataset:
    """The frame's own item of `sequence`, or else the shared one, or else the header itself."""
    own = (header.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    for group in [*own, *(header.get("SharedFunctionalGroupsSequence") or [])]:
        if group.get(sequence):
            return group[sequence][0]
    return header
