"""How many altered copies the search finds in the real sets, and what else it joins there.

python -m benchmarks.copies DATA [--sheets FOLDER]
"""

import argparse
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps
from scipy.ndimage import map_coordinates

from chestlab.datamodules.duplicates.search import duplicate_sets, join
from chestlab.datamodules.layouts import find_samples

XRAYS = {
    "radiography": "*/*/*.png",
    "nih": "images/*",
    "tuberculosis": "images/*",
    "covid-qu-ex": "*/*/images/*",
}
SLICES = {
    "covid-ct": "Images-processed/*/*",
    "luna-slices": "*",
    "ct-lungs": "images/*/*",
    "sarscov2-ct": "*/*",
}
TUNED_ON = ("radiography", "covid-ct", "luna-slices")

Change = Callable[[Image.Image, np.random.Generator], Image.Image]


def thumbnail(image: Image.Image) -> np.ndarray:
    return np.rint(image.convert("F").resize((32, 32), Image.Resampling.BILINEAR)).astype(np.uint8)


def _recompress(image: Image.Image, quality: int) -> Image.Image:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=quality)
    return Image.open(stream)


def _clahe(image: Image.Image, random: np.random.Generator, tiles: int = 8) -> Image.Image:
    """Equalise each tile with a clipped histogram, and blend the tiles' curves."""
    pixels, limit = np.asarray(image), random.uniform(2, 4) / 256
    rows, columns = ((np.arange(length) + 0.5) * tiles / length for length in pixels.shape)
    tile = rows.astype(int)[:, None] * tiles + columns.astype(int)
    counts = np.bincount((tile * 256 + pixels).ravel(), minlength=tiles * tiles * 256).reshape(tiles, tiles, 256)
    shares = (counts / counts.sum(axis=2, keepdims=True)).clip(max=limit)
    curves = 255 * (shares + (1 - shares.sum(axis=2, keepdims=True)) / 256).cumsum(axis=2)
    places = np.broadcast_arrays(rows[:, None] - 0.5, columns - 0.5, pixels)
    return Image.fromarray(np.rint(map_coordinates(curves, places, order=1, mode="nearest")).astype(np.uint8))


def _trim(image: Image.Image, shares: np.ndarray) -> Image.Image:
    return ImageOps.crop(image, tuple(round(cut) for cut in shares * np.tile(image.size, 2)))


def _pad(image: Image.Image, random: np.random.Generator, fill: int) -> Image.Image:
    axes = [(1, 0), (0, 1), (1, 1)][random.integers(3)]
    bars = random.uniform(0.03, 0.2) * np.tile(np.multiply(axes, image.size), 2)
    return ImageOps.expand(image, tuple(round(bar) for bar in bars), fill)


def _turn(image: Image.Image, random: np.random.Generator, least: int, most: int, expand: bool = False) -> Image.Image:
    return image.rotate(random.choice([-1, 1]) * random.uniform(least, most), Image.Resampling.BILINEAR, expand)


CHANGES: dict[str, Change] = {
    "rescaled": lambda image, random: image.resize(tuple(random.integers(96, 400, 2).tolist())),
    "recompressed": lambda image, random: _recompress(image, int(random.integers(20, 60))),
    "brightened": lambda image, random: ImageEnhance.Brightness(image).enhance(random.uniform(0.7, 1.3)),
    "equalised": lambda image, _: ImageOps.equalize(image),
    "CLAHE": _clahe,
    "gamma": lambda image, random: image.point((255 * np.linspace(0, 1, 256) ** 2 ** random.uniform(-1, 1)).round()),
    "trimmed on one side": lambda image, random: _trim(
        image, np.eye(4)[random.integers(4)] * random.uniform(0.03, 0.1)
    ),
    "trimmed all round": lambda image, random: _trim(image, np.full(4, random.uniform(0.03, 0.1))),
    "trimmed unevenly": lambda image, random: _trim(image, random.uniform(0, 0.1, 4)),
    "padded black": lambda image, random: _pad(image, random, 0),
    "padded white": lambda image, random: _pad(image, random, 255),
    "padded grey": lambda image, random: _pad(image, random, 128),
    "mirrored": lambda image, _: ImageOps.mirror(image),
    "turned to 10°": lambda image, random: _turn(image, random, 2, 10),
    "turned to 15°": lambda image, random: _turn(image, random, 10, 15),
    "turned in a larger frame": lambda image, random: _turn(image, random, 2, 10, expand=True),
}
# "a + b" is one copy with both changes. "a / b" is two copies, without their original.
KINDS = [
    *CHANGES,
    "mirrored + turned to 10°",
    "equalised + trimmed on one side",
    "trimmed all round + padded black",
    "turned to 10° + trimmed unevenly + gamma",
    "equalised / padded black",
    "trimmed on one side / trimmed on one side",
    "turned to 10° / turned to 10°",
    "mirrored + trimmed all round / turned to 10°",
]


def altered_pair(image: Image.Image, kind: str, random: np.random.Generator) -> np.ndarray:
    """Two thumbnails of `image`. What was altered is also saved as a JPEG."""
    pair = [] if " / " in kind else [image]
    for changes in kind.split(" / "):
        copy = image
        for change in changes.split(" + "):
            copy = CHANGES[change](copy, random)
        pair.append(_recompress(copy, 75))
    return np.stack([thumbnail(one) for one in pair])


def read_set(data: Path, name: str) -> tuple[list[Path], list[Image.Image]]:
    files = sorted((data / name).glob((XRAYS | SLICES)[name]))
    return files, [Image.open(file).convert("L") for file in files]


def _patients(data: Path, name: str, files: list[Path]) -> list[str]:
    """Each file's patient or scan; where the set names none, the file itself."""
    if name == "covid-ct":
        table = find_samples(data / name)
        known = {Path(sample.path).name: sample.patient for sample in table.samples}
        return [known[file.name] for file in files]
    rules = {
        "nih": lambda file: file.name.split("_")[0],
        "luna-slices": lambda file: file.name.split("_")[0],
        "ct-lungs": lambda file: file.parent.name,
    }
    return [rules.get(name, str)(file) for file in files]


def plant_copies(images: list[Image.Image], kinds: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Make each image a pair of one kind, and search all at once. Gives which were found, and the sets (n, 2)."""
    random = np.random.default_rng(0)
    drawn = random.permutation(np.resize(kinds, len(images)))
    pairs = [altered_pair(image, kind, random) for image, kind in zip(images, drawn, strict=True)]
    sets = duplicate_sets(np.concatenate(pairs)).reshape(-1, 2)
    return pd.DataFrame({"kind": drawn, "found": sets[:, 0] == sets[:, 1]}), sets


def _joins_across(sets: np.ndarray, owners: np.ndarray) -> int:
    """How many fewer groups there are once the owners that share a set are merged."""
    leaders = np.unique(sets, return_index=True)[1]
    return len(set(owners)) - len(set(join(owners, np.arange(len(sets)), leaders[sets])))


def _write_sheet(path: Path, images: list[Image.Image], sets: np.ndarray, patients: np.ndarray) -> None:
    """Side by side, the first and last picture of each set that spans patients."""
    spanning = [members for one in np.unique(sets) if np.ptp(patients[members := np.flatnonzero(sets == one)])]
    sheet = Image.new("L", (4 * 400, 200 * (len(spanning) // 4 + 1)), 128)
    for number, members in enumerate(spanning):
        last_stranger = members[patients[members] != patients[members[0]]][-1]
        for side, member in enumerate((members[0], last_stranger)):
            sheet.paste(images[member].resize((192, 192)), (number % 4 * 400 + side * 192, number // 4 * 200))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def main(data: Path, sheets: Path | None) -> None:
    joins, recall = {}, []
    for name in XRAYS | SLICES:
        files, images = read_set(data, name)
        patients = np.unique(_patients(data, name, files), return_inverse=True)[1]
        sets = duplicate_sets(np.stack([thumbnail(image) for image in images]))
        planted, planted_sets = plant_copies(images, KINDS)
        groups = join(patients, np.arange(len(sets)), np.unique(sets, return_index=True)[1][sets])
        joins[name] = {
            "images": len(sets),
            "joins": len(sets) - len(set(sets)),
            "largest set": np.bincount(sets).max(),
            "across patients": _joins_across(sets, patients),
            "more once planted": _joins_across(planted_sets.ravel(), groups.repeat(2)),
        }
        column = ("X-ray" if name in XRAYS else "CT") + (", tuned on" if name in TUNED_ON else ", held out")
        recall.append(planted.assign(column=column))
        if sheets:
            _write_sheet(sheets / f"{name}.png", images, sets, patients)
    found = pd.concat(recall).pivot_table("found", "kind", "column", ["mean", "count"]).loc[KINDS]
    print((100 * found["mean"]).round(1).to_string(), found["count"].agg(["min", "max"]), sep="\n\n")
    print(pd.DataFrame(joins).T.to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public sets")
    parser.add_argument("--sheets", type=Path, help="a folder for pictures of the joins across patients")
    main(**vars(parser.parse_args()))
