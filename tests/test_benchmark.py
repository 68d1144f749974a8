"""The benchmark's own code. Nothing here asserts a speed."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.bench import PARITY_TOLERANCE, bolts_parity, ratios
from benchmarks.processes import ROOT
from benchmarks.workload import Workload


def result(rate):
    return {"rounds": [{}], "median": {"images_per_second": rate}} if rate else {"rounds": [], "failed": "..."}


def test_a_ratio_is_against_the_fastest_peer_that_ran():
    elm = {"ours": result(12), "pyrcn": result(None), "hpelm": result(4), "hpelm_single": result(8)}
    moco = {"ours": result(10), "bolts": result(None), "lightly": result(5)}
    assert ratios({"elm": elm, "moco": moco}) == {"elm_vs_peer": 1.5, "moco_vs_bolts": None, "moco_vs_lightly": 2}


def test_peak_memory_is_the_process_own_and_not_its_parents():
    code = "from benchmarks.memory import peak_gb; b'1' * 100_000_000; print(peak_gb())"
    assert 0.1 < float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < 0.2


@pytest.mark.slow
def test_a_moco_step_equals_lightning_bolts_and_its_checkpoint_loads(ct, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workload = Workload(str(ct), str(tmp_path), "cpu", "32-true", cores=1, image_size=64, batch_size=8, steps=1)
    differences = bolts_parity(workload, Path("peers"))
    assert differences.keys() == {f"{name}_difference" for name in ("loss", "queue", "pointer", "stem")}
    assert max(differences.values()) <= PARITY_TOLERANCE
