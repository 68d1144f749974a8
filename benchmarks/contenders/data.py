"""The work before and beside a network: the search for duplicates, a run's start, and decoding for `predict`."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.workload import INPUT_SIZE, Workload
from chestlab import __version__
from chestlab.datamodules.readers import Preprocessing

_LARGE_FILES, _LARGE_SIDE, _TIMES_EACH = 20, 1024, 10


def make_files(workload: Workload) -> dict[str, float]:
    from benchmarks.scale import generate

    if not Path(workload.scratch, "many").exists():
        generate(Path(workload.scratch, "many"), workload.images)
    return {}


def make_thumbnails(workload: Workload) -> dict[str, float]:
    from benchmarks.copies import thumbnail

    make_files(workload)
    files = sorted(Path(workload.scratch, "many").glob("*/*/*"))
    patients = np.unique([str(file.parent) for file in files], return_inverse=True)[1]
    thumbnails = np.stack([thumbnail(Image.open(file).convert("L")) for file in files])
    np.savez(Path(workload.scratch, "thumbnails.npz"), thumbnails=thumbnails, patients=patients)
    return {}


def search(workload: Workload) -> dict[str, float]:
    """A first search. A patient has one phantom, and perhaps an altered copy of it."""
    if __version__ == "0.3.0":
        from chestlab.datamodules.duplicates import duplicate_sets
    else:
        from chestlab.datamodules.duplicates.search import duplicate_sets

    thumbnails, patients = np.load(Path(workload.scratch, "thumbnails.npz")).values()
    started = workload.now()
    sets = duplicate_sets(thumbnails)
    seconds, parts = workload.now() - started, len(set(zip(sets, patients, strict=True)))
    found = {"duplicates_found": len(sets) - parts, "false_joins": parts - len(set(sets))}
    return {"images_per_second": len(sets) / seconds, "seconds": seconds} | found


def starts(workload: Workload) -> dict[str, float]:
    """From the files to the split: with an empty cache, again, and once a hundredth of the patients is new."""
    from chestlab.datamodules.layouts import find_samples
    from chestlab.datamodules.snapshot import Snapshot
    from chestlab.datamodules.splits.settings import SplitSettings
    from chestlab.datamodules.splits.splitting import make_split

    data, seconds = Path(workload.scratch, "many"), {}
    with tempfile.TemporaryDirectory(dir=workload.scratch) as scratch:
        cache, later = Path(scratch, "cache"), sorted(data.glob("*/*"))[::100]
        held_back = [shutil.move(folder, Path(scratch, str(number))) for number, folder in enumerate(later)]
        for name in ("first", "second", "grown"):
            if name == "grown":
                list(map(shutil.move, held_back, later))
            started, snapshot = workload.now(), Snapshot()
            table = snapshot.table("data", lambda: find_samples(data), cache, masks=True)
            images = snapshot.images(table, Preprocessing(image_size=INPUT_SIZE), "auto", cache)
            make_split(images, SplitSettings(), 0, snapshot.groups(images))
            seconds[name] = workload.now() - started
    shares = {f"{name}_share": seconds[name] / seconds["first"] for name in ("second", "grown")}
    return {"images_per_second": len(images) / seconds["first"], "first_seconds": seconds["first"]} | shares


def make_large_files(workload: Workload) -> dict[str, float]:
    """Enlarged images with a film's grain, without which a PNG would be several times too small."""
    (folder := Path(workload.scratch, "large")).mkdir()
    random = np.random.default_rng(0)
    for number, file in enumerate(sorted(Path(workload.data).rglob("*.*g"))[:_LARGE_FILES]):
        large = Image.open(file).convert("L").resize((_LARGE_SIDE, _LARGE_SIDE), Image.Resampling.BICUBIC)
        Image.fromarray(random.normal(np.asarray(large), 1.5).clip(0, 255).astype(np.uint8)).save(
            folder / f"{number}.png"
        )
    return {}


def decoding(workload: Workload) -> dict[str, float]:
    """From PNG files of 1024 pixels to a model's input, with each version's default preprocessing."""
    if __version__ == "0.3.0":
        from chestlab.experiments.inference.inputs import read_inputs
    else:
        from chestlab.experiments.predict.inputs import read_inputs

    files = sorted(Path(workload.scratch, "large").iterdir()) * _TIMES_EACH
    started = workload.now()
    count = sum(1 for _ in read_inputs(files, Preprocessing(image_size=INPUT_SIZE), print, []))
    return {"images_per_second": count / (workload.now() - started)}
