import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader

from chestlab.datamodules import Batch
from chestlab.errors import ChestlabError
from chestlab.lightning_modules import Classifier, Network, Optimization, penalized_cross_entropy
from tests.lightning_modules.training import changed, plain_trainer, small_batches, snapshot, tiny

pytestmark = pytest.mark.device


def test_the_penalised_loss_on_paper():
    logits = torch.tensor([[0.7, 0.2, 0.1]]).log()
    assert penalized_cross_entropy(logits, torch.tensor([0])) == pytest.approx(0.356675, abs=1e-5)  # -ln 0.7
    assert penalized_cross_entropy(logits, torch.tensor([1])) == pytest.approx(2.109438, abs=1e-5)  # -ln 0.2 + 0.5
    both = penalized_cross_entropy(logits.repeat(2, 1), torch.tensor([0, 2]), penalty=2)
    assert both == pytest.approx((0.356675 + 2.302585 + 1.2) / 2, abs=1e-5)


def test_the_penalty_has_a_gradient_on_wrong_samples_only():
    logits = torch.tensor([[0.8, 0.2], [0.8, 0.2]]).log().requires_grad_()
    penalized_cross_entropy(logits, torch.tensor([0, 1])).backward()
    # Cross-entropy gives p - onehot; the penalty p0 - p1 adds 2 p0 p1 = 0.32. The mean halves both.
    torch.testing.assert_close(logits.grad, torch.tensor([[-0.2, 0.2], [1.12, -1.12]]) / 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_penalised_loss_is_stable_in_half_precision(dtype):
    logits = torch.tensor([[49152.0, -49152.0]], dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", dtype=dtype):
        loss = penalized_cross_entropy(logits, torch.tensor([1]))
    loss.backward()
    assert (loss.item(), logits.grad.tolist()) == (98305, [[1, -1]])


@pytest.mark.parametrize("scale", [0.1, 1e4])
def test_metrics_equal_scikit_learns_on_imbalanced_data_at_batch_size_one(scale):
    torch.manual_seed(0)
    label = (torch.arange(40) < 6).long()
    logits = (torch.rand(40, 2) + 0.3 * nn.functional.one_hot(label)) * scale
    batches = [Batch(logits[[i]], label[[i]], torch.tensor([i]), torch.tensor([i])) for i in range(40)]
    (scores,) = plain_trainer().test(Classifier(nn.Identity()), DataLoader(batches, batch_size=None), verbose=False)
    assert scores["test/accuracy"] == pytest.approx(accuracy_score(label, logits.argmax(1)))
    assert scores["test/balanced_accuracy"] == pytest.approx(balanced_accuracy_score(label, logits.argmax(1)))
    assert scores["test/auc"] == pytest.approx(roc_auc_score(label, logits[:, 1] - logits[:, 0]))


def batches_of(logits, label):
    return DataLoader([Batch(logits, label, *[torch.arange(len(label))] * 2)], batch_size=None)


@pytest.mark.parametrize(
    "loss", [F.cross_entropy, partial(F.cross_entropy, label_smoothing=0.1), nn.CrossEntropyLoss()]
)
def test_soft_labels_get_cross_entropy_and_probabilities_that_sum_to_one(loss):
    torch.manual_seed(0)
    logits, soft = torch.randn(12, 3), torch.randn(12, 3).softmax(dim=1)
    module, trainer = Classifier(nn.Identity(), loss=loss), plain_trainer()
    (scores,) = trainer.test(module, batches_of(logits, soft), verbose=False)
    assert scores["test/loss"] == pytest.approx(loss(logits, soft).item())
    assert scores["test/accuracy"] == pytest.approx(accuracy_score(soft.argmax(1), logits.argmax(1)))
    torch.testing.assert_close(trainer.predict(module, batches_of(logits, soft))[0].cpu(), logits.softmax(dim=1))


@pytest.mark.parametrize(("loss", "dtype"), [(F.cross_entropy, torch.int64), (nn.BCEWithLogitsLoss(), torch.float32)])
def test_findings_get_binary_cross_entropy(loss, dtype):
    torch.manual_seed(0)
    logits, present = torch.randn(12, 3), torch.randint(2, (12, 3))
    module, trainer, batches = (
        Classifier(nn.Identity(), loss=loss),
        plain_trainer(),
        batches_of(logits, present.to(dtype)),
    )
    (scores,) = trainer.test(module, batches, verbose=False)
    assert scores["test/loss"] == pytest.approx(F.binary_cross_entropy_with_logits(logits, present.float()).item())
    torch.testing.assert_close(trainer.predict(module, batches)[0].cpu(), logits.sigmoid())


def test_the_penalised_loss_of_a_mixture_is_the_mixture_of_the_losses():
    torch.manual_seed(0)
    logits, (first, second) = torch.randn(8, 3), torch.randint(3, (2, 8))
    mixed = 0.3 * F.one_hot(first, 3) + 0.7 * F.one_hot(second, 3)
    expected = 0.3 * penalized_cross_entropy(logits, first) + 0.7 * penalized_cross_entropy(logits, second)
    torch.testing.assert_close(penalized_cross_entropy(logits, mixed), expected)


def test_a_plain_trainer_fits_tests_and_predicts(xray):
    data = small_batches(xray)
    module = Classifier(Network([tiny("ranet:tiny_resnet")], len(data.classes)), Optimization(lr=3e-3))
    trainer = plain_trainer(max_epochs=30, gradient_clip_val=5)
    trainer.fit(module, data)
    assert trainer.test(module, data, verbose=False)[0]["test/auc"] > 0.8
    first, second = (torch.cat(trainer.predict(module, data)) for _ in range(2))
    assert first.shape == (len(data.parts["test"]), 3)
    assert torch.equal(first, second)  # no augmentation outside training


def test_a_frozen_backbone_keeps_its_parameters_and_statistics(ct):
    network = Network([tiny()], 2, frozen=True).train()
    before = snapshot(network)
    plain_trainer().fit(Classifier(network), small_batches(ct))
    assert changed(before, snapshot(network)) == ["output.1.weight", "output.1.bias"]


def test_an_epoch_of_no_steps_is_refused(ct):
    with pytest.raises(ChestlabError, match="no steps"):
        plain_trainer().fit(Classifier(Network([tiny()], 2)), small_batches(ct, batch_size=64))


def test_the_learning_rate_scales_with_the_total_batch():
    assert Optimization(name="sgd", lr=0.1, reference_batch=32).scaled_to(128).lr == pytest.approx(0.4)
    assert Optimization(name="adamw", lr=0.1, reference_batch=32).scaled_to(64).lr == pytest.approx(0.1 * math.sqrt(2))
