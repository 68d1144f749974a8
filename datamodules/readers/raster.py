"""Reading PNG, JPEG, TIFF, BMP, WebP and GIF, in any colour mode and bit depth."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from chestlab.datamodules.readers.decoded_image import DecodedImage, Preprocessing, check_size, luminance
from chestlab.datamodules.readers.evidence import examine
from chestlab.datamodules.readers.grey_scale import choose_scale
from chestlab.errors import ChestlabError

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")


def read_raster(path: Path, preprocessing: Preprocessing) -> DecodedImage:
    """Read the file at `path` as a grey image, upright. Above 8 bits, `preprocessing` sets the grey scale.

    Raises:
        ChestlabError: If it is too large or has several pages. Pillow raises errors of its own too.
    """
    # Pillow gets an open file, because given a path it maps raw TIFFs into memory and then garbles their rotation.
    with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
        check_size(*image.size)
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # MPO is a camera's JPEG with a preview
            raise ChestlabError("holds several pages; save one image per file, or the stack as NIfTI")
        file_format, mode = str(image.format), image.mode
        if mode in ("RGB", "RGBA") and ";16" in str(image.tile[:1]):
            values, white_is_zero = _deep_colour(path, image), False
        elif mode == "F" or mode.startswith("I"):
            white_is_zero = image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
            values = np.asarray(ImageOps.exif_transpose(image))
        else:
            ImageOps.exif_transpose(image, in_place=True)
            grey = np.asarray(grey_on_black(image))
            return DecodedImage(np.divide(grey, 255, dtype=np.float32), file_format, mode)
    evidence = examine(values)
    pixels = choose_scale(evidence, preprocessing).apply(values, preprocessing)
    pixels = luminance(pixels) if pixels.ndim == 3 else pixels
    return DecodedImage(1 - pixels if white_is_zero else pixels, file_format, mode, evidence=evidence)


def grey_on_black(image: Image.Image) -> Image.Image:
    """Return `image` in 8-bit grey, with its transparent parts black."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    if image.mode == "L":
        return image
    return image.getchannel("L") if image.mode == "LAB" else image.convert("L")


def _deep_colour(path: Path, image: Image.Image) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit data nearly black."""
    import SimpleITK

    def upright(channel: np.ndarray) -> np.ndarray:
        plane = Image.fromarray(channel)
        plane.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
        return np.asarray(ImageOps.exif_transpose(plane))

    values = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO=f"{image.format}ImageIO"))
    if values.shape[-1] < 3:  # grey and alpha
        return upright(values[..., 0])
    return np.dstack([upright(values[..., channel]) for channel in range(3)])
