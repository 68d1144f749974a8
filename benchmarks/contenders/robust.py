"""`robust` as a user meets it: whole commands with their imports, and an empty cache."""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workload import Workload
from chestlab import __version__


def folds(workload: Workload) -> dict[str, float]:
    shutil.rmtree(out := _run_folder(workload), ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=workload.scratch) as scratch:
        lungs = ["--mask-data", _for_both_versions(workload, scratch)] if workload.segmenter else ["--lungs", "off"]
        words = ["run", "robust", "--data", workload.data, "--folds", 5, "--out", out, *lungs]
        return _timed(workload, "chestlab", *words, "--data.cache", Path(scratch, "cache"))


def predicting(workload: Workload) -> dict[str, float]:
    if not _run_folder(workload).exists():
        folds(workload)
    with tempfile.TemporaryDirectory(dir=workload.scratch) as scratch:
        words = ["predict", _run_folder(workload), workload.data, "--out", Path(scratch, "predictions.csv")]
        return _timed(workload, "chestlab", *words)


def plain_folds(workload: Workload) -> dict[str, float]:
    return _timed(workload, "benchmarks.plain_script", "fit", workload.data, Path(workload.scratch, "plain.joblib"))


def plain_predicting(workload: Workload) -> dict[str, float]:
    if not (model := Path(workload.scratch, "plain.joblib")).exists():
        plain_folds(workload)
    return _timed(workload, "benchmarks.plain_script", "predict", workload.data, model)


def _run_folder(workload: Workload) -> Path:
    return Path(workload.scratch, f"robust-{__version__}")


def _for_both_versions(workload: Workload, scratch: str) -> Path:
    """A copy of the segmenter in format 3, which differs only in not trimming margins."""
    model = shutil.copytree(Path(workload.segmenter, "model"), Path(scratch, "segmenter/model"))
    card = json.loads((model / "model.json").read_text())
    card["preprocessing"].pop("trim_margins", None)
    (model / "model.json").write_text(json.dumps(card | {"format": 3}))
    return model.parent


def _timed(workload: Workload, module: str, *words: object) -> dict[str, float]:
    def now() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) if workload.on_one_core else time.perf_counter()

    started = now()
    subprocess.run([sys.executable, "-m", module, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    seconds = now() - started
    count = len(list(Path(workload.data).rglob("*.*g")))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9  # also of a fit that came first
    return {"images_per_second": count / seconds, "seconds": seconds, "peak_gb": peak}
