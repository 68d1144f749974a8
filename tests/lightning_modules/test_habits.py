"""What a Lightning user tries first, in a Trainer of their own."""

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from torch.utils.data import DataLoader, TensorDataset

import chestlab
from chestlab.datamodules import ImageDataModule
from chestlab.datamodules.masks.batches import MaskDataModule
from chestlab.errors import ChestlabError
from chestlab.experiments.model.model import Model
from chestlab.lightning_modules import Classifier, MoCo, Network, Segmenter
from chestlab.lightning_modules.networks.from_timm import network_from_timm
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from tests.lightning_modules.training import plain_trainer, small_batches, tiny


def test_a_classifier_takes_a_plain_loader_and_scores_every_sample():
    module, images, labels = Classifier(Network([tiny()], 2)), torch.rand(22, 1, 32, 32), torch.arange(22) % 3 // 2
    loader, trainer = DataLoader(TensorDataset(images, labels), batch_size=8), plain_trainer()
    trainer.fit(module, loader, loader)
    (scores,) = trainer.test(module, loader, verbose=False)
    probabilities = torch.cat(trainer.predict(module, DataLoader(images, batch_size=8)))
    assert scores["test/loss"] == pytest.approx(-probabilities[range(22), labels].log().mean().item(), abs=1e-4)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
def test_a_plain_timm_network_is_stored_with_its_own_logits(name, ct, tmp_path):
    data, network = ImageDataModule(ct, image_size=160), timm.create_model(name, in_chans=1, num_classes=2).eval()
    stored = Model.load(chestlab.save_model(Classifier(network), data, tmp_path)).nodes[0].network
    images = torch.rand(3, 1, 160, 160)
    torch.testing.assert_close(stored(images), network(images), atol=1e-4, rtol=1e-3)


def test_a_timm_network_that_its_name_does_not_describe_is_refused():
    with pytest.raises(ChestlabError, match="cannot be rebuilt from its name"):
        network_from_timm(timm.create_model("test_resnet", in_chans=1, num_classes=2, global_pool="max"), 64)


def test_a_transform_replaces_the_augmentation_of_each_training_image(ct):
    shapes, seen = [], []

    def transform(image):
        shapes.append(image.shape)
        return torch.full_like(image, 7)

    module = Classifier(Network([tiny()], 2))
    module.register_forward_pre_hook(lambda module, inputs: seen.append((module.training, inputs[0].max() == 7)))
    data = ImageDataModule(ct, image_size=32, batch_size=8, transform=transform)
    plain_trainer(limit_train_batches=2).fit(module, data)
    assert shapes == [(1, 32, 32)] * 16
    assert all(is_training == is_transformed for is_training, is_transformed in seen)


def test_a_datamodule_reads_its_data_only_when_it_is_used(ct, tmp_path):
    data = ImageDataModule(tmp_path / "later")
    (tmp_path / "later").symlink_to(ct)
    assert data.classes == ["covid", "non_covid"]


def test_a_datamodule_comes_back_from_a_checkpoint_that_holds_no_path(ct, tmp_path):
    trainer = plain_trainer(limit_train_batches=1, limit_val_batches=0)
    trainer.fit(Classifier(Network([tiny()], 2)), data := small_batches(ct, batch_size=6))
    trainer.save_checkpoint(file := tmp_path / "last.ckpt")
    assert str(ct) not in str(torch.load(file, weights_only=True)["datamodule_hyper_parameters"])
    again = ImageDataModule.load_from_checkpoint(file, path=ct)
    assert (again.batch_size, again.preprocessing) == (6, data.preprocessing)


def test_moco_validates_on_findings_and_the_datamodule_reads_them_as_asked(ct, tmp_path):
    files = sorted(ct.rglob("*.png"))
    table = {"path": files, "Edema": np.resize([1, 0, -1], 90), "Drain": np.resize([1, 0, 0, 0, 0], 90)}
    pd.DataFrame(table).to_csv(tmp_path / "list.csv", index=False)
    options = {"findings": True, "uncertain": "present", "image_size": 32, "batch_size": 8}
    trainer = plain_trainer(limit_train_batches=1)
    trainer.fit(MoCo(tiny()), data := ImageDataModule(tmp_path / "list.csv", **options))
    assert sorted(data.classes) == ["Drain", "Edema"]
    assert sum("Edema" in sample.label.split("|") for sample in data.table.samples) == 60
    assert "val/knn_accuracy" in trainer.callback_metrics


def test_a_segmenter_comes_back_from_its_checkpoint(tmp_path):
    pairs = tuple(np.random.default_rng(0).integers(0, 256, (2, 4, 32, 32), np.uint8))
    module, trainer = Segmenter(LungFinder(32)), plain_trainer()
    trainer.fit(module, MaskDataModule(pairs, pairs, batch_size=2, steps=1, is_ct=False, seed=0))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    images = torch.rand(2, 1, 32, 32)
    torch.testing.assert_close(
        Segmenter.load_from_checkpoint(tmp_path / "last.ckpt").eval()(images), module.eval()(images)
    )
