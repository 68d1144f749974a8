"""Several devices give the answers of one."""

import threading

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from chestlab import Predictor
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.executor import Executor
from tests.support.pretend_gpu import pretend_gpus
from tests.support.running import chestlab, succeed

CPU = torch.device("cpu")


def test_devices_work_at_the_same_time_and_the_answers_keep_their_order():
    both, threads = threading.Barrier(2, timeout=10), torch.get_num_threads()

    def compute(module, images):
        if len(images) > 1:
            both.wait()
        return [images.amax(dim=(1, 2, 3))]

    batches = [(number, np.full((2, 8, 8), number, np.uint8)) for number in range(6)]
    answers = Executor(Cluster(CPU), 2).stream(nn.Identity(), compute, batches)
    assert [(tag, round(255 * float(one[0]))) for tag, (one,) in answers] == [(n, n) for n in range(6)]
    assert torch.get_num_threads() == threads


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's memory is pretended")
@pytest.mark.parametrize(("gigabytes", "side", "largest"), [(80, 224, 256), (8, 224, 39), (8, 448, 32)])
def test_a_gpu_gets_batches_as_large_as_its_memory_allows(gigabytes, side, largest):
    sizes = []

    def compute(module, images):
        sizes.append(len(images))
        return [images[:, 0, 0, 0]]

    with pretend_gpus(1, gigabytes):
        executor = Executor(Cluster(torch.device("cuda", 0)))
        list(executor.stream(nn.Identity(), compute, [(None, np.zeros((300, side, side), np.uint8))]))
    assert (max(sizes), sum(sizes)) == (largest, 300)


@pytest.mark.device
def test_predict_and_evaluate_on_several_devices_agree_with_the_plain_model(small_run, second_ct, tmp_path):
    devices = torch.cuda.device_count() or 3
    predictor = Predictor(small_run, devices=devices)
    pixels = np.random.default_rng(0).integers(0, 256, (70, 32, 32), np.uint8)
    with torch.no_grad():
        plain = Predictor(small_run, "cpu").model(as_input(pixels, CPU))[0]
    np.testing.assert_allclose(predictor.predict(pixels).filter(regex="^p_"), plain, atol=1e-3)

    words = ["evaluate", small_run, "--data", second_ct, "--other-patients", "--out"]
    succeed(*words, tmp_path / "one")
    succeed(*words, tmp_path / "several", "--devices", devices)
    one, several = (pd.read_csv(tmp_path / name / "predictions.csv") for name in ("one", "several"))
    pd.testing.assert_frame_equal(one, several, atol=1e-3)
    assert "from 1 on" in chestlab("predict", small_run, second_ct, "--out", tmp_path / "p.csv", "--devices", 0).err
