"""What the hashes in a shared model's record recognise, and how much of an image they give away.

python -m benchmarks.image_hashes FOLDER [FOLDER ...] [--figure FILE.png]
"""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.linear_model import RidgeCV

from chestlab.datamodules.duplicates.hashes import have_hash_among, image_hashes

ALTERED = 200


def as_jpeg(image: Image.Image) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=40)
    return Image.open(buffer)


def cropped(image: Image.Image, share: float) -> Image.Image:
    x, y = (round(share * side) for side in image.size)
    return image.crop((x, y, image.width - x, image.height - y))


CHANGES = {
    "the same": lambda image: image,
    "55% of the size": lambda image: image.resize([round(0.55 * side) for side in image.size]),
    "JPEG at 40": as_jpeg,
    "gamma 1.4": lambda image: image.point(lambda grey: 255 * (grey / 255) ** 1.4),
    "5% cut from each edge": lambda image: cropped(image, 0.05),
}


def thumbnails_of(images: list[Image.Image]) -> np.ndarray:
    return np.array([image.resize((32, 32), Image.Resampling.BILINEAR) for image in images])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--figure", type=Path, help="draw some thumbnails above what their hashes give back")
    arguments, strips = parser.parse_args(), []
    for folder in arguments.folders:
        files = sorted(file for file in folder.rglob("*") if file.suffix in (".png", ".jpg", ".jpeg"))
        images = [Image.open(files[place]).convert("L") for place in np.random.default_rng(0).permutation(len(files))]
        thumbnails, half = thumbnails_of(images), len(images) // 2
        hashes = image_hashes(thumbnails)
        figures = {
            name: have_hash_among(thumbnails_of(list(map(change, images[:ALTERED]))), hashes[:half]).mean()
            for name, change in CHANGES.items()
        }
        figures["other images"] = have_hash_among(thumbnails[half:], hashes[:half]).mean()
        # Someone with the other half of the set learns to turn hashes back into thumbnails.
        bits, pixels = np.unpackbits(hashes, axis=1), thumbnails.reshape(len(images), -1).astype(float)
        guess = RidgeCV(np.logspace(0, 4, 9)).fit(bits[half:], pixels[half:]).predict(bits[:half])
        spread = ((pixels[:half] - pixels[half:].mean(axis=0)) ** 2).sum()
        figures["variance recovered"] = 1 - ((pixels[:half] - guess) ** 2).sum() / spread
        print(folder, len(images), {name: f"{value:.1%}" for name, value in figures.items()})
        strips += [np.hstack(rows[:12].reshape(-1, 32, 32)) for rows in (pixels, guess)]
    if arguments.figure:
        Image.fromarray(np.vstack(strips).clip(0, 255).astype(np.uint8).repeat(3, 0).repeat(3, 1)).save(
            arguments.figure
        )


if __name__ == "__main__":
    main()
