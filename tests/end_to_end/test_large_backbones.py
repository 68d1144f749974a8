"""Whole runs that tune a vision transformer, pretrain it by MoCo, or name a published chest model."""

import shutil
import sys

import pytest
import torch

from chestlab import Predictor
from chestlab.experiments.training.callbacks import EpochRecord
from chestlab.lightning_modules.networks.transfer import read_weights
from tests.lightning_modules.families_of_transformers import publish
from tests.lightning_modules.networks.test_chest_models import publish_narrow
from tests.support.running import chestlab, read_json, results, smoke, succeed

TUNED = ("--network.adapter", "lora", "--network.tuned_blocks", 2, "--network.gradient_checkpointing", "true")


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["average", "best"])
def test_a_lora_run_resumes_exactly_and_its_model_needs_no_peft(ct, tmp_path, monkeypatch, keep):
    def words(name):
        stage = f"{{epochs: 4, keep: {keep}, optimizer: {{layer_decay: 0.8}}}}"
        return smoke(
            "finetune", ct, tmp_path / name, "--network.backbones", "tiny_vit", "--stages.finetune", stage, *TUNED
        )

    def interrupt(callback, trainer, module, record=EpochRecord.on_train_epoch_end):
        record(callback, trainer, module)
        if trainer.current_epoch == 2:
            raise OSError("power cut")

    succeed(*words("undisturbed"))
    with monkeypatch.context() as patch:
        patch.setattr(EpochRecord, "on_train_epoch_end", interrupt)
        assert "power cut" in chestlab(*words("cut")).err
    assert "resuming" in succeed(*words("cut"))
    assert results(tmp_path / "cut") == results(tmp_path / "undisturbed")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert len(Predictor(tmp_path / "cut").predict(ct)) == 90


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [(), TUNED])
def test_robust_gets_the_transformer_that_moco_trained(ct, tmp_path, tuning):
    network = f"{{backbones: ['{publish('dinov2', tmp_path / 'hub')}'], pretrained: true}}"
    moco = "{kind: moco, epochs: 2, batch_size: 8, hidden: 16}"
    succeed(
        *smoke("robust", ct, tmp_path / "run", "--lungs", "off", "--network", network, "--stages.moco", moco, *tuning)
    )

    def weight(file, end):
        (found,) = (value for key, value in read_weights(tmp_path / file).items() if key.endswith(end))
        return found

    files = ("hub/model.safetensors", "run/stages/moco/weights.safetensors", "run/model/weights.safetensors")
    published, pretrained, stored = (weight(file, "layer.1.attention.attention.value.weight") for file in files)
    assert 0 < (pretrained - published).abs().max() < 0.01
    assert torch.equal(stored, pretrained)


@pytest.mark.slow
def test_the_verdict_says_that_a_chest_model_has_seen_the_test_set(ct, second_ct, tmp_path, monkeypatch):
    publish_narrow("rad-dino", tmp_path / "download", monkeypatch)
    network = ("--network.backbones", "rad-dino", "--network.checkpoint", tmp_path / "download")
    said = succeed(*smoke("robust", ct, tmp_path / "run", "--lungs", "off", "--data.image_size", 42, *network))
    assert "trained on 518-pixel images, and data.image_size is 42" in said
    assert "RAD-DINO" not in " ".join(read_json(tmp_path / "run/metrics.json")["verdict"])

    public = shutil.copytree(second_ct, tmp_path / "PadChest")
    succeed("evaluate", tmp_path / "run", "--data", public, "--out", tmp_path / "scored", "--other-patients")
    verdict = read_json(tmp_path / "scored/metrics.json")["verdict"]
    assert any("RAD-DINO was pretrained on PadChest, and 60 of the 60 test images" in one for one in verdict)


@pytest.mark.parametrize(("recipe", "options"), [("probe", ()), ("finetune", ("--network.frozen", "true"))])
def test_tuning_is_refused_where_nothing_trains_the_backbone(ct, tmp_path, recipe, options):
    assert "no stage of this run trains the backbones" in chestlab(*smoke(recipe, ct, tmp_path, *TUNED, *options)).err
