import shutil

import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.phantoms import write_xray_phantoms
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.run.products import PRODUCTS
from chestlab.lightning_modules.networks.view import View
from tests.support.running import COMPLETE, read_json, results, smoke, succeed


def stages(run):
    return sorted(path.name for path in (run / "stages").iterdir())


def test_the_demo_goes_through_every_stage_and_learns(demo):
    out, printed = demo
    assert stages(out / "tsrnet") == ["features", "finetune", "head", "moco_target", "moco_unlabeled", "pretrain"]
    assert stages(out / "hierarchical") == ["finetune.pneumonia", "finetune.root"]
    assert stages(out / "robust") == ["features", "head", "lungs"]
    for recipe in ("tsrnet", "hierarchical", "robust"):
        metrics = read_json(out / recipe / "metrics.json")
        assert metrics["test"]["auc"] > 0.9
        assert metrics["synthetic"]
    assert printed.count("SYNTHETIC DATA") == 3
    reports = "".join(file.read_text() for file in out.glob("*/report.html"))
    for words in ("Network + head", "Network alone", "covid against the rest"):
        assert words in reports


def test_the_run_folder_holds_what_it_promises(small_run, ct):
    assert all((small_run / name).is_file() for name in COMPLETE)
    splits, predictions = pd.read_csv(small_run / "splits.csv"), pd.read_csv(small_run / "predictions.csv")
    assert list(splits.columns) == ["id", "path", "label", "group", "split"]
    assert sorted(ct / path for path in splits["path"]) == sorted(ct.rglob("*.png"))
    assert list(predictions.columns) == [
        *("id", "label", "predicted", "p_covid", "p_non_covid"),
        *("unfamiliar", "above_threshold", "path", "group", "patient"),
    ]
    assert predictions["id"].tolist() == splits["id"][splits["split"] == "test"].tolist()
    metrics = read_json(small_run / "metrics.json")
    assert (metrics["format"], metrics["split"], metrics["positive"]) == (4, "grouped", "covid")
    assert metrics["test"]["accuracy"] == pytest.approx((predictions["label"] == predictions["predicted"]).mean())
    assert metrics["test"]["auc"] == pytest.approx(
        roc_auc_score(predictions["label"] == "covid", predictions["p_covid"])
    )
    assert metrics["intervals"].keys() == metrics["test"].keys() - {"n"}
    assert sorted(path.name for path in (small_run / "model").iterdir()) == [
        "README.md",
        "model.json",
        "weights.safetensors",
    ]
    checkpoints = list(small_run.rglob("*.ckpt"))
    assert len(checkpoints) == 2  # one for each stage that trained
    assert all("optimizer_states" in torch.load(path, weights_only=True) for path in checkpoints)


def test_running_config_yaml_repeats_the_run(small_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed("run", small_run / "config.yaml")
    (again,) = (tmp_path / "runs").iterdir()
    assert results(again) == results(small_run)
    assert "already done" in succeed("run", small_run / "config.yaml")


@pytest.mark.parametrize("profile", ["full", "cpu", "smoke"])
@pytest.mark.parametrize("recipe", sorted(set(shipped("recipe")) - {"lungs"}))
def test_every_recipe_has_every_profile_and_only_smoke_shrinks_the_network(recipe, profile):
    config = load_config(recipe, {"profile": profile})
    assert config.network.pretrained == (profile != "smoke")
    is_smaller = profile == "smoke" or (recipe, profile) == ("pretrain", "cpu")  # whose full size needs GPUs
    assert (config.network.backbones != load_config(recipe).network.backbones) == is_smaller


@pytest.mark.parametrize("profile", ["full", "cpu", "smoke"])
@pytest.mark.parametrize("recipe", shipped("recipe"))
def test_only_the_paper_recipes_split_at_random_or_leave_data_unused(recipe, profile):
    split = load_config(recipe, {"profile": profile}).split
    assert (split.kind == "random") == recipe.endswith("-paper")
    assert (split.draw is not None) == (recipe == "hierarchical-paper" and profile != "smoke")


def test_the_paper_recipes_keep_the_papers_settings():
    tsrnet, hierarchical = load_config("tsrnet-paper"), load_config("hierarchical-paper")
    moco, training = tsrnet.stages["moco_target"], hierarchical.stages["finetune"]
    assert (moco.momentum, moco.queue_size, tsrnet.stages["head"].components) == (0.999, 512, 4)
    assert (training.optimizer.name, training.optimizer.lr, training.batch_size, training.epochs) == (
        "sgd",
        1e-4,
        20,
        50,
    )
    assert hierarchical.split.draw.counts == {"train": 400, "val": 100, "test": 100}
    assert not any(one.evaluation.mirror or one.network.view != View() for one in (tsrnet, hierarchical))


@pytest.mark.parametrize("recipe", ["tsrnet-paper", "hierarchical-paper"])
def test_a_paper_recipe_runs_and_says_that_its_split_is_random(recipe, ct, xray, tmp_path):
    printed = succeed(*smoke(recipe, ct if "tsrnet" in recipe else xray, tmp_path))
    assert "Random split (the papers' protocol" in printed and "The split is random" in printed
    assert read_json(tmp_path / "metrics.json")["recipe"] == recipe


@pytest.mark.device
@pytest.mark.parametrize(("recipe", "expected"), [("finetune", ["finetune"]), ("probe", ["features", "head"])])
def test_the_baseline_recipes_run_and_a_random_split_is_labelled(ct, tmp_path, recipe, expected):
    printed = succeed(*smoke(recipe, ct, tmp_path, "--split", "random"))
    assert stages(tmp_path) == expected
    assert read_json(tmp_path / "metrics.json")["split"] == "random"
    for text in (printed, (tmp_path / "report.html").read_text(), (tmp_path / "model/model.json").read_text()):
        assert "random split (the papers" in text.lower()


def test_no_stage_reads_a_test_image_even_through_another_set(ct, second_ct, small_run, tmp_path, monkeypatch):
    splits = pd.read_csv(small_run / "splits.csv")
    test = splits[splits["split"] == "test"]
    other = shutil.copytree(second_ct, tmp_path / "other")
    Image.open(ct / test["path"].iloc[0]).resize((99, 99)).save(other / "covid/copy.jpg")
    read, pixels, finish = set(), ImageSet.pixels, PRODUCTS["classifier"].finish

    def watched(images, positions):
        read.update(
            images.rows["path"].to_numpy()[positions]
            if images.table.root == other
            else images.rows["id"].to_numpy()[positions]
        )
        return pixels(images, positions)

    def finish_unwatched(*arguments):
        monkeypatch.setattr(ImageSet, "pixels", pixels)
        finish(*arguments)

    monkeypatch.setattr(ImageSet, "pixels", watched)
    monkeypatch.setitem(PRODUCTS, "classifier", PRODUCTS["classifier"]._replace(finish=finish_unwatched))
    printed = succeed(*smoke("tsrnet", ct, tmp_path / "run", "--unlabeled", other, "--pretrain-data", other))
    assert "images of the unlabelled set: they show validation or test" in printed
    assert "images of the pretraining set: they show validation or test" in printed
    assert len(read) > 100
    assert not read & {*test["id"], "covid/copy.jpg"}


def test_other_test_labels_change_no_weight(ct, tmp_path):
    paths = sorted(ct.rglob("*.png"))
    for name, swap in [("honest", {}), ("swapped", {"covid": "non_covid", "non_covid": "covid"})]:
        rows = []
        for number, path in enumerate(paths):
            split, label = ["train", "train", "val", "test"][number // 3 % 4], path.parts[-3]
            rows.append({"path": path, "label": swap.get(label, label) if split == "test" else label, "split": split})
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv")
        succeed(*smoke("tsrnet", tmp_path / f"{name}.csv", tmp_path / name))
    for name in ("model/weights.safetensors", "model/model.json"):
        assert (tmp_path / "honest" / name).read_bytes() == (tmp_path / "swapped" / name).read_bytes()


def test_a_first_stage_miss_counts_end_to_end(xray, tmp_path):
    succeed(*smoke("hierarchical", xray, tmp_path))
    metrics, table = read_json(tmp_path / "metrics.json"), pd.read_csv(tmp_path / "predictions.csv")
    ill, called_ill = table["label"] != "normal", table["predicted"] != "normal"
    assert called_ill.tolist() == (table["p_normal"] < 0.5).tolist()
    assert metrics["nodes"]["root"]["accuracy"] == pytest.approx((ill == called_ill).mean())
    second_right = (table["p_covid"] > table["p_viral_pneumonia"]) == (table["label"] == "covid")
    assert metrics["nodes"]["pneumonia"]["accuracy"] == pytest.approx(second_right[ill].mean())
    assert metrics["test"]["accuracy"] == pytest.approx(((ill == called_ill) & (second_right | ~ill)).mean())
    is_covid = table["label"] == "covid"
    assert metrics["positive_vs_rest"]["recall"] == pytest.approx((table["predicted"][is_covid] == "covid").mean())


@pytest.mark.device
def test_the_parts_combine_by_config_alone(tmp_path):
    classes = ["covid", "normal", "viral_pneumonia", "lung_opacity"]
    data = write_xray_phantoms(tmp_path / "data", patients=15, classes=classes, size=48)
    (tmp_path / "mine.yaml").write_text(
        """
        extends: hierarchical
        stages:
          moco: {kind: moco, backbone: tiny_densenet, epochs: 1, batch_size: 8, hidden: 16}
          finetune:
            nodes:
              root: {network: {frozen: true}}
              pneumonia: {network: {backbones: ["ranet:tiny_resnet"]}, epochs: 1}
          head: {kind: head, only: [pneumonia], classifier: snn, hidden: 20}
        """
    )
    run = tmp_path / "run"
    succeed(*smoke(tmp_path / "mine.yaml", data, run))
    nodes = ["finetune.other_pneumonia", "finetune.pneumonia", "finetune.root"]
    assert stages(run) == ["features.pneumonia", *nodes, "head.pneumonia", "moco"]
    cards = read_json(run / "model/model.json")["nodes"]
    assert [(len(card["network"]["backbones"]), len(card["head"])) for card in cards] == [(2, 0), (1, 3), (2, 0)]
    pretrained, frozen = (
        load_file(run / "stages" / name / "weights.safetensors") for name in ("moco", "finetune.root")
    )
    assert all(
        torch.equal(value, frozen[key.replace("backbones.0", "backbones.1")]) for key, value in pretrained.items()
    )


def test_a_foreign_moco_checkpoint_initialises_the_backbone(small_run, ct, tmp_path):
    trained = load_file(small_run / "stages/finetune/weights.safetensors")
    trunk = {key: value for key, value in trained.items() if ".trunk." in key}
    torch.save(
        {"state_dict": {k.replace("backbones.0.trunk", "encoder_q"): v for k, v in trunk.items()}}, tmp_path / "a.ckpt"
    )
    succeed(*smoke("probe", ct, tmp_path / "run", "--network.checkpoint", tmp_path / "a.ckpt"))
    model = load_file(tmp_path / "run/model/weights.safetensors")
    assert all(torch.equal(value, model[f"decisions.0.network.{key}"]) for key, value in trunk.items())
