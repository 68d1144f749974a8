"""What a Lightning user expects of the modules: their own parts, outputs for callbacks, and checkpoints that load."""

from functools import partial

import pytest
import timm
import torch
from pytorch_lightning import Callback
from sklearn.metrics import f1_score, recall_score
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassF1Score, MulticlassRecall

from chestlab.datamodules import LunaDataModule
from chestlab.errors import ChestlabError
from chestlab.lightning_modules import (
    Classifier,
    MoCo,
    MoCoSettings,
    Network,
    Optimization,
    create_backbone,
    penalized_cross_entropy,
)
from chestlab.lightning_modules.metrics import score
from tests.lightning_modules.training import plain_trainer, small_batches, tiny

IMAGES = torch.rand(3, 1, 32, 32, generator=torch.Generator().manual_seed(0))


class GreyNet(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def saved(module, data, path, **options):
    trainer = plain_trainer(accelerator="cpu", **options)
    trainer.fit(module, data)
    trainer.save_checkpoint(path)
    return path


def test_a_classifier_loads_from_its_checkpoint_alone_and_downloads_nothing(ct, tmp_path, monkeypatch):
    network = Network([tiny("ranet:resnet10t"), tiny("tiny_densenet")], 2, squeeze_excite=True, hidden=[5])
    module = Classifier(network, Optimization(lr=0.01), partial(penalized_cross_entropy, penalty=2))
    path, create = saved(module, small_batches(ct), tmp_path / "a.ckpt"), timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda *a, **k: pytest.fail("download") if k["pretrained"] else create(*a, **k)
    )
    loaded = Classifier.load_from_checkpoint(path).eval()
    assert torch.equal(loaded(IMAGES), module.eval()(IMAGES))
    assert loaded.hparams == module.hparams
    assert (loaded.optimization.lr, loaded.hparams["loss"]["penalty"]) == (0.01, 2)


def test_moco_loads_tests_and_predicts(ct, tmp_path):
    module, unlabelled = MoCo(tiny(), MoCoSettings(hidden=8, queue_size=12)), small_batches(ct, kind=LunaDataModule)
    loaded = MoCo.load_from_checkpoint(saved(module, unlabelled, tmp_path / "a.ckpt"))
    assert torch.equal(loaded.queue.keys, module.queue.keys)
    features = torch.cat(plain_trainer().predict(loaded, unlabelled))
    assert features.shape == (90, loaded.backbone.num_features)
    assert 0 <= plain_trainer().test(loaded, small_batches(ct), verbose=False)[0]["test/knn_accuracy"] <= 1


def test_a_users_class_is_imported_only_with_trust_which_a_checkpoint_cannot_give_itself(ct, tmp_path):
    module = Classifier(Network([create_backbone(f"{__name__}:GreyNet", image_size=32)], 2))
    path = saved(module, small_batches(ct), tmp_path / "a.ckpt")
    assert torch.equal(Classifier.load_from_checkpoint(path, trust=True)(IMAGES), module(IMAGES))
    content = torch.load(path)
    content["hyper_parameters"]["trust"] = True
    torch.save(content, path)
    with pytest.raises(ChestlabError, match="trust=True"):
        Classifier.load_from_checkpoint(path)


def test_own_loss_and_optimizer_are_used_and_never_replaced_in_silence(ct, tmp_path):
    own = {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])), "optimizer": partial(torch.optim.RMSprop, lr=0.5)}
    module = Classifier(Network([tiny()], 2), **own, lr_scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=1))
    path = saved(module, small_batches(ct), tmp_path / "a.ckpt")
    (optimizer,) = module.trainer.optimizers
    assert (type(optimizer), optimizer.param_groups[0]["lr"]) == (torch.optim.RMSprop, pytest.approx(0.05))

    loaded = Classifier.load_from_checkpoint(path)
    assert "test/auc" in plain_trainer().test(loaded, small_batches(ct), verbose=False)[0]
    with pytest.raises(ChestlabError, match="as optimizer="):
        plain_trainer().fit(loaded, small_batches(ct))
    plain_trainer().fit(Classifier.load_from_checkpoint(path, **own, lr_scheduler=None), small_batches(ct))


def test_a_checkpoint_of_0_3_0_with_own_code_loads_and_asks_for_that_code(ct, tmp_path):
    module = Classifier(Network([tiny()], 2), loss=nn.MultiMarginLoss(), optimizer=torch.optim.RMSprop)
    path = saved(module, small_batches(ct), tmp_path / "a.ckpt", limit_train_batches=1, limit_val_batches=0)
    content = torch.load(path)
    del content["own_optimizer_arguments"]
    content["hyper_parameters"] |= {"loss": "not saved", "optimizer": "not saved", "lr_scheduler": None}
    torch.save(content, path)
    loaded = Classifier.load_from_checkpoint(path).eval()
    assert torch.equal(loaded(IMAGES), module.eval()(IMAGES))
    with pytest.raises(ChestlabError, match="as optimizer="):
        plain_trainer().fit(loaded, small_batches(ct))


def test_steps_hand_their_predictions_to_callbacks(ct):
    seen = {}

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            seen[trainer.state.stage.value] = outputs, batch

        on_validation_batch_end = on_test_batch_end = on_train_batch_end

    module, trainer = Classifier(Network([tiny()], 2)), plain_trainer(callbacks=[Watch()], num_sanity_val_steps=0)
    trainer.fit(module, small_batches(ct))
    trainer.test(module, small_batches(ct), verbose=False)
    assert seen.keys() == {"train", "validate", "test"}
    for outputs, batch in seen.values():
        assert torch.equal(outputs["label"], batch.label)
        torch.testing.assert_close(outputs["probabilities"], outputs["logits"].softmax(dim=1))


def test_metrics_equal_scikit_learns_where_a_predicted_class_has_no_samples():
    logits, labels = torch.rand(50, 3, generator=torch.Generator().manual_seed(0)), torch.arange(50) % 2
    own = MetricCollection({"f1": MulticlassF1Score(3), "recall": MulticlassRecall(3, average=None)})
    figures, recalls = score(logits, labels, own), recall_score(labels, logits.argmax(1), labels=[0, 1], average=None)
    assert figures["balanced_accuracy"] == pytest.approx(recalls.mean())
    assert [figures["recall_0"], figures["recall_1"]] == pytest.approx(recalls)
    assert figures["f1"] == pytest.approx(f1_score(labels, logits.argmax(1), average="macro"))


@pytest.mark.parametrize(
    ("name", "slow_to_fast"),
    [
        ("ranet:tiny_resnet", ["trunk.conv1.0", "trunk.layer1.0.conv1", "trunk.layer4.0.conv1", "upsample"]),
        ("test_vit", ["trunk.patch_embed.proj", "trunk.blocks.0.attn.qkv", "trunk.blocks.5.attn.qkv"]),
    ],
)
def test_layer_decay_slows_the_layers_by_their_depth(ct, name, slow_to_fast):
    network = Network([tiny(name)], 2)
    trainer = plain_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(Classifier(network, Optimization(lr=0.01, layer_decay=0.5)), small_batches(ct))
    rate = {weight: group["initial_lr"] for group in trainer.optimizers[0].param_groups for weight in group["params"]}
    rates = [rate[network.backbones[0].get_submodule(layer).weight] for layer in slow_to_fast]
    assert rates == sorted(set(rates))
    assert rate[network.output[1].weight] == 0.01
