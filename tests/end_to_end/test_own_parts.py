import subprocess
import sys

import numpy as np
import pytest
import yaml

from chestlab.experiments.config.recipes import dump_config, load_config
from chestlab.experiments.config.stage import known_kinds
from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.lightning_modules import create_backbone

PARTS = """
from typing import Literal
from torch import nn
from chestlab.experiments.stages.stage import Stage

class Byol(Stage):
    kind: Literal["byol"]
    momentum: float = 0.9

class Net(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 5, 3)
"""


@pytest.fixture
def own_parts(tmp_path, monkeypatch):
    (tmp_path / "own_parts.py").write_text(PARTS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("chestlab.experiments.config.stage._KINDS", dict(known_kinds()))
    yield
    del sys.modules["own_parts"]


@pytest.mark.filterwarnings("error")
def test_a_stage_with_a_kind_of_its_own_is_named_by_its_path_and_keeps_it(own_parts):
    config = load_config("finetune", {"stages": {"first": {"kind": "own_parts.Byol", "momentum": 0.5}}})
    assert type(config.stages["first"]).__name__ == "Byol"
    assert yaml.safe_load(dump_config(config))["stages"]["first"] == {"kind": "own_parts.Byol", "momentum": 0.5}


@pytest.mark.parametrize("name", ["own_parts.Net", "own_parts:Net"])
def test_a_backbone_is_named_with_a_dot_or_a_colon(own_parts, name):
    assert create_backbone(name, image_size=32).num_features == 5


def test_findings_are_pooled_by_patient():
    label = np.array([[1, 0], [0, -1], [0, 0]])
    probability = np.array([[0.9, 0.6], [0.3, 0.2], [0.1, 0.7]])
    each = FindingPredictions(
        ["a", "b"], None, label, (probability > 0.5).astype(int), probability, np.array([0, 0, 1])
    )
    pooled = each.pooled("group")
    assert (pooled.label.tolist(), pooled.predicted.tolist()) == ([[1, -1], [0, 0]], [[1, 0], [0, 1]])
    np.testing.assert_allclose(pooled.probability, [[0.6, 0.4], [0.1, 0.7]])


@pytest.mark.slow
def test_a_prediction_does_not_import_lightning(small_run, ct):
    code = (
        "import sys, chestlab; chestlab.Predictor(sys.argv[1]).predict(sys.argv[2]);"
        "print('imported:', *{'pytorch_lightning', 'torchmetrics'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, small_run, ct], text=True).endswith("imported:\n")
