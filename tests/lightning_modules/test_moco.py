import math
from collections import deque

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from chestlab.datamodules import Augmentation, Batch, LunaDataModule
from chestlab.errors import ChestlabError
from chestlab.lightning_modules import MoCo, MoCoSettings, Optimization
from chestlab.lightning_modules.key_queue import EMPTY, KeyQueue
from chestlab.lightning_modules.moco import knn_accuracy
from tests.lightning_modules.training import changed, plain_trainer, small_batches, snapshot, tiny

pytestmark = pytest.mark.device


def moco(optimization=None, **settings):
    return MoCo(tiny(), MoCoSettings(**{"hidden": 32, "outputs": 8, "queue_size": 20} | settings), optimization)


def train_on(module, *batches, **options):
    trainer = plain_trainer(limit_val_batches=0, **options)
    trainer.fit(module, torch.utils.data.DataLoader(list(batches), batch_size=None))
    return trainer


def two_views(samples):
    first, second = torch.rand(2, len(samples), 1, 32, 32)
    return Batch(first, torch.zeros(len(samples)), torch.tensor(samples), torch.tensor(samples), second)


@given(st.integers(1, 12), st.lists(st.integers(0, 30), max_size=8))
def test_the_queue_is_a_plain_fifo_for_any_sizes(size, batch_sizes):
    queue, expected, start = KeyQueue(size, 1), deque(maxlen=size), 0
    for count in batch_sizes:
        samples = torch.arange(start, start := start + count)
        queue.push(samples[:, None].float(), samples)
        expected.extend(samples.tolist())
        oldest_first = queue.samples.roll(-int(queue.pointer))
        assert oldest_first[oldest_first != EMPTY].tolist() == list(expected)
        assert torch.equal(queue.keys[:, 0], queue.samples.clamp(min=0).float())


def test_non_finite_keys_never_enter_the_queue():
    queue = KeyQueue(4, 2)
    queue.push(torch.tensor([[1, math.nan], [1, 2], [math.inf, 0]]), torch.arange(3))
    assert (queue.samples.tolist(), bool(queue.keys.isfinite().all())) == ([1, EMPTY, EMPTY, EMPTY], True)


def test_the_loss_is_infonce_without_a_samples_own_old_keys():
    module, batch = moco(bn_groups=1), two_views([0, 1, 2, 3])
    old = nn.functional.normalize(torch.randn(3, 8), dim=1)
    module.queue.push(old, torch.tensor([0, 7, 8]))
    with torch.no_grad():
        queries, keys = (
            nn.functional.normalize(module.query_encoder(view)) for view in (batch.image, batch.second_view)
        )
    expected = 0
    for i in range(4):
        similarities = torch.cat([keys[i : i + 1], old[1:] if i == 0 else old]) @ queries[i] / 0.2
        expected += float(similarities.logsumexp(0) - similarities[0]) / 4
    logged = train_on(module, batch).callback_metrics
    assert float(logged["train/loss"]) == pytest.approx(expected, abs=2e-3)
    assert float(logged["train/chance_loss"]) == pytest.approx((math.log(3) + 3 * math.log(4)) / 4)
    torch.testing.assert_close(module.queue.keys[3:7].cpu(), keys, atol=2e-3, rtol=0)


def watch_batch_norm(module):
    """Which samples each encoder sees together, where a sample's pixels are its number."""
    seen = {"query": [], "key": []}
    for name, encoder in [("query", module.query_encoder), ("key", module.key_encoder)]:
        encoder.register_forward_pre_hook(
            lambda _, x, name=name: seen[name].append(set(x[0][:, 0, 0, 0].int().tolist()))
        )
    return seen


def numbered(samples):
    images = torch.tensor(samples).float().view(-1, 1, 1, 1).expand(-1, 1, 32, 32).clone()
    return two_views(samples)._replace(image=images, second_view=images)


@pytest.mark.parametrize("size", [4, 7, 16])
def test_a_query_and_its_key_get_statistics_from_different_subsets(size):
    module = moco()
    seen = watch_batch_norm(module)
    train_on(module, numbered(list(range(size))))
    assert set.union(*seen["query"]) == set.union(*seen["key"]) == set(range(size))
    assert all(len(queries & keys) <= math.ceil(len(queries) / 2) for queries in seen["query"] for keys in seen["key"])


def test_keys_come_back_in_their_queries_order():
    module, views = moco().eval(), torch.rand(7, 1, 32, 32)
    expected = nn.functional.normalize(module.key_encoder(views))
    torch.testing.assert_close(module._encode_keys(views), expected)


def test_sync_batch_norm_is_refused():
    with pytest.raises(ChestlabError, match="SyncBatchNorm"):
        train_on(nn.SyncBatchNorm.convert_sync_batchnorm(moco()), two_views([0, 1, 2, 3]))


def test_the_key_encoder_starts_as_a_copy_and_moves_once_per_optimizer_step():
    module = moco(Optimization(lr=0.1), momentum=0.9)
    before = snapshot(module.key_encoder)
    assert changed(before, snapshot(module.query_encoder)) == []
    train_on(module, *(two_views([i, i + 1, i + 2, i + 3]) for i in (0, 4, 8)), accumulate_grad_batches=3)
    for name, query in module.query_encoder.named_parameters():
        torch.testing.assert_close(module.key_encoder.get_parameter(name), 0.9 * before[name] + 0.1 * query)
    assert changed(before, snapshot(module.key_encoder))


def test_validation_and_the_sanity_check_change_no_state(ct):
    module, data, at_start = moco(), small_batches(ct), {}
    initial = snapshot(module)
    trainer = plain_trainer(callbacks=[LambdaCallback(on_train_start=lambda _, m: at_start.update(snapshot(m)))])
    trainer.fit(module, data)
    assert changed(initial, at_start) == []
    assert {"train/chance_loss", "train/spread", "val/knn_accuracy"} <= trainer.callback_metrics.keys()
    trained = snapshot(module)
    trainer.validate(module, data, verbose=False)
    assert changed(trained, snapshot(module)) == []


def test_queue_and_pointer_survive_a_resume(ct, tmp_path):
    module, data, restored = moco(), small_batches(ct, kind=LunaDataModule), {}
    trainer = plain_trainer()
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    watch = LambdaCallback(on_train_start=lambda _, m: restored.update(snapshot(m)))
    plain_trainer(max_epochs=2, callbacks=[watch]).fit(moco(), data, ckpt_path=tmp_path / "a.ckpt", weights_only=True)
    assert int(restored["queue.pointer"]) == 88 % 20
    assert changed(snapshot(module), restored) == []


@pytest.mark.slow
def test_it_learns_under_mixed_precision(ct):
    module = moco(Optimization(lr=3e-3), momentum=0.9, queue_size=64, hidden=64, outputs=32)
    trainer = plain_trainer(max_epochs=25, precision="bf16-mixed")
    data = small_batches(ct, 30, LunaDataModule)
    data.augmentation = Augmentation(min_crop_area=0.8)  # mild, so that a few steps are enough
    trainer.fit(module, data)
    logged = trainer.callback_metrics
    assert logged["train/loss"] < logged["train/chance_loss"] - 0.3
    assert logged["train/spread"] > 0.5


def test_knn_accuracy_never_asks_the_same_patient():
    group = torch.arange(8).repeat_interleave(6)
    by_patient, label = nn.functional.one_hot(group).float(), group % 2
    assert knn_accuracy(by_patient + 0.01 * torch.randn(48, 8), label, group) < 0.8
    assert knn_accuracy(torch.cat([by_patient, 3 * label[:, None]], dim=1), label, group) == 1


def test_the_work_of_knn_accuracy_grows_in_proportion_to_a_large_set(monkeypatch):
    monkeypatch.setattr("chestlab.lightning_modules.moco._MOST_JUDGED", 50)

    def work(count):
        label = torch.arange(count) % 2
        with FlopCounterMode(display=False) as counter:
            assert knn_accuracy(nn.functional.one_hot(label).float(), label, torch.arange(count)) == 1
        return counter.get_total_flops()

    assert work(1000) == 10 * work(100) > 0


@pytest.mark.parametrize(("groups", "is_logged"), [([0, 1, 2, 3], True), ([0, 1, 2, 2], False)])
def test_knn_accuracy_is_left_out_where_a_class_is_one_patient(groups, is_logged):
    batch = two_views([0, 1, 2, 3])._replace(label=torch.tensor([0, 0, 1, 1]), group=torch.tensor(groups))
    (logged,) = plain_trainer().validate(moco(), torch.utils.data.DataLoader([batch], batch_size=None), verbose=False)
    assert ("val/knn_accuracy" in logged) == is_logged
