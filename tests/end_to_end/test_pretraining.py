"""`chestlab run pretrain`, and the runs that start from its backbone."""

import shutil

import pandas as pd
import pytest
import safetensors.torch
import torch

from chestlab.experiments.config.recipes import dump_config, load_config
from chestlab.experiments.store.folder import CHECKPOINT
from chestlab.lightning_modules.multitask import MultiTask
from tests.support.chests import write_sets_with_own_labels, write_xrays
from tests.support.running import COMPLETE, Job, chestlab, read_json, results, smoke, succeed, wandb_records

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_sets_with_own_labels(tmp_path_factory.mktemp("sets"))


def command(data, out, *options):
    settings = ["--split.probe_sites", "west", "--stages.multitask.columns", "Years", "--split.val", 0.3]
    settings += ["--stages.multitask.epochs", 16, "--stages.multitask.optimizer.lr", 0.01]
    return smoke("pretrain", data[0], out, "--unlabeled", data[1], *settings, *options)


@pytest.fixture(scope="module")
def pretrained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("pretrained")
    network = ["--network.backbones", "tiny_resnet", "--network.blocks", "[]", "--data.image_size", 64]
    succeed(*command(data, out, *network, "--wandb", "project"))
    return out


def test_pretraining_learns_each_task_and_logs_a_probe_at_a_site_it_never_saw(data, pretrained):
    assert all((pretrained / name).is_file() for name in COMPLETE)
    metrics = read_json(pretrained / "metrics.json")
    assert (set(metrics["trained_on"]), metrics["probe_sites"]) == ({"east", "ward", "loose"}, ["west"])
    assert list(metrics["test"]) == ["east", "ward", "ward, Years"]
    history = pd.read_csv(pretrained / "stages/multitask/history.csv")
    assert metrics["test"]["ward"]["value"] > 0.75
    assert metrics["probe"]["across_sites"]["after"] > max(0.85, metrics["probe"]["across_sites"]["before"])
    assert metrics["probe"]["across_sites"]["after"] == pytest.approx(history["probe/across_sites_auc"].iloc[-1])
    records = wandb_records(pretrained)[0]
    logged = {key for one in records if one["type"] == "history" for key in one["history"]["item"]}
    logged |= {key for one in records if one["type"] == "summary" for key in one["summary"].get("update", {})}
    assert {"moco/probe/across_sites_auc", "multitask/probe/across_sites_gain", "test/ward/auc"} <= logged

    module = MultiTask.load_from_checkpoint(pretrained / "stages/multitask" / CHECKPOINT)
    assert module.eval()(torch.rand(1, 1, 64, 64)).shape == (1, 2 + 3 + 1)

    before = results(pretrained)
    (pretrained / "metrics.json").unlink()
    assert "Stage multitask: already done" in succeed("run", pretrained / "config.yaml", "--out", pretrained)
    assert results(pretrained) == before


def test_robust_takes_the_backbone_with_its_segmenter_and_its_lesion_output(pretrained, tmp_path):
    clinic = write_xrays(tmp_path / "clinic", 12, 5000)
    printed = succeed(*smoke("robust", clinic, tmp_path / "run", "--network.checkpoint", pretrained, "--folds", 2))
    assert "saw other images" not in printed
    lesions = read_json(tmp_path / "run/metrics.json")["lesions"]
    assert lesions["lesion_map_peak_in_lesion"] > 3 * lesions["chance_in_lungs"]
    assert "On the right, the lesion map" in (tmp_path / "run/report.html").read_text()
    theirs, ours = (
        safetensors.torch.load_file(run / "model/weights.safetensors") for run in (pretrained, tmp_path / "run")
    )
    for key in ("backbones.0.trunk.layer2.0.conv1.weight", "backbones.0.lesion_output.weight"):
        assert theirs[key].any() and torch.equal(ours[f"decisions.0.network.{key}"], theirs[key])
    assert "views.0.finder." + next(key for key in theirs if key.startswith("finder."))[len("finder.") :] in ours


def test_a_later_run_tests_no_image_of_the_pretraining_and_says_that_the_site_was_seen(data, pretrained, tmp_path):
    east = shutil.copytree(data[0].parent / "east", tmp_path / "east")
    succeed(*smoke("finetune", east, tmp_path / "run", "--network.checkpoint", pretrained))
    before, now = (pd.read_csv(run / "splits.csv").set_index("id")["split"] for run in (pretrained, tmp_path / "run"))
    assert set(before[now.index[now == "test"]]) == {"test"}
    assert any("saw other images" in line for line in read_json(tmp_path / "run/metrics.json")["verdict"])


@pytest.mark.parametrize("recipe", ["probe", "finetune", "tsrnet", "hierarchical", "robust"])
def test_every_recipe_takes_the_backbones_settings_unless_the_user_gives_others(pretrained, recipe):
    config = load_config(recipe, {"network": {"checkpoint": str(pretrained)}})
    assert (config.network.names, config.network.blocks, config.data.image_size) == (["tiny_resnet"], [], 64)
    assert (config.lungs, config.data.masks) == ("mask", pretrained)
    assert config.network.lesion_output == (recipe in ("probe", "robust"))  # the others train the network
    own = load_config(recipe, {"network": {"checkpoint": str(pretrained)}, "lungs": "off", "data": {"image_size": 96}})
    assert (own.lungs, own.data.masks, own.data.image_size) == ("off", None, 96)


def test_a_linear_head_gets_a_stronger_penalty_on_a_backbone_that_learnt_labels(pretrained, tmp_path):
    def alpha(recipe, **head):
        settings = {"network": {"checkpoint": str(pretrained)}, "stages": {"head": head}}
        return load_config(recipe, settings).stages["head"].alpha

    assert (alpha("robust"), alpha("robust", alpha=7), alpha("tsrnet")) == (1000, 7, "auto")
    stored = dump_config(load_config("robust", {"network": {"checkpoint": str(pretrained)}}))
    (tmp_path / "config.yaml").write_text(stored)
    assert load_config(str(tmp_path / "config.yaml")).stages["head"].alpha == 1000  # not raised again on a resume


def test_a_backbone_is_no_classifier(data, pretrained, tmp_path):
    outcome = chestlab("predict", pretrained, data[1], "--out", tmp_path / "out.csv")
    assert outcome.code and "--network.checkpoint" in outcome.err


def test_moco_alone_makes_a_backbone_from_images_without_labels(data, tmp_path):
    succeed("run", "pretrain", "--profile", "smoke", "--unlabeled", data[1], "--lungs", "off", "--out", tmp_path / "a")
    assert [stage.name for stage in (tmp_path / "a/stages").iterdir()] == ["moco"]
    succeed(*smoke("tsrnet", data[0].parent / "east", tmp_path / "b", "--network.checkpoint", tmp_path / "a"))


def test_on_two_ranks_a_killed_run_resumes_and_keeps_the_probes_starting_value(data, tmp_path):
    words = command(data, tmp_path, "--devices", 2, "--network.adapter", "lora", "--stages.moco", "null")
    words[words.index("--unlabeled") : words.index("--unlabeled") + 2] = []
    with Job(words) as job:
        job.wait_for("epoch 8/16")
    with Job(words) as job:
        assert ", resuming" in job.succeed() and "before training" not in job.log
    history = pd.read_csv(tmp_path / "stages/multitask/history.csv")
    starts = history["probe/within_site_auc"] - history["probe/within_site_gain"]
    assert len(history) == 16 and starts.std() < 1e-6
