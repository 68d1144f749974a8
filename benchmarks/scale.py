"""Time and peak memory of the cache, the search for copies, the split and the audit on many phantoms.

python -m benchmarks.scale 20000 200000 [--tasks search]
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.copies import CHANGES
from benchmarks.memory import peak_gb
from chestlab.datamodules.duplicates.search import duplicate_sets
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.phantoms import write_ct_phantoms, write_xray_phantoms
from chestlab.datamodules.splits.settings import SplitSettings
from chestlab.datamodules.splits.splitting import make_split
from chestlab.experiments.reporting.audit import PREVIEW, write_audit

TASKS = ["search", "split", "audit"]


def generate(folder: Path, count: int) -> None:
    """As many X-ray as CT phantoms, one to a patient. A tenth of all images are altered copies of others."""
    patients = count * 9 // 40
    write_xray_phantoms(folder, patients=patients, classes=["covid", "normal"], size=64)
    write_ct_phantoms(folder, patients=patients, slices=1, classes=["covid", "normal"], size=64, seed=1)
    random, originals = np.random.default_rng(0), sorted(folder.glob("*/*/0.png"))
    for number, chosen in enumerate(random.permutation(len(originals))[: count - len(originals)]):
        original, change = originals[chosen], number % len(CHANGES)
        [*CHANGES.values()][change](Image.open(original), random).save(original.with_name(f"copy-{change}.jpg"))


def _score(images: ImageSet, sets: np.ndarray) -> dict[str, object]:
    paths = images.rows["path"]
    rows = pd.DataFrame({"set": sets, "patient": paths.str.rsplit("/", n=1).str[0]})
    found = rows.groupby("patient")["set"].transform("nunique") == 1
    by_kind = found.groupby(paths.str.extract(r"copy-(\d+)")[0]).mean().rename(lambda n: [*CHANGES][int(n)])
    return {
        "recall": round(by_kind.mean(), 3),
        "recall_by_kind": by_kind.round(3).to_dict(),
        "false_joins": int((rows.groupby("set")["patient"].nunique() - 1).sum()),
        "largest_set": int(np.bincount(sets).max()),
    }


def measure(task: str, data: Path) -> dict[str, object]:
    """Split and audit include the search, and listing and hashing the files, but find them decoded."""
    images = load_images(find_samples(data), PREVIEW) if task == "search" else None
    started, cpu_started = time.perf_counter(), time.process_time()
    if images:
        sets = duplicate_sets(images.thumbnails)
    elif task == "audit":
        with contextlib.redirect_stdout(io.StringIO()):
            write_audit(data, data.parent / "audit")
    else:
        loaded = load_images(find_samples(data), PREVIEW)
        if task == "split":
            make_split(loaded, SplitSettings(), seed=0)
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(time.process_time() - cpu_started, 1),
        "peak_gb": round(peak_gb(), 2),
    } | (_score(images, sets) if images else {})


def main(sizes: list[int], tasks: list[str]) -> None:
    for count in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["CHESTLAB_CACHE"] = f"{scratch}/cache"
            data = Path(scratch, "data")
            generate(data, count)
            for task in ["cache", *tasks]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                    result = fresh_process.submit(measure, task, data).result()
                print(json.dumps({"images": count, "task": task, **result}, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS, help="what to measure after the cache")
    main(**vars(parser.parse_args()))
