"""Finding the margins that a scanner, a viewer or an export puts around an image.

Margins say nothing of the patient, yet they shrink the chest that a network sees and so change its answer. They are
found at the file's own resolution, so that an image gives the same pixels with and without them.

`experiments/predict/onnx_resizing.py` takes the same steps inside an exported model, so change the two together.
"""

from typing import NamedTuple

import numpy as np

BLACK, WHITE = 0.04, 0.96  # greys beyond these count as black or white, whatever their noise
FLAT = 0.006  # how far a grey margin may vary, which is less than the air around a patient on CT does
FAINT_MEAN, FAINT_PEAK = 0.02, 0.2  # limits for a line that holds only noise or JPEG ringing
LARGEST_LABEL = 0.03  # a separate mark with less than this share of the content is text in the margin
SMALLEST_CONTENT = 0.02  # with less than this share of the area, the image is blank but for a marker


class Box(NamedTuple):
    """A part of an image, in shares of its width and height, so that it also fits a mask of another size."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0

    def cut(self, image: np.ndarray) -> np.ndarray:
        """Return this part of `image`, an array (H, W)."""
        return image[self.slices(image.shape)]

    def slices(self, shape: tuple[int, ...]) -> tuple[slice, slice]:
        """Return the rows and the columns that it covers in an array of `shape`: at least one of each."""
        return _span(self.top, self.bottom, shape[0]), _span(self.left, self.right, shape[1])

    def within(self, outer: "Box") -> "Box":
        """Return the same part in shares of the image that `outer` was cut from."""
        width, height = outer.right - outer.left, outer.bottom - outer.top
        return Box(
            outer.left + self.left * width,
            outer.top + self.top * height,
            outer.left + self.right * width,
            outer.top + self.bottom * height,
        )


WHOLE = Box()


def trim_margins(image: np.ndarray) -> np.ndarray:
    """Cut off an image's margins, as a model with `trim_margins` does before it resizes the image.

    Args:
        image: float (H, W) in [0, 1], as `read_image` returns it.

    Returns:
        The part of `image` inside its margins, or all of it if it has none.
    """
    return content_box(image).cut(image)


def content_box(image: np.ndarray) -> Box:
    """Return the part of a float image (H, W) inside its black, white or evenly grey margins, however they nest."""
    box, shape = WHOLE, None
    while shape != box.cut(image).shape:
        shape = box.cut(image).shape
        box = _around(box.cut(image) > BLACK).within(box)
        for corner in (0, -1):
            box = _inside_margin_at(box.cut(image), corner).within(box)
    # This comes last since it depends on the length of a line, which margins on the other two sides would change.
    box = _inside_faint_lines(box.cut(image)).within(box)
    if (box.right - box.left) * (box.bottom - box.top) < SMALLEST_CONTENT:
        return WHOLE
    return Box(*(round(edge, 9) for edge in box))


def _inside_margin_at(image: np.ndarray, corner: int) -> Box:
    """A white or grey margin fills the first row or column (`corner` 0), or the last (`corner` -1)."""
    grey = image[corner, corner]
    low, high = (WHITE, 1) if grey >= WHITE else (grey - FLAT, grey + FLAT)
    if not any(low <= line.min() and line.max() <= high for line in (image[corner], image[:, corner])):
        return WHOLE
    return _around((image < low) | (image > high))


def _around(is_content: np.ndarray) -> Box:
    # Summing in the narrowest type that holds a line's count is several times as fast as `count_nonzero`.
    counts = (is_content.sum(axis=axis, dtype=np.min_scalar_type(is_content.shape[axis])) for axis in (0, 1))
    (left, right), (top, bottom) = (_without_labels(one.astype(int)) for one in counts)
    return Box(left, top, right, bottom)


def _without_labels(counts: np.ndarray) -> tuple[float, float]:
    """Return where the content starts and ends, as shares of all lines, given each line's count of content pixels."""
    starts, stops = np.flatnonzero(np.diff(counts > 0, prepend=False, append=False)).reshape(-1, 2).T
    before = np.concatenate([[0], counts.cumsum()])
    large = np.flatnonzero(before[stops] - before[starts] > LARGEST_LABEL * before[-1])
    if not len(large):
        return 0.0, 1.0
    return int(starts[large[0]]) / len(counts), int(stops[large[-1]]) / len(counts)


def _inside_faint_lines(image: np.ndarray) -> Box:
    (left, right), (top, bottom) = (_without_labels(_are_not_faint(lines).astype(int)) for lines in (image.T, image))
    return Box(left, top, right, bottom)


def _are_not_faint(lines: np.ndarray) -> np.ndarray:
    shown = lines.max(axis=1) > FAINT_PEAK
    shown[~shown] = lines[~shown].mean(axis=1) > FAINT_MEAN
    return shown


def _span(start: float, stop: float, length: int) -> slice:
    first = min(round(start * length), length - 1)
    return slice(first, max(round(stop * length), first + 1))
