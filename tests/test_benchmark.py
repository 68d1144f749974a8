"""The benchmark's own code. Nothing here asserts a speed."""

from pathlib import Path

import pytest

from benchmarks.bench import PARITY_TOLERANCE, bolts_parity, ratios
from benchmarks.workload import Workload


def result(rate):
    return {"rounds": [{}], "median": {"images_per_second": rate}} if rate else {"rounds": [], "failed": "..."}


def test_a_ratio_is_against_the_fastest_peer_that_ran():
    elm = {"ours": result(12), "pyrcn": result(None), "hpelm": result(4), "hpelm_single": result(8)}
    moco = {"ours": result(10), "bolts": result(None), "lightly": result(5)}
    assert ratios({"elm": elm, "moco": moco}) == {"elm_vs_peer": 1.5, "moco_vs_bolts": None, "moco_vs_lightly": 2}


@pytest.mark.slow
def test_a_moco_step_equals_lightning_bolts_and_its_checkpoint_loads(ct, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workload = Workload(str(ct), str(tmp_path), "cpu", "32-true", cores=1, image_size=64, batch_size=8, steps=1)
    differences = bolts_parity(workload, Path("peers"))
    assert differences.keys() == {f"{name}_difference" for name in ("loss", "queue", "pointer", "stem")}
    assert max(differences.values()) <= PARITY_TOLERANCE
