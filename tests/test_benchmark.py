"""The benchmark's own code. Nothing here asserts a speed."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.bench import PARITY_TOLERANCE, bolts_parity, paired_ratio, ratios
from benchmarks.processes import ROOT
from benchmarks.workload import Workload


def result(*rates):
    return {"rounds": [{"images_per_second": rate} for rate in rates]}


def test_a_ratio_pairs_the_rounds_so_a_drift_that_hits_all_contenders_does_not_widen_it():
    found = ratios({"moco": {"ours": result(10, 20, 40), "bolts": result(), "lightly": result(5, 10, 20)}})
    assert found == {
        "moco_vs_bolts": None,
        "moco_vs_lightly": pytest.approx({"ratio": 2, "low": 2, "high": 2, "rounds": 3}),
    }
    assert paired_ratio([3, 4], [2]) == pytest.approx({"ratio": 1.5, "low": None, "high": None, "rounds": 1})


def test_the_interval_of_a_ratio_holds_the_true_one_19_times_in_20():
    rounds = np.exp(np.random.default_rng(0).normal(0, 0.1, (1000, 2, 6)))
    found = [paired_ratio(1.1 * ours, theirs) for ours, theirs in rounds]
    assert np.mean([one["low"] < 1.1 < one["high"] for one in found]) == pytest.approx(0.95, abs=0.02)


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
