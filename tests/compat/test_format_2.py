"""The run that chestlab 0.2.0 stored in format2/."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from chestlab import Predictor
from tests.compat.test_format_1 import contents, resume
from tests.support.running import smoke, succeed

IMAGES = "../format1/images"


@pytest.fixture
def run(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent, tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy/format2")
    return Path("run")


def test_it_predicts_its_stored_answers(run):
    pd.testing.assert_frame_equal(Predictor(run).predict(IMAGES), pd.read_csv("expected.csv"), atol=1e-4)


def test_it_resumes_unchanged_and_lends_its_stages(run):
    before = contents(run)
    assert succeed(*resume(run)).count("already done\n") == 2
    assert contents(run) == before
    words = smoke("probe", IMAGES, "again", "--reuse", run, "--data.trim_margins", "false")
    assert succeed(*words).count("reused from") == 2
    assert "+0.0" in succeed("compare", run, "again")
