"""A checkpoint keeps its own normalisation, and `network.blocks` is never ignored in silence."""

import json
import shutil

import pytest
import timm

from chestlab.errors import ChestlabError
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.model.first_weights import first_network, normalisation_key, weights_hash
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.stages.weights import check_steps
from tests.lightning_modules.families_of_transformers import publish

OWN = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}


def statistics(name, checkpoint):
    settings = NetworkSettings(backbones=name, checkpoint=checkpoint)
    assert weights_hash(settings)
    backbone = first_network(settings, 32, [], [0]).backbones[0]
    return pytest.approx(backbone.mean.flatten().tolist() + backbone.std.flatten().tolist())


@pytest.mark.parametrize(
    ("file", "content"), [("preprocessor_config.json", OWN), ("processor_config.json", {"image_processor": OWN})]
)
def test_siglip_keeps_the_normalisation_of_its_name_or_of_its_checkpoints_folder(tmp_path, file, content):
    name, own = publish("siglip", tmp_path / "named"), [0.1, 0.2, 0.3, 0.5, 0.5, 0.5]
    download = shutil.copytree(tmp_path / "named", tmp_path / "download")
    alone = (tmp_path / "named/model.safetensors").rename(tmp_path / "alone.safetensors")
    (download / file).write_text(json.dumps(content))
    assert statistics(name, download) == own
    assert statistics(name, download / "model.safetensors") == own
    assert statistics(name, alone) == [0.485, 0.456, 0.406, 0.229, 0.224, 0.225]
    assert normalisation_key(NetworkSettings(backbones=name, checkpoint=alone)) == []
    shutil.copy(download / file, tmp_path / "named")
    assert statistics(name, alone) == own
    (download / file).write_text("{")
    with pytest.raises(ChestlabError, match="normalisation is unknown"):
        statistics(name, download)


def test_a_download_of_timm_keeps_its_normalisation_under_a_plain_name(tmp_path):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6)})
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    assert statistics("test_resnet", tmp_path) == [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]


def test_blocks_that_no_backbone_can_use_are_refused_unless_they_are_the_recipes(ct, capsys):
    def check(recipe, **network):
        settings = {"profile": "smoke", "lungs": "off", "data": {"path": ct}, "network": network}
        check_steps(make_plan(load_config(recipe, settings)).steps)

    with pytest.raises(ChestlabError, match="unlike tiny_resnet"):
        check("probe", blocks=[1])
    check("probe", blocks=[1], backbones=["tiny_resnet", "tiny_vit"])
    check("robust", backbones=["tiny_resnet"])
    assert "The whole network is used" in capsys.readouterr().out
