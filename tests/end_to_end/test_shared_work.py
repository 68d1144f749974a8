"""What the folds of a run have in common is computed once."""

import pytest

from chestlab.experiments.evaluation import evidence
from chestlab.experiments.stages import weights
from tests.support.chests import write_xrays
from tests.support.running import read_json, smoke, succeed


@pytest.mark.slow
def test_folds_load_a_frozen_network_once_and_the_ensemble_reuses_their_maps(tmp_path, monkeypatch):
    loads, maps, load, measure = [], [], weights._first_network, evidence._measure
    monkeypatch.setattr(weights, "_first_network", lambda *given, **more: loads.append(given) or load(*given, **more))
    monkeypatch.setattr(evidence, "_measure", lambda *given: maps.append(1) or measure(*given))
    succeed(*smoke("probe", write_xrays(tmp_path / "films", 12), tmp_path / "run", "--folds", 2))
    assert len(loads) == 2 + 1  # each fold checks it before the run begins
    assert len(maps) == read_json(tmp_path / "run/metrics.json")["lesions"]["n"] * 2 == 24
