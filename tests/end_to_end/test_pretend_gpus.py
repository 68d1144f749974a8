"""Every recipe, and prediction, under the rules of a GPU."""

import pandas as pd
import pytest
import torch

from chestlab import Predictor
from chestlab.experiments.config.documents import shipped
from chestlab.lightning_modules.networks.view import View
from tests.support.chests import write_sets_with_own_labels, write_xrays
from tests.support.pretend_gpu import pretend_apple_gpu, pretend_gpus
from tests.support.running import smoke, succeed

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the tests marked `device` use the real GPU")

FLOAT32 = ["--hardware.precision", 32]  # most CPUs emulate bfloat16 slowly
SHORT_SEGMENTER = ["--stages.lungs.epochs", 1]


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    return write_xrays(tmp_path_factory.mktemp("films"), 20)


def predictions(run, data, out, *options):
    succeed("predict", run, data, "--out", out, *options)
    return pd.read_csv(out).filter(regex="^p_")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", shipped("recipe"))
def test_a_recipe_runs_on_a_gpu_and_predicts_there_as_on_a_cpu(recipe, ct, xray, films, tmp_path):
    data, options = xray if "hierarchical" in recipe else ct, [] if recipe == "finetune" else FLOAT32
    if recipe in ("robust", "lungs"):
        data, options = films, [*options, *SHORT_SEGMENTER]
    if recipe == "pretrain":
        data, loose = write_sets_with_own_labels(tmp_path / "sets")
        options = [*options, *SHORT_SEGMENTER, "--unlabeled", loose, "--split.probe_sites", "west"]
    with pretend_gpus(2) as operations:
        succeed(*smoke(recipe, data, tmp_path / "run", *options))
        assert operations["conv2d", "cuda:0"]
        assert recipe == "probe" or operations["_fused_sgd_", "cuda:0"] + operations["_fused_adamw_", "cuda:0"]
        if recipe == "pretrain":  # a backbone predicts nothing
            return
        extra = ["--masks", tmp_path / "masks"] if data == films else ["--gradcam", tmp_path / "maps"]
        on_gpus = predictions(tmp_path / "run", sorted(data.iterdir())[-1], tmp_path / "gpu.csv", *extra)
    on_cpu = predictions(tmp_path / "run", sorted(data.iterdir())[-1], tmp_path / "cpu.csv")
    pd.testing.assert_frame_equal(on_gpus, on_cpu, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "options"), [("robust", SHORT_SEGMENTER), ("tsrnet", [])])
def test_apples_gpu_is_used_by_default_and_never_gets_float64(recipe, options, films, tmp_path):
    with pretend_apple_gpu() as operations:
        assert "32-true on 1 x mps" in succeed(*smoke(recipe, films, tmp_path / "run", *options))
        operations.clear()
        assert len(predictions(tmp_path / "run", films / "normal/images", tmp_path / "p.csv")) == 20
    assert operations["conv2d", "mps:0"]


def test_prediction_uses_every_gpu_that_it_is_given(small_run, ct):
    with pretend_gpus(2, gigabytes=0) as operations:
        on_gpus = Predictor(small_run, devices=2).predict(ct)
    assert operations["conv2d", "cuda:0"]
    assert operations["conv2d", "cuda:1"]
    pd.testing.assert_frame_equal(on_gpus, Predictor(small_run).predict(ct), atol=1e-4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda view, images: images + torch.zeros(images.shape[-1]), "on the same device"),
        (lambda view, images: torch.from_numpy(images.numpy()), "can't convert cuda:0"),
    ],
)
def test_a_planted_fault_that_a_cpu_hides_is_caught(small_run, ct, monkeypatch, fault, message):
    file = next(ct.rglob("*.png"))
    monkeypatch.setattr(View, "__call__", fault)
    assert len(Predictor(small_run).predict(file)) == 1
    with pretend_gpus(), pytest.raises((RuntimeError, TypeError), match=message):
        Predictor(small_run).predict(file)
