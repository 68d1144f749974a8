"""The runs that chestlab 0.3.0 stored in format3/*.tar.xz. format3/make.py says how."""

import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from chestlab.lightning_modules import Classifier
from tests.compat.format3.commands import PREDICTED_ON, RUNS, WITH_TRANSFORMERS
from tests.compat.test_format_1 import contents, resume
from tests.lightning_modules.training import changed, plain_trainer, small_batches, snapshot
from tests.support.running import succeed

STORED = Path(__file__).with_name("format3")
COMMANDS = RUNS | WITH_TRANSFORMERS


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format3")
    for archive in STORED.glob("*.tar.xz"):
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def _in_a_copy(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "copy"))


def assert_predicts_as_stored(name, except_for=(), atol=1e-4):
    succeed("predict", name, PREDICTED_ON[name], "--out", "now.csv")
    then = pd.read_csv(f"expected/{name}.csv").drop(columns=list(except_for))
    pd.testing.assert_frame_equal(pd.read_csv("now.csv")[then.columns], then, atol=atol)


@pytest.mark.parametrize("name", PREDICTED_ON)
def test_it_predicts_its_stored_answers(name):
    assert_predicts_as_stored(name)


@pytest.mark.parametrize("source", ["config.yaml", "command"])
@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes_without_training_or_changing_anything(name, source):
    run, before = Path(name), contents(Path(name))
    printed = succeed(*(resume(run) if source == "config.yaml" else [*COMMANDS[name].split(), "--out", run]))
    assert printed.count(": already done") == len(list(run.rglob("done.json"))) > 0
    assert contents(run) == before


@pytest.mark.parametrize(
    "name", ["checkpoint", *(pytest.param(name, marks=pytest.mark.slow) for name in [*RUNS, "blocks"])]
)
def test_its_stages_give_the_same_model_again(name):
    for model in list(Path(name).rglob("model")):
        shutil.rmtree(model)
    assert succeed(*resume(Path(name))).count(": already done") == len(list(Path(name).rglob("done.json")))
    assert_predicts_as_stored(name, except_for=["unfamiliar"], atol=1e-3)  # the new guard is not rounded


def test_the_adapted_model_differs_from_the_one_it_came_from():
    """Otherwise its stored answers would not show a correction that is lost."""
    before, after = (pd.read_csv(f"expected/{one}.csv")["p_effusion"] for one in ("folds", "adapted"))
    assert (before - after).abs().max() > 0.01


@pytest.mark.parametrize(("name", "is_lent"), [("plain", True), ("blocks", False), ("checkpoint", False)])
def test_a_stage_is_lent_only_to_a_run_that_would_compute_the_same(name, is_lent):
    printed = succeed(*COMMANDS[name].split(), "--out", "again", "--reuse", name)
    assert ("reused from" in printed) == is_lent
    succeed("predict", "again", "few", "--out", "now.csv")
    then, now = (pd.read_csv(file)["p_effusion"] for file in (f"expected/{name}.csv", "now.csv"))
    assert ((then - now).abs().max() < 1e-4) == is_lent


def test_a_stage_resumes_from_a_checkpoint_with_the_names_of_an_older_transformers():
    checkpoint = Path("plain/stages/finetune/last.ckpt")
    shutil.rmtree("plain/model")
    checkpoint.with_name("done.json").unlink()
    assert "resuming" in succeed(*resume(Path("plain")))
    assert_predicts_as_stored("plain", except_for=["unfamiliar"])

    module, trainer = Classifier.load_from_checkpoint(checkpoint), plain_trainer(max_epochs=3)
    before = snapshot(module)
    trainer.fit(module, small_batches(Path("few"), batch_size=8), ckpt_path=checkpoint)
    assert trainer.current_epoch == 3
    assert changed(before, snapshot(module))
