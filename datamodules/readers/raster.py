"""PNG, JPEG, TIFF, BMP and their kin, in any colour mode and bit depth."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from chestlab.datamodules.readers.picture import Picture, Preprocessing, check_size, luminance, to_unit_range
from chestlab.errors import ChestlabError

FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF")


def read_raster(path: Path, preprocessing: Preprocessing) -> Picture:
    # Opened by hand: given a path, Pillow maps raw TIFFs into memory and then garbles their rotation.
    with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
        check_size(*image.size)
        if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:  # MPO is a camera's JPEG with a preview
            raise ChestlabError("holds several pages; save one picture per file, or the stack as NIfTI")
        file_format, mode = str(image.format), image.mode
        if mode in ("RGB", "RGBA") and ";16" in str(image.tile[:1]):
            pixels = _deep_colour(path, image, preprocessing)
        elif mode == "F" or mode.startswith("I"):
            white_is_zero = image.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0
            pixels = to_unit_range(np.asarray(ImageOps.exif_transpose(image)), preprocessing)
            pixels = 1 - pixels if white_is_zero else pixels
        else:
            pixels = np.asarray(_grey_on_black(ImageOps.exif_transpose(image)), np.float32) / 255
    return Picture(pixels, file_format, mode)


def _grey_on_black(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.getchannel("L") if image.mode == "LAB" else image.convert("L")


def _deep_colour(path: Path, image: Image.Image, preprocessing: Preprocessing) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 12-bit data nearly black."""
    import SimpleITK

    values = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path), imageIO=f"{image.format}ImageIO"))
    if values.shape[-1] < 3:  # grey and alpha
        grey = to_unit_range(values[..., 0], preprocessing)
    else:
        grey = luminance(to_unit_range(values[..., :3], preprocessing))
    upright = Image.fromarray(grey)
    upright.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return np.asarray(ImageOps.exif_transpose(upright))
