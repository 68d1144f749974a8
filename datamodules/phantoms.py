"""Synthetic chest images with lesions at known places, for the demo and the tests. They are not medical data."""

import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from chestlab.datamodules.samples import SYNTHETIC_MARKER

LESIONS_FILE = "lesions.csv"
_MARKER_TEXT = "These images were drawn by chestlab. They show no real patient.\n"


class Lesion(NamedTuple):
    """A round lesion. Its centre and radius are fractions of the image's width, from the top left corner."""

    x: float
    y: float
    radius: float


class _Chest:
    """One patient's build and pose. Shapes are drawn in body coordinates, which run from about -1 to 1."""

    def __init__(self, random: np.random.Generator, size: int) -> None:
        self.random, self.size = random, size
        angle, self._shift = random.uniform(-0.2, 0.2), random.uniform(-0.08, 0.08, 2)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        self._to_image = rotation * random.uniform(0.8, 1.05, 2)
        axis = np.linspace(-1, 1, size)
        self.x, self.y = np.moveaxis(
            (np.stack(np.meshgrid(axis, axis), axis=-1) - self._shift) @ np.linalg.inv(self._to_image).T, -1, 0
        )
        self._heading = random.uniform(0, 2 * np.pi)
        self.tone = random.uniform(0.65, 0.85)
        self.texture = self.noise(0.02)

    def move_on(self) -> None:
        """Step to the next slice, which is shifted a little so that it is not a duplicate of the last."""
        self._heading += 2.0
        step = 0.07 * np.array([np.cos(self._heading), np.sin(self._heading)])
        self.x, self.y, self._shift = self.x - step[0], self.y - step[1], self._shift + self._to_image @ step

    def noise(self, grain: float) -> np.ndarray:
        field = gaussian_filter(self.random.normal(size=(self.size, self.size)), grain * self.size)
        return field / field.std()

    def oval(self, x: float, y: float, width: float, height: float, softness: float = 0.03) -> np.ndarray:
        return expit((1 - np.hypot((self.x - x) / width, (self.y - y) / height)) / softness)

    def lesion(self, x: float, y: float, radius: float) -> tuple[np.ndarray, Lesion]:
        centre = (self._to_image @ [x, y] + self._shift + 1) / 2
        return self.oval(x, y, radius, radius, softness=0.15), Lesion(centre[0], centre[1], radius / 2)


def _ct_slice(chest: _Chest, label: str) -> tuple[np.ndarray, list[Lesion]]:
    random = chest.random
    chest.move_on()
    height = random.uniform(0.46, 0.56)
    lungs = chest.oval(-0.42, 0, 0.32, height) + chest.oval(0.42, 0, 0.32, height)
    lungs *= 1 - chest.oval(0.05, -0.2, 0.22, random.uniform(0.18, 0.26))
    body = chest.oval(0, 0, 0.92, 0.74) * (chest.tone + 0.12 * chest.texture) + 0.3 * chest.oval(0, 0.5, 0.1, 0.11)
    inside = 0.15 + 0.04 * chest.noise(0.012)
    lesions = []
    for _ in range(random.integers(1, 3) if label == "covid" else 0):
        x, y = random.choice([-1, 1]) * random.uniform(0.4, 0.52), random.uniform(-0.2, 0.28)
        patch, lesion = chest.lesion(x, y, random.uniform(0.13, 0.18))
        inside = np.maximum(inside, patch * 0.6)
        lesions.append(lesion)
    return body * (1 - lungs) + inside * lungs, lesions


def _xray(chest: _Chest, label: str) -> tuple[np.ndarray, list[Lesion]]:
    random = chest.random
    lungs = chest.oval(-0.38, -0.05, 0.3, 0.68, 0.06) + chest.oval(0.38, -0.05, 0.3, 0.68, 0.06)
    lungs *= 1 - chest.oval(0.12, 0.4, random.uniform(0.22, 0.3), 0.28, 0.08)
    body = chest.oval(0, 0.2, 0.9, 1.3) * (chest.tone + 0.08 * chest.texture)
    inside = 0.2 + 0.04 * np.sin(22 * (chest.y - 0.6 * chest.x**2) + random.uniform(0, 6))
    lesions = []
    diseased_lungs = [] if label == "normal" else [-1, 1]
    for side in diseased_lungs:
        # COVID is drawn as round, even patches; other pneumonia as larger, mottled ones.
        radius = random.uniform(0.13, 0.17) if label == "covid" else random.uniform(0.26, 0.32)
        patch, lesion = chest.lesion(side * random.uniform(0.38, 0.46), random.uniform(-0.35, 0.2), radius)
        inside = inside + patch * (0.45 if label == "covid" else 0.2 + 0.22 * chest.noise(0.012))
        lesions.append(lesion)
    return body * (1 - lungs) + inside * lungs, lesions


_Draw = Callable[[_Chest, str], tuple[np.ndarray, list[Lesion]]]


def write_ct_phantoms(
    folder: Path,
    *,
    patients: int = 30,
    slices: int = 4,
    classes: Sequence[str] = ("covid", "non_covid"),
    size: int = 96,
    seed: int = 0,
) -> Path:
    """Write synthetic CT slices as `class/patient/slice.png`, and their lesions' places as `lesions.csv`.

    Args:
        folder: Where to write. Images that already exist there are kept.
        patients: How many patients each class has.
        slices: How many slices each patient has.
        classes: The names of the classes. Only `covid` has lesions.
        size: The images' width and height in pixels.
        seed: Another seed draws other patients.

    Returns:
        The folder.
    """
    return _write(folder, _draw_all(_ct_slice, classes, patients, slices, size, seed))


def write_scan_phantoms(
    folder: Path, *, patients: int = 60, slices: tuple[int, int] = (40, 80), size: int = 64, seed: int = 0
) -> Path:
    """Write synthetic CT volumes in Hounsfield units as `class/patient.nii.gz`.

    The classes are `covid` and `non_covid`. A COVID scan's lesions span a tenth of its slices, which `lesions.csv`
    lists.

    Args:
        folder: Where to write.
        patients: How many patients each class has.
        slices: The range from which each scan's number of slices is drawn, without its upper end.
        size: The slices' width and height in pixels.
        seed: Another seed draws other patients.

    Returns:
        The folder.
    """
    import SimpleITK

    random, rows = np.random.default_rng(seed), []
    for patient in range(2 * patients):
        label, chest, count = ("covid", "non_covid")[patient % 2], _Chest(random, size), random.integers(*slices)
        path, span = f"{label}/phantom-{seed}-{patient:03}.nii.gz", max(1, round(count / 10))
        first = random.integers(count - span + 1) if label == "covid" else count
        volume = np.stack([_ct_slice(chest, label if first <= n < first + span else "")[0] for n in range(count)])
        hounsfield = (volume + random.normal(0, 0.01, volume.shape) - 0.5) * 1500 - 600  # as the lung window shows it
        (folder / label).mkdir(parents=True, exist_ok=True)
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(hounsfield.astype(np.int16)), folder / path)
        if label == "covid":
            rows.append([path, first, first + span - 1])
    (folder / SYNTHETIC_MARKER).write_text(_MARKER_TEXT)
    with (folder / LESIONS_FILE).open("w", newline="") as file:
        csv.writer(file).writerows([["path", "first_slice", "last_slice"], *rows])
    return folder


def write_xray_phantoms(
    folder: Path,
    *,
    patients: int = 60,
    classes: Sequence[str] = ("covid", "normal", "viral_pneumonia"),
    size: int = 96,
    seed: int = 0,
) -> Path:
    """Write one synthetic X-ray for each patient, and return `folder`.

    The arguments and the layout are those of `write_ct_phantoms`. Every class but `normal` has lesions.
    """
    return _write(folder, _draw_all(_xray, classes, patients, 1, size, seed))


def _draw_all(
    draw: _Draw, classes: Sequence[str], patients: int, slices: int, size: int, seed: int
) -> Iterator[tuple[str, np.ndarray, list[Lesion]]]:
    random = np.random.default_rng(seed)
    name = f"phantom-{seed}" if seed else "phantom"  # another seed draws other patients
    for patient in range(patients * len(classes)):
        label, chest = classes[patient % len(classes)], _Chest(random, size)
        for number in range(slices):
            pixels, lesions = draw(chest, label)
            yield f"{label}/{name}-{patient:03}/{number}.png", pixels + random.normal(0, 0.01, pixels.shape), lesions


def _write(folder: Path, images: Iterator[tuple[str, np.ndarray, list[Lesion]]]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / SYNTHETIC_MARKER).write_text(_MARKER_TEXT)
    with (folder / LESIONS_FILE).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["path", *Lesion._fields])
        for path, pixels, lesions in images:
            image = Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8))
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            if not (folder / path).exists():
                image.save(folder / path, compress_level=0)  # compressed, a file's size would reveal its class
            table.writerows([path, *np.round(lesion, 4)] for lesion in lesions)
    return folder
