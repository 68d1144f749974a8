"""Whether a DICOM image shows dense tissue dark, and so has to be inverted."""

from collections.abc import Callable

import numpy as np
from PIL import Image
from pydicom import Dataset

_CONTRADICTION = (
    "PhotometricInterpretation and PresentationLUTShape contradict each other in {{files}}. {decision} "
    "Check that bone is bright."
)


def is_negative(header: Dataset, grey: Callable[[], np.ndarray]) -> tuple[bool, tuple[str, ...]]:
    """Decide whether to invert an image. It is inverted once at most, however many tags ask for it.

    The standard pairs MONOCHROME1 with INVERSE, and MONOCHROME2 with IDENTITY. The other two pairs come from
    converters that changed one tag and kept the other. Either may be the stale one, so the anatomy decides where it
    is clear, and otherwise the tag that asks for inversion does.

    Args:
        header: The file's tags.
        grey: Gives the image (H, W) after the VOI window and before any inversion.

    Returns:
        Whether to invert it, and a note for `Notes` if the tags disagree.
    """
    is_monochrome_1 = bool(header.PhotometricInterpretation == "MONOCHROME1")
    shape = str(header.get("PresentationLUTShape") or "").strip().upper()
    if shape != ("IDENTITY" if is_monochrome_1 else "INVERSE"):
        return is_monochrome_1, ()
    if _has_bright_mediastinum(grey()):
        return False, (_CONTRADICTION.format(decision="The mediastinum is bright, so nothing was inverted."),)
    return True, (_CONTRADICTION.format(decision="The grey scale was inverted."),)


def _has_bright_mediastinum(grey: np.ndarray) -> bool:
    """Whether the middle is clearly brighter than both lungs, in an image that has the broad shapes of a chest."""
    coarse = np.asarray(Image.fromarray(grey).resize((10, 10), Image.Resampling.BOX))
    one_lung, middle, other_lung = coarse[3:6, 2:8].reshape(3, 3, 2).mean(axis=(0, 2))
    least, most = sorted([middle - one_lung, middle - other_lung])
    return bool(least > 0.25 * grey.std() and most > 0.6 * grey.std() and coarse.var() > 0.7 * grey.var())
