"""What the folds of a run have in common is computed once."""

import pytest

from chestlab.experiments.model import kept_maps
from chestlab.experiments.stages import weights
from chestlab.lightning_modules import Network
from tests.support.chests import write_xrays
from tests.support.running import read_json, smoke, succeed


@pytest.mark.slow
def test_folds_load_a_frozen_network_once_and_run_it_once_on_each_image(tmp_path, monkeypatch):
    loads, counts, load, compute = [], [], weights._first_network, Network.feature_maps
    monkeypatch.setattr(weights, "_first_network", lambda *given, **more: loads.append(given) or load(*given, **more))
    monkeypatch.setattr(Network, "feature_maps", lambda own, images: counts.append(len(images)) or compute(own, images))
    films = write_xrays(tmp_path / "films", 12)
    succeed(*smoke("probe", films, tmp_path / "run", "--folds", 2))
    results = read_json(tmp_path / "run/metrics.json")
    assert len(loads) == 2 + 1  # each fold checks it before the run begins
    assert sum(counts) == results["test"]["n"] == results["lesions"]["n"] * 2 == 24

    monkeypatch.setattr(kept_maps, "_MOST_BYTES", 0)
    succeed(*smoke("probe", films, tmp_path / "afresh", "--folds", 2))
    assert sum(counts) > 3 * 24
    afresh = read_json(tmp_path / "afresh/metrics.json")
    assert afresh["attention"]["in_lungs"] == pytest.approx(results["attention"]["in_lungs"], abs=1e-5)
    assert afresh["lesions"]["peak_in_lesion"] == results["lesions"]["peak_in_lesion"]
