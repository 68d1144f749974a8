"""Scan pooling trains in a plain Trainer."""

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from torch import nn
from torch.utils.data import DataLoader

from chestlab.lightning_modules import ScanPooler
from chestlab.lightning_modules.networks.pooling import ScanPooling
from chestlab.lightning_modules.scan_pooler import ScanFeatures
from tests.lightning_modules.training import plain_trainer


def scans(count):
    """In every second scan, the first slice has a large first feature. All features lie far from zero."""
    features = [50 + 10 * torch.randn(3 + number % 4, 4) for number in range(count)]
    for slices in features[1::2]:
        slices[0, 0] += 100
    return ScanFeatures(features, torch.arange(count) % 2)


def test_the_layers_end_at_their_best_loss_and_take_the_features_as_they_are():
    torch.manual_seed(0)
    train, val, losses = scans(8), scans(10), []

    class SpoilsTheEnd(Callback):
        def on_validation_end(self, trainer, module):
            losses.append(float(trainer.callback_metrics["val/loss"]))

        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 60:
                module.output.weight.data.neg_()

    pooling, output = ScanPooling("attention", 4), nn.Linear(4, 2)
    module = ScanPooler(pooling, output, torch.cat(train.features))
    trainer = plain_trainer(
        accelerator="cpu", callbacks=[SpoilsTheEnd()], val_check_interval=20, num_sanity_val_steps=0
    )
    loaders = (DataLoader(one, batch_size=None, collate_fn=lambda batch: batch) for one in ([train] * 80, [val]))
    trainer.fit(module, *loaders)

    logits = output(torch.stack([pooling(slices) for slices in val.features]))
    assert losses[0] > losses[2] == module.best_loss < losses[3]
    assert F.cross_entropy(logits, val.label).item() == pytest.approx(module.best_loss, abs=1e-4)
    torch.testing.assert_close(module(val.features), logits)
    assert all(pooling.weights(slices).argmax() == 0 for slices in val.features[1::2])
