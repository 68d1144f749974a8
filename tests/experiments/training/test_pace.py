from types import SimpleNamespace

import pytest

from chestlab.datamodules import ImageDataModule
from chestlab.experiments.training import pace
from chestlab.experiments.training.pace import Pace
from chestlab.lightning_modules import Classifier, Network
from tests.lightning_modules.training import plain_trainer, small_batches, tiny

DELAY = 0.25
CLOCK = SimpleNamespace(now=0.0)


@pytest.fixture(autouse=True)
def _a_clock_that_only_the_delays_move(monkeypatch):
    def read():
        CLOCK.now += 1e-6
        return CLOCK.now

    monkeypatch.setattr(pace, "time", SimpleNamespace(perf_counter=read))


class SlowData(ImageDataModule):
    def on_after_batch_transfer(self, *args):
        CLOCK.now += DELAY
        return super().on_after_batch_transfer(*args)


class SlowSteps(Classifier):
    def training_step(self, *args):
        CLOCK.now += DELAY
        return super().training_step(*args)


@pytest.mark.parametrize(("data", "module"), [(SlowData, Classifier), (ImageDataModule, SlowSteps)])
def test_a_delay_is_booked_where_it_happens(ct, data, module):
    trainer = plain_trainer(
        accelerator="cpu", callbacks=[Pace()], max_epochs=2, limit_train_batches=2, limit_val_batches=0
    )
    trainer.fit(module(Network([tiny()], 2)), small_batches(ct, 8, data))
    assert trainer.callback_metrics["train/data_wait"].item() == pytest.approx(float(data is SlowData), abs=1e-3)
    assert trainer.callback_metrics["train/images_per_second"].item() == pytest.approx(8 / DELAY, rel=1e-3)


class SlowValidation(Classifier):
    def on_validation_epoch_end(self):
        CLOCK.now += 2 * DELAY
        super().on_validation_epoch_end()


def test_the_reported_speed_includes_validation(ct):
    trainer = plain_trainer(
        accelerator="cpu", callbacks=[Pace()], limit_train_batches=1, limit_val_batches=1, num_sanity_val_steps=0
    )
    trainer.fit(SlowValidation(Network([tiny()], 2)), small_batches(ct))
    rate, overhead = (float(trainer.callback_metrics[f"train/{name}"]) for name in ("images_per_second", "overhead"))
    assert (rate, overhead) == pytest.approx((8 / (2 * DELAY), 1), rel=1e-3)
