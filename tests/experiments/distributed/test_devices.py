"""Choosing a device and its kernels, and giving it back."""

import psutil
import pytest
import torch
from pytorch_lightning import Callback

from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import HardwareSettings
from chestlab.experiments.distributed import gpus
from chestlab.experiments.distributed.cluster import Cluster, backend_for, choose_device
from chestlab.experiments.distributed.workers import open_workers
from chestlab.experiments.run.runner import run_each
from chestlab.experiments.training.determinism import deterministic_kernels
from chestlab.lightning_modules import Classifier, Network, Optimization
from tests.lightning_modules.training import plain_trainer, small_batches, tiny
from tests.support.pretend_gpu import pretend_apple_gpu, pretend_gpus
from tests.support.running import smoke, succeed

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to have one")


def test_no_worker_is_left_to_hold_a_gpu_when_the_parent_goes_on_to_score(tmp_path):
    def living():
        return [one for one in psutil.Process().children() if "popen_loky" in " ".join(one.cmdline())]

    before = living()
    with open_workers(HardwareSettings(workers=2, accelerator="cpu")) as workers:
        assert len(living()) == len(before) + 2
        run_each({}, tmp_path, Cluster(torch.device("cpu")), workers)
        assert living() == before


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_use_gloo_where_torch_has_no_nccl_as_on_windows(monkeypatch, has_nccl, backend):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    assert [backend_for(torch.device(kind)) for kind in ("cuda", "cpu")] == [backend, "gloo"]


def test_apples_gpu_serves_one_process_and_only_if_it_passes_the_trial(monkeypatch, capsys):
    with pretend_apple_gpu():
        assert [choose_device("auto", index).type for index in (0, 1)] == ["mps", "cpu"]
        with pytest.raises(ChestlabError, match="serves one process"):
            choose_device("mps", 1)

        def unsupported(*_, **__):
            raise RuntimeError("MPS: Unsupported Border padding mode")

        monkeypatch.setattr(gpus.F, "grid_sample", unsupported)
        assert choose_device().type == "cpu"
        assert "Unsupported Border" in capsys.readouterr().out
    with pytest.raises(ChestlabError, match="sees no Apple GPU"):
        choose_device("mps")


class Kernels(Callback):
    seen = None

    def on_train_batch_start(self, *_):
        Kernels.seen = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark


@without_a_gpu
def test_deterministic_training_allows_only_such_kernels_and_times_none(ct, tmp_path):
    options = ["--hardware.deterministic", "--hardware.precision", 32, "--stages.finetune.epochs", 1]
    with pretend_gpus():
        succeed(*smoke("finetune", ct, tmp_path, *options, "--callbacks", f"{__name__}:Kernels"))
    assert Kernels.seen == (True, False)
    assert not torch.are_deterministic_algorithms_enabled()


def test_an_operation_without_a_deterministic_kernel_is_named():
    with pytest.raises(ChestlabError, match="training needs put_"), deterministic_kernels():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))


@without_a_gpu
def test_fused_sgd_on_a_gpu_takes_the_steps_of_the_plain_one(ct):
    def trained(accelerator):
        module = Classifier(Network([tiny()], 2), Optimization(name="sgd", lr=0.01))
        data = small_batches(ct)
        data.transform = lambda image: image
        plain_trainer(accelerator=accelerator, limit_train_batches=3, limit_val_batches=0).fit(module, data)
        return module.network.output[1].weight.detach().cpu()

    with pretend_gpus() as operations:
        fused = trained("cuda")
    assert operations["_fused_sgd_", "cuda:0"]
    torch.testing.assert_close(fused, trained("cpu"), atol=1e-4, rtol=0)
