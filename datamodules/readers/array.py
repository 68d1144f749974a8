"""Images that are already in memory. They are scaled like a file of the same values."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from chestlab.datamodules.readers.decoded_image import DecodedImage, Preprocessing, check_size, luminance
from chestlab.datamodules.readers.evidence import examine
from chestlab.datamodules.readers.grey_scale import choose_scale
from chestlab.errors import ChestlabError

_COLOUR = (3, 4)


def read_array(array: np.ndarray, preprocessing: Preprocessing) -> Iterator[DecodedImage]:
    """Yield the images in an array, scaled like a file with the same values.

    Args:
        array: One image as (H, W), (H, W, 3) or (H, W, 4), a stack of those, or a batch (N, 1, H, W).
        preprocessing: The CT window and the grey scale.

    Raises:
        ChestlabError: If the array has another shape, is too large, or holds anything but finite numbers.
    """
    shape = array.shape
    if array.ndim == 4 and shape[1] == 1:
        array = array[:, 0]
    elif array.ndim > 2 and shape[-1] == 1:
        array = array[..., 0]
    has_colour = array.ndim > 2 and array.shape[-1] in _COLOUR
    stack = array[None] if array.ndim - has_colour == 2 else array
    if stack.ndim - has_colour != 3 or stack.dtype.kind not in "iuf" or min(stack.shape[1:3]) <= max(_COLOUR):
        raise ChestlabError(
            f"An array of {array.dtype} with the shape {shape} is not an image. "
            "Expected numbers as (H, W), (H, W, 3), (N, H, W), (N, H, W, 3) or (N, 1, H, W)."
        )
    check_size(*stack.shape[1:3])
    for values in stack[..., :3] if has_colour else stack:
        if has_colour and values.dtype == np.uint8:
            values = np.asarray(Image.fromarray(values).convert("L"))
        try:
            evidence = examine(values)
        except ChestlabError as error:
            raise ChestlabError(f"An array {error}.") from None
        pixels = choose_scale(evidence, preprocessing).apply(values, preprocessing)
        yield DecodedImage(
            luminance(pixels) if pixels.ndim == 3 else pixels, "array", str(values.dtype), evidence=evidence
        )
