"""Checking that `predict` will not overwrite the user's files or write into their data."""

from pathlib import Path

from chestlab.datamodules.readers import looks_like_image
from chestlab.errors import ChestlabError
from chestlab.ownership import check_outside_data, check_replaceable, foreign


def check_prediction_outputs(data: list[Path], files: list[Path], gradcam: Path | None, masks: Path | None) -> None:
    """Check every path that a prediction will write to.

    Args:
        data: The paths of the input and training data, which must not be written into.
        files: The CSV file of `--out`, and then that of `--slices` if it was given.
        gradcam: The folder for Grad-CAM overlays, if any.
        masks: The folder for lung masks, if any.

    Raises:
        ChestlabError: If a path is inside the data, is of the wrong type, or holds files that chestlab did not write.
    """
    for file, option in zip(files, ("--out", "--slices"), strict=False):
        if file.is_dir() or (option == "--slices" and file.resolve() == files[0].resolve()):
            raise ChestlabError(f"{file} is a folder or is named twice. {option} takes the name of a CSV file.")
        check_outside_data(file, data, option)
        check_replaceable([file], option, by="predict")
    if gradcam:
        _check_images(gradcam, "[!.]*", data, "overlays", "--gradcam")
    if masks:
        _check_images(masks, "**/[!.]*", data, "masks", "--masks")


def _check_images(folder: Path, pattern: str, data: list[Path], what: str, option: str) -> None:
    check_outside_data(folder, data, option)
    if folder.is_file():
        raise ChestlabError(f"{folder} is a file. {option} takes the name of a folder.")
    images = sorted(file for file in folder.glob(pattern) if file.is_file() and looks_like_image(file))
    if others := foreign(images):
        raise ChestlabError(
            f"{folder} holds images that are not earlier {what}, or were changed since, such as "
            f"{others[0].name}. Choose another {option}."
        )
