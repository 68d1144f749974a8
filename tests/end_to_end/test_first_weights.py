"""Starting from files, from hubs and from earlier runs."""

import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import chestlab
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.errors import ChestlabError
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.first_weights import first_network
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.stages.weights import starting_network
from chestlab.experiments.store.tables import read_csv
from tests.support.running import read_json, smoke, succeed, succeed_in_process

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "/nonexistent"}


def same_weights(ours, theirs):
    return all(torch.equal(value, theirs[key]) for key, value in ours.items())


def test_each_backbone_starts_from_its_own_file_and_nothing_is_downloaded(tmp_path):
    sources = [timm.create_model(name).state_dict() for name in ("resnet10t", "test_efficientnet")]
    save_file(sources[0], tmp_path / "first")
    torch.save({"model": {f"module.{key}": value for key, value in sources[1].items()}}, tmp_path / "second.pth")
    files = f"{tmp_path / 'first'},{tmp_path / 'second.pth'}"
    settings = NetworkSettings(backbones="ranet:resnet10t,test_efficientnet", checkpoint=files)
    for backbone, source in zip(first_network(settings, 32, [], [0, 1]).backbones, sources, strict=True):
        assert same_weights(backbone.trunk.state_dict(), source)
    with pytest.raises(ChestlabError, match="cannot start the backbone test_efficientnet"):
        first_network(NetworkSettings(backbones="test_efficientnet", checkpoint=tmp_path / "first"), 32, [], [0])


def test_a_checkpoint_that_is_replaced_during_a_run_is_refused_by_name(ct, tmp_path):
    save_file(timm.create_model("resnet10t").state_dict(), file := tmp_path / "start.safetensors")
    network = {"backbones": "resnet10t", "checkpoint": file}
    step = make_plan(load_config("probe", {"profile": "smoke", "data": {"path": ct}, "network": network})).steps[0]
    assert step.key
    save_file(timm.create_model("resnet10t").state_dict(), file)
    cluster = Cluster(torch.device("cpu"))
    with pytest.raises(ChestlabError, match=r"were changed.*start\.safetensors"):
        starting_network(step, Context(None, cluster, None, FeatureStore(cluster)))


def test_a_deeper_network_is_refused_and_a_transformer_of_another_size_is_resized(tmp_path):
    save_file(timm.create_model("resnet34").state_dict(), tmp_path / "deep")
    with pytest.raises(ChestlabError, match="larger network"):
        first_network(NetworkSettings(backbones="resnet18", checkpoint=tmp_path / "deep"), 32, [], [0])
    save_file(source := timm.create_model("test_vit").state_dict(), tmp_path / "vit")
    trunk = (
        first_network(NetworkSettings(backbones="test_vit", checkpoint=tmp_path / "vit"), 64, [], [0])
        .backbones[0]
        .trunk
    )
    assert torch.equal(trunk.blocks[0].attn.qkv.weight, source["blocks.0.attn.qkv.weight"])


def save_timm_folder(folder):
    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return f"local-dir:{folder}", "trunk.conv1.0.weight", model.conv1[0].weight


def save_transformers_folder(folder):
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = ViTModel(ViTConfig(**sizes, image_size=48, patch_size=8))
    model.save_pretrained(folder)
    return f"transformers:{folder}", "trunk.model.embeddings.cls_token", model.embeddings.cls_token


@pytest.mark.parametrize("save", [save_timm_folder, save_transformers_folder])
def test_a_downloaded_model_is_trained_and_stored_without_its_folder(ct, tmp_path, save):
    name, key, weight = save(tmp_path / "secret-place" / "model")
    network = {"backbones": name, "pretrained": True, "frozen": True}
    run = chestlab.run("finetune", data=ct, profile="smoke", out=tmp_path / "run", settings={"network": network})
    shutil.rmtree(tmp_path / "secret-place")
    assert torch.equal(
        load_file(run.path / "model/weights.safetensors")[f"decisions.0.network.backbones.0.{key}"], weight
    )
    for stored in ("model/model.json", "run.json"):
        assert "secret-place" not in (run.path / stored).read_text()
    table = chestlab.Predictor(run.path).predict([ct / path for path in run.predictions.column("path")])
    assert table["p_covid"].tolist() == pytest.approx(run.predictions.probability[:, 0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ranet:hf-hub:timm/resnet18.a1_in1k", "transformers:facebook/dinov2-small"])
def test_a_model_from_a_hub_learns_and_then_needs_no_network(ct, tmp_path, name):
    options = ["--network.backbones", name, "--network.pretrained", "true", "--data.image_size", 84]
    succeed(*smoke("probe", ct, tmp_path / "run", *options))
    assert read_json(tmp_path / "run/metrics.json")["test"]["auc"] > 0.8
    succeed_in_process(["export", tmp_path / "run", "--out", tmp_path / "m.onnx"], env=OFFLINE)


def test_a_stored_model_cannot_make_us_download(small_run, tmp_path):
    model = shutil.copytree(small_run / "model", tmp_path / "model")
    card = read_json(model / "model.json")
    card["nodes"][0]["network"]["backbones"] = [f"local-dir:{tmp_path}"]
    (model / "model.json").write_text(json.dumps(card))
    with pytest.raises(ChestlabError, match="needs a download"):
        chestlab.Predictor(model)


def test_an_earlier_run_hands_on_its_whole_network_or_only_its_backbone(small_run):
    settings = NetworkSettings(backbones="ranet:tiny_resnet", checkpoint=small_run)
    trained = load_file(small_run / "stages/finetune/weights.safetensors")
    assert same_weights(first_network(settings, 32, ["covid", "non_covid"], [0]).state_dict(), trained)
    other = first_network(settings, 32, ["a", "b"], [0]).state_dict()
    assert [key for key, value in other.items() if not torch.equal(value, trained[key])] == [
        "output.1.weight",
        "output.1.bias",
    ]


@pytest.fixture(scope="module")
def grown(ct, tmp_path_factory):
    data = shutil.copytree(ct, tmp_path_factory.mktemp("grown") / "data")
    return write_ct_phantoms(data, patients=8, slices=3, size=64, seed=5)


@pytest.mark.parametrize("part", ["", "model", "stages/finetune/weights.safetensors"])
@pytest.mark.parametrize("seed", [1, 2])
def test_what_the_earlier_run_saw_is_not_tested(small_run, grown, part, seed):
    settings = {"profile": "smoke", "seed": seed, "data": {"path": grown}, "network": {"checkpoint": small_run / part}}
    data, before = make_plan(load_config("tsrnet", settings)).data, read_csv(small_run / "splits.csv")
    test = data.split.part("test").rows
    assert not set(test["group"]) & set(before["group"][before["split"] != "test"])
    assert test.groupby("label")["group"].nunique().min() >= 3
    assert "Kept out of the test set" in " ".join(data.notices)
    val = data.split.part("val").rows
    assert not set(val["group"]) & set(before["group"][before["split"] == "train"])
    assert val.groupby("label")["group"].nunique().min() >= 2


def test_on_the_same_data_and_seed_the_earlier_runs_split_stands(small_run, ct):
    settings = {"profile": "smoke", "data": {"path": ct}, "network": {"checkpoint": small_run}}
    data = make_plan(load_config("tsrnet", settings)).data
    assert data.split.images.rows["split"].tolist() == read_csv(small_run / "splits.csv")["split"].tolist()
    assert "Kept out" not in " ".join(data.notices)


def test_a_nested_split_also_leaves_out_what_the_real_test_set_takes_in_exchange(small_run, grown):
    settings = {"profile": "smoke", "seed": 1, "data": {"path": grown}, "network": {"checkpoint": small_run}}
    real, nested = (
        make_plan(load_config("tsrnet", settings | {"split": {"nested": is_nested}})).data.split
        for is_nested in (False, True)
    )
    assert set(real.part("test").rows["id"]) <= set(nested.part("unused").rows["id"])


def test_evaluate_leaves_out_what_either_run_saw(small_run, ct, second_ct, tmp_path):
    later = chestlab.run(
        "finetune", data=second_ct, profile="smoke", out=tmp_path / "run", settings={"network.checkpoint": small_run}
    )
    scored = chestlab.evaluate(later, ct, out=tmp_path / "scored")
    assert scored.predictions.column("id").tolist() == read_csv(small_run / "predictions.csv")["id"].tolist()
