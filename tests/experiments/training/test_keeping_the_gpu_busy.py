"""What would stall a GPU or change its answers, watched on any device."""

import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from pytorch_lightning import Callback

from chestlab import Predictor
from chestlab.datamodules.loading.batches import CachedDataset
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.model.precision import full_float32
from chestlab.experiments.training import checkpoints, trainer
from chestlab.experiments.training.callbacks import EpochRecord, StopOnNonFiniteLoss
from chestlab.lightning_modules import Classifier, MoCo, MoCoSettings, Network
from tests.lightning_modules.training import plain_trainer, small_batches, tiny
from tests.support.host_waits import HostWaits
from tests.support.running import chestlab, results, smoke, succeed


@pytest.mark.device
@pytest.mark.parametrize("kind", ["classifier", "moco"])
def test_the_host_waits_only_at_logging_steps(ct, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)  # with the progress bar
    waits, cluster = HostWaits(), Cluster(choose_device())
    module = MoCo(tiny(), MoCoSettings(hidden=8)) if kind == "moco" else Classifier(Network([tiny()], 2))
    callbacks = [waits, StopOnNonFiniteLoss("stage", cluster)]
    options = {"max_epochs": 1, "limit_train_batches": 13, "limit_val_batches": 0, "enable_checkpointing": False}
    with trainer.quiet_lightning(), waits:
        trainer.create_trainer(cluster, tmp_path, callbacks, **options).fit(module, small_batches(ct, 4))
    assert waits.by_step.keys() == {10, 13}


def test_the_next_batch_is_read_while_this_one_trains(ct, monkeypatch):
    fetched, fetch, in_time = threading.Semaphore(0), CachedDataset.__getitems__, []

    class WaitsForTheNext(Classifier):
        def training_step(self, batch, index):
            in_time.extend(fetched.acquire(timeout=5) for _ in range(2 if index == 0 else 1))
            return super().training_step(batch, index)

    monkeypatch.setattr(CachedDataset, "__getitems__", lambda *args: (fetched.release(), fetch(*args))[1])
    fit = plain_trainer(limit_train_batches=3, limit_val_batches=0)
    fit.fit(WaitsForTheNext(Network([tiny()], 2)), small_batches(ct))
    assert in_time == [True] * 4


def test_a_checkpoint_that_is_written_while_training_goes_on_resumes_exactly(ct, tmp_path, monkeypatch):
    def words(name):
        return smoke("finetune", ct, tmp_path / name, "--stages.finetune", "{epochs: 4, keep: average}")

    succeed(*words("undisturbed"))
    write, record, trained_on, written = checkpoints._write, EpochRecord.on_train_epoch_end, threading.Event(), []

    def slow_write(checkpoint, path):
        written.append((checkpoint["epoch"], trained_on.wait(20)))
        write(checkpoint, path)

    def interrupt(callback, trainer, module):
        record(callback, trainer, module)
        if trainer.current_epoch == 2:
            trained_on.set()
            raise OSError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_ALWAYS_CHEAP_BYTES", 0)
        patch.setattr(checkpoints, "_TRAINING_PER_WRITING", 0)
        patch.setattr(checkpoints, "_write", slow_write)
        patch.setattr(EpochRecord, "on_train_epoch_end", interrupt)
        assert "power cut" in chestlab(*words("cut")).err
    assert written == [(0, True)]
    assert "epoch 2/4" in succeed(*words("cut"))
    assert results(tmp_path / "cut") == results(tmp_path / "undisturbed")


def test_a_large_checkpoint_is_written_by_elapsed_time_and_at_the_end(tmp_path, monkeypatch):
    clock, saved = SimpleNamespace(now=0), []
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(checkpoints, "_write", lambda *_: setattr(clock, "now", clock.now + 3))
    with checkpoints.Checkpoints(Cluster(torch.device("cpu"))) as writer:

        def save_checkpoint(path, weights_only, storage_options):
            saved.append(clock.now)
            writer.save_checkpoint({}, path, storage_options)
            writer.wait()

        module = torch.nn.Linear(5000, 5000, bias=False, device="meta")  # 400 MB with the optimizer's state
        fit = SimpleNamespace(
            lightning_module=module, should_stop=False, max_epochs=200, save_checkpoint=save_checkpoint
        )
        for epoch in range(200):
            fit.current_epoch, clock.now = epoch, clock.now + 1
            writer.save_if_due(fit, tmp_path / "last.ckpt")
    assert saved == [54, 114, 174, 209]


@pytest.fixture
def lone_rank():
    """A real process group, of this process alone."""
    cluster = Cluster(choose_device())
    backend = "nccl" if cluster.device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield cluster
    torch.distributed.destroy_process_group()


@pytest.mark.device
@pytest.mark.filterwarnings("error:.*AccumulateGrad node's stream")  # what CUDA says of DDP set up on a side stream
def test_ddp_trains_on_one_stream_and_keeps_no_second_copy_of_the_gradients(ct, lone_rank):
    storages = []

    class Watch(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            gradients = [weight.grad for weight in module.parameters() if weight.requires_grad]
            storages.append(len({gradient.untyped_storage().data_ptr() for gradient in gradients}))

    fit = plain_trainer(
        accelerator=lone_rank.device.type,
        strategy=trainer._DDPOnOneStream(),
        plugins=[trainer._Environment(lone_rank)],
        callbacks=[Watch()],
        use_distributed_sampler=False,
        limit_train_batches=3,
        limit_val_batches=0,
    )
    fit.fit(Classifier(Network([tiny()], 2)), small_batches(ct))
    assert storages == [1, 1, 1]  # every gradient is a view of DDP's one bucket


def test_scoring_and_prediction_never_convolve_in_tf32(small_run, ct, second_ct, tmp_path):
    allowed = set()

    def watch(module, inputs):
        # The trials that set a network up have one or two pictures.
        if isinstance(module, torch.nn.Conv2d) and not torch.is_grad_enabled() and len(inputs[0]) > 2:
            allowed.add(torch.backends.cudnn.allow_tf32)

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        succeed("evaluate", small_run, "--data", second_ct, "--out", tmp_path, "--other-patients")
        assert allowed.pop() is False
        Predictor(small_run).predict(ct)
    assert allowed == {False}
    assert torch.backends.cudnn.allow_tf32


def test_a_users_own_choice_of_tf32_comes_back():
    torch.set_float32_matmul_precision("high")
    try:
        with full_float32():
            assert not torch.backends.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_run_goes_on_while_a_stages_last_checkpoint_is_written_and_reports_its_failure(ct, tmp_path, monkeypatch):
    def fail_late(checkpoint, path):
        deadline = time.monotonic() + 30
        while not path.with_name("done.json").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        raise OSError(f"done: {path.with_name('done.json').exists()}")

    monkeypatch.setattr(checkpoints, "_write", fail_late)
    assert chestlab(*smoke("finetune", ct, tmp_path, "--stages.finetune.epochs", 1)).err == "Error: done: True\n"
