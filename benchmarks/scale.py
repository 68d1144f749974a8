"""Time and peak memory of cache, split and audit on many small generated images.

python -m benchmarks.scale 21000 200000
"""

import contextlib
import io
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from benchmarks.memory import peak_gb
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.splits import SplitSettings, make_split
from chestlab.experiments.pages.audit import PREVIEW, write_audit


def generate(folder: Path, count: int) -> None:
    """Three classes of 32-pixel textures, ten to a patient."""
    random = np.random.default_rng(0)
    for patient in range(count // 10):
        textures = gaussian_filter(random.normal(size=(10, 32, 32)), (0, 1.5, 1.5))
        place = folder / "abc"[patient % 3] / str(patient)
        place.mkdir(parents=True)
        for number, texture in enumerate(textures):
            Image.fromarray((128 + 200 * texture).clip(0, 255).astype(np.uint8)).save(place / f"{number}.png")


def measure(task: str, data: Path, preprocessing: Preprocessing) -> dict[str, float]:
    """Split and audit include listing and hashing the files, but find them decoded."""
    started = time.perf_counter()
    if task == "audit":
        with contextlib.redirect_stdout(io.StringIO()):
            write_audit(data, data.parent / "audit")
    else:
        images = load_images(find_samples(data), preprocessing)
        if task == "split":
            make_split(images, SplitSettings(), seed=0)
    return {"seconds": round(time.perf_counter() - started, 1), "peak_gb": round(peak_gb(), 2)}


def main(sizes: list[int]) -> None:
    for count in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CHESTLAB_CACHE"] = f"{scratch}/cache"
            data = Path(scratch, "data")
            generate(data, count)
            for task in ("cache", "split", "audit"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                    result = fresh_process.submit(measure, task, data, PREVIEW).result()
                print(json.dumps({"images": count, "task": task, **result}), flush=True)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [21_000, 200_000])
