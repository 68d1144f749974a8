"""LoRA, frozen blocks and gradient checkpointing, on each kind of backbone."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from chestlab.errors import ChestlabError
from chestlab.lightning_modules import Classifier, Network, Optimization, Tuning, create_backbone, tuned
from chestlab.lightning_modules.networks.depths import layer_depths
from tests.lightning_modules.families_of_transformers import FAMILIES, publish
from tests.lightning_modules.training import changed, plain_trainer, snapshot

IMAGES = torch.rand(4, 1, 32, 32, generator=torch.Generator().manual_seed(0))
LORA = Tuning(adapter="lora", lora_rank=2)


class Attends(nn.Module):
    """`MultiheadAttention` reads the weight of its output layer, and this module that of `skipped`."""

    def __init__(self):
        super().__init__()
        self.embed, self.used, self.skipped = nn.Conv2d(1, 16, 8, 8), nn.Linear(16, 16), nn.Linear(16, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, images):
        tokens = self.used(self.embed(images).flatten(2).mT) @ self.skipped.weight
        return self.attention(tokens, tokens, tokens)[0]


def network_of(name, folder, blocks=()):
    source = publish(name, folder) if name in FAMILIES else name
    torch.manual_seed(0)
    return Network([create_backbone(source, pretrained=name in FAMILIES, image_size=32, blocks=blocks)], 2)


def take_a_step(network):
    network.train()(IMAGES).square().sum().backward()
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    assert all(weight.grad is not None for weight in trained), "DDP would wait for these"
    torch.optim.Adam(trained, lr=0.01).step()


@pytest.mark.parametrize(
    "name", ["tiny_vit", "ranet:tiny_resnet", "test_convnext", "dinov2", "siglip_vision_model", f"{__name__}:Attends"]
)
def test_lora_trains_low_rank_updates_and_merges_them_into_a_plain_network(name, tmp_path):
    network = network_of(name, tmp_path)
    trunk = network.backbones[0].trunk
    before, trainable = snapshot(trunk), [weight.requires_grad for weight in network.parameters()]
    with tuned(network, LORA):
        take_a_step(network)
        adapted = network.eval()(IMAGES)
    torch.testing.assert_close(network(IMAGES), adapted, atol=1e-4, rtol=1e-4)
    after = snapshot(trunk)
    assert list(after) == list(before)
    assert trainable == [weight.requires_grad for weight in network.parameters()]
    updates = [(after[key] - before[key]).flatten(1) for key in changed(before, after)]  # so no bias or statistic
    assert updates
    assert all(torch.linalg.matrix_rank(update, atol=1e-5) <= 2 for update in updates)


@pytest.mark.parametrize("adapter", [None, "lora"])
@pytest.mark.parametrize(
    ("name", "blocks", "last_two"),
    [
        ("tiny_vit", [], ("blocks.1.", "blocks.2.", "norm.")),
        ("tiny_vit", [1, 2], ("blocks.0.", "blocks.1.", "norm.")),
        ("tiny_resnet", [], ("layer3.", "layer4.")),
        ("siglip_vision_model", [], ("layers.1.", "layers.2.", "post_layernorm.")),
    ],
)
def test_only_the_last_blocks_change(name, blocks, last_two, adapter, tmp_path):
    network = network_of(name, tmp_path, blocks)
    before = snapshot(network.backbones)
    with tuned(network, Tuning(tuned_blocks=2, adapter=adapter)):
        take_a_step(network)
    moved = changed(before, snapshot(network.backbones))
    assert [key for key in moved if not any(block in key for block in last_two)] == []
    assert all(any(block in key for key in moved) for block in last_two[:2])


@pytest.mark.parametrize(
    ("name", "blocks"),
    [("tiny_vit", []), ("tiny_vit", [1, 3]), ("ranet:tiny_resnet", []), ("dinov2", [1, 3]), ("siglip", [])],
)
def test_checkpointing_keeps_fewer_activations_and_gives_the_same_gradients(name, blocks, tmp_path):
    def step(**settings):
        network, kept = network_of(name, tmp_path, blocks), []
        with tuned(network, Tuning(tuned_blocks=2, **settings)):
            with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.numel()) or one, lambda one: one):
                loss = network.train()(IMAGES).square().sum()
            loss.backward()
        return sum(kept), [weight.grad for weight in network.parameters() if weight.grad is not None]

    (all_kept, expected), (kept, gradients) = step(), step(gradient_checkpointing=True)
    assert kept < 0.8 * all_kept
    torch.testing.assert_close(gradients, expected)


@pytest.mark.parametrize("name", ["tiny_vit", "dinov2"])
def test_layer_decay_gives_each_blocks_adapters_one_depth(name, tmp_path):
    network = network_of(name, tmp_path)
    with tuned(network, LORA):
        depths = list(layer_depths(network).values())
    assert depths.count(1) == depths.count(2) == depths.count(3) == len(depths) / 3


def test_a_checkpoint_with_adapters_loads_by_itself(tmp_path):
    network, trainer = network_of("tiny_vit", tmp_path), plain_trainer(accelerator="cpu", limit_val_batches=0)
    with tuned(network, LORA):
        trainer.fit(
            Classifier(network, Optimization(lr=0.1)), DataLoader(TensorDataset(IMAGES, torch.arange(4) % 2), 2)
        )
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = Classifier.load_from_checkpoint(tmp_path / "a.ckpt")
    torch.testing.assert_close(loaded.eval()(IMAGES), network.eval()(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "tuning", "message"),
    [
        ("tiny_vit", Tuning(tuned_blocks=4), "has 3 blocks"),
        ("dinov2", Tuning(tuned_blocks=4), "has 3 blocks"),
        ("resnet", Tuning(gradient_checkpointing=True), "does not support gradient checkpointing"),
        (f"{__name__}:Attends", Tuning(gradient_checkpointing=True), "does not support gradient checkpointing"),
        ("tests.lightning_modules.test_restoring:GreyNet", LORA, "no plain Linear or Conv2d"),
    ],
)
def test_what_a_backbone_does_not_support_is_refused(name, tuning, message, tmp_path):
    with pytest.raises(ChestlabError, match=message), tuned(network_of(name, tmp_path), tuning):
        pass


def test_lora_without_peft_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ChestlabError, match=r"\[lora\]"), tuned(network_of("tiny_vit", tmp_path), LORA):
        pass
