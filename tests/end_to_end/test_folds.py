"""Runs with folds, sites left out, and subgroups."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import chestlab
from chestlab.experiments.model.gradcam import grad_cams
from chestlab.lightning_modules.networks import Network, create_backbone
from tests.end_to_end.test_using_a_model import model_input
from tests.support.running import chestlab as command
from tests.support.running import read_json, results, smoke, succeed, succeed_in_process, wandb_records


@pytest.fixture(scope="module")
def folded(tmp_path_factory, ct, second_ct):
    out = tmp_path_factory.mktemp("folded")
    words = smoke("tsrnet", ct, out, "--folds", 3, "--unlabeled", second_ct, "--stages.moco_target", "null")
    return out, words, succeed(*words)


def test_each_sample_is_scored_once_by_the_fold_that_did_not_see_it(folded, ct):
    out, _, printed = folded
    table, metrics = pd.read_csv(out / "predictions.csv"), read_json(out / "metrics.json")
    assert sorted(table["path"]) == sorted(str(file.relative_to(ct)) for file in ct.rglob("*.png"))
    for fold, rows in table.groupby("fold"):
        splits, own = (pd.read_csv(out / f"folds/{fold}" / name) for name in ("splits.csv", "predictions.csv"))
        assert not set(rows["group"]) & set(splits["group"][splits["split"] != "test"])
        assert rows["p_covid"].tolist() == pytest.approx(own["p_covid"].tolist())
        assert rows["above_threshold"].tolist() == own["above_threshold"].tolist()
        assert metrics["folds"][fold]["accuracy"] == pytest.approx((rows["label"] == rows["predicted"]).mean())
    assert metrics["test"]["auc"] == pytest.approx(roc_auc_score(table["label"] == "covid", table["p_covid"]))
    assert metrics["operating_point"]["recall"] == table["above_threshold"][table["label"] == "covid"].mean()
    assert (printed.count("Stage moco_unlabeled\n"), printed.count("moco_unlabeled: reused")) == (1, 2)
    assert "only fold" not in printed


@pytest.mark.slow
def test_the_model_is_the_mean_of_the_folds_everywhere(folded, ct, xray, tmp_path):
    out, files = folded[0], sorted(xray.rglob("*.png"))[:4]
    predictor = chestlab.Predictor(shutil.copytree(out / "model", tmp_path / "moved"), "cpu")
    members = [chestlab.Predictor(out / f"folds/{fold}").predict(files)["p_covid"] for fold in range(3)]
    assert predictor.predict(files)["p_covid"].tolist() == pytest.approx(np.mean(members, axis=0), abs=1e-5)
    images = model_input(predictor, files)
    succeed("export", out, "--out", tmp_path / "m.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["probabilities"], {"images": images.numpy()})
    assert exported[:, 0] == pytest.approx(np.mean(members, axis=0), abs=1e-3)
    assert [heat.shape for heat in grad_cams(predictor.model, images[:1], "covid").heats[0]] == [(32, 32)]
    assert "trained on all" in command("evaluate", out, "--data", ct, "--out", tmp_path / "e").err


def test_folds_resume_and_pair_with_a_holdout_run(folded, small_run, tmp_path):
    out, words, _ = folded
    copy = shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(copy / "folds/2")
    printed = succeed(*[copy if word == out else word for word in words])
    assert printed.count("Stage finetune\n") == 1
    assert results(copy) == results(out)
    assert "Scoring" not in succeed("run", copy / "config.yaml", "--out", copy)
    assert "folds was 3 and is now 4" in command("run", copy / "config.yaml", "--out", copy, "--folds", 4).err
    comparison = chestlab.compare(small_run, out)
    assert comparison.differences[0].shared == comparison.runs[0].test.n


def test_beside_a_given_test_set_the_ensemble_is_scored_and_frozen_features_are_computed_once(
    hospitals, tmp_path, monkeypatch
):
    rows = pd.read_csv(hospitals)[:119].assign(File=lambda rows: [hospitals.parent / file for file in rows["File"]])
    rows.assign(split=np.where(rows.index < 30, "test", "train")).to_csv(tmp_path / "list.csv", index=False)
    counted, features = [], Network.features
    monkeypatch.setattr(
        Network, "features", lambda net, images, *a: counted.append(len(images)) or features(net, images, *a)
    )
    torch.save(create_backbone("tiny_resnet", pretrained=False, image_size=32).state_dict(), tmp_path / "w.pt")
    options = {"profile": "smoke", "folds": 2, "settings": {"network.checkpoint": tmp_path / "w.pt"}}
    run = chestlab.run("probe", data=tmp_path / "list.csv", out=tmp_path / "run", **options)
    assert sum(counted) == 119
    assert (run.results.test.n, [fold.n for fold in run.results.folds], run.predictions.fold) == (30, [30, 30], None)
    validated = [set(pd.read_csv(run.path / f"folds/{n}/splits.csv").query("split == 'val'")["id"]) for n in (0, 1)]
    assert len(validated[0] | validated[1]) == sum(map(len, validated)) == 89
    assert [node["network_of"] for node in read_json(run.path / "model/model.json")["nodes"]] == [None, 0]
    table = chestlab.Predictor(run.path).predict([tmp_path / path for path in run.predictions.column("path")])
    assert table["p_Edema"].tolist() == pytest.approx(run.predictions.probability[:, 0], abs=1e-4)


@pytest.fixture(scope="module")
def by_clinic(tmp_path_factory, hospitals):
    out = tmp_path_factory.mktemp("by_clinic")
    words = smoke("probe", hospitals, out, "--leave-out", "site", "--evaluation.by", "sex,age,name", "--wandb", "lab")
    return out, succeed(*words)


def test_a_left_out_site_shares_no_patient_with_training_or_validation(by_clinic):
    table = pd.read_csv(by_clinic[0] / "predictions.csv").set_index("id")
    assert table.groupby("fold")["site"].unique().map(list).tolist() == [["East"], ["North"], ["South"]]
    for fold, site in enumerate(["East", "North", "South"]):
        splits = pd.read_csv(by_clinic[0] / f"folds/{fold}/splits.csv")
        used = table.loc[splits["id"][splits["split"].isin(["train", "val"])]]
        assert not set(used["patient"]) & set(table["patient"][table["site"] == site])
        assert table["site"][splits["id"][splits["split"] == "val"]].nunique() == 2


def test_with_sites_left_out_every_output_has_the_mean_auc_within_them(by_clinic, tmp_path):
    out, printed = by_clinic
    table, metrics = pd.read_csv(out / "predictions.csv"), read_json(out / "metrics.json")
    each = [roc_auc_score(rows["label"] == "Edema", rows["p_Edema"]) for _, rows in table.groupby("site")]
    assert metrics["test"]["auc"] == pytest.approx(np.mean(each))
    assert metrics["pooled"]["auc"] == pytest.approx(roc_auc_score(table["label"] == "Edema", table["p_Edema"]))
    assert all("AUC within sites" in text for text in (printed, (out / "report.html").read_text()))

    # A stored run whose `test` block is the pooled one is compared by the mean too.
    stored = shutil.copytree(out, tmp_path / "stored", ignore=shutil.ignore_patterns("folds", "wandb", "model"))
    metrics["test"]["auc"] = metrics.pop("pooled")["auc"]
    del metrics["left_out"]
    (stored / "metrics.json").write_text(json.dumps(metrics))
    assert [one.test.auc for one in chestlab.compare(out, stored).runs] == pytest.approx([np.mean(each)] * 2)
    compared = succeed("compare", out, stored)
    assert all(words in compared for words in ("AUC within sites", "Within North", "at these sites"))


@pytest.mark.slow
def test_a_folds_predictions_do_not_depend_on_its_labels(by_clinic, hospitals, tmp_path):
    rows = pd.read_csv(hospitals).assign(File=lambda rows: [hospitals.parent / file for file in rows["File"]])
    rows.loc[rows["Clinic"] == "East", "Diagnosis"] = "Edema"  # and a site may have only one class
    rows.to_csv(tmp_path / "list.csv", index=False)
    succeed(*smoke("probe", tmp_path / "list.csv", tmp_path / "run", "--leave-out", "clinic"))
    before, after = (
        pd.read_csv(one / "predictions.csv").query("fold == 0") for one in (by_clinic[0], tmp_path / "run")
    )
    kept = ["id", "p_Edema", "predicted", "above_threshold", "unfamiliar"]
    pd.testing.assert_frame_equal(before[kept], after[kept])


def test_subgroups_have_figures_a_plot_and_a_worst_one(by_clinic):
    out = by_clinic[0]
    by, table = read_json(out / "metrics.json")["by"], pd.read_csv(out / "predictions.csv")
    assert {column: len(values) for column, values in by.items()} == {"site": 3, "sex": 2, "age": 3, "name": 101}
    assert list(by["age"]) == ["under 40", "40 to under 60", "60 or more"]
    women = table[table["Sex"] == "F"]
    assert by["sex"]["F"]["accuracy"] == pytest.approx((women["label"] == women["predicted"]).mean())
    worst = min(by["site"], key=lambda site: by["site"][site]["balanced_accuracy"])
    assert f"By site, it does worst on {worst}" in (out / "report.html").read_text()
    assert (out / "report.html").read_text().count('alt="Forest plot"') == 4


def test_folds_are_one_wandb_group_that_gets_aggregates_only(by_clinic):
    out = by_clinic[0]
    (whole,), (fold,) = wandb_records(out), wandb_records(out / "folds/1")
    starts = [next(record["run"] for record in records if record["type"] == "run") for records in (whole, fold)]
    assert starts[0]["run_group"] == starts[1]["run_group"] != ""
    assert starts[0]["run_id"] != starts[1]["run_id"]
    assert all(f"{key}.table.json" in json.dumps(whole) for key in ("by/site", "by/sex", "folds"))
    sent = [file.read_bytes() for file in out.glob("**/wandb/offline-*/**/*") if file.is_file()]
    assert any(b"under 40" in content for content in sent)
    assert not any(b"Planted-Name" in content or b"020Y" in content for content in sent)


def test_evaluate_writes_the_same_report(small_run, hospitals, tmp_path):
    mapping = ["--map", "Edema=covid", "--map", "No Edema=non_covid"]
    printed = succeed("evaluate", small_run, "--data", hospitals, "--out", tmp_path, "--evaluation.by", "sex", *mapping)
    metrics, page = read_json(tmp_path / "metrics.json"), (tmp_path / "report.html").read_text()
    assert (list(metrics["by"]), "border" in metrics["shortcuts"]) == (["site", "sex"], True)
    assert all(part in page for part in ("By sex", "Image border alone", "Grad-CAM", "chance: its balanced"))
    assert any("are unlike the model's training data" in one for one in metrics["verdict"])  # X-rays, for a CT model
    assert f"Doubt:     {metrics['doubt']}" in printed

    assert (tmp_path / "figures/by-sex.svg").is_file()
    succeed("evaluate", small_run, "--data", hospitals, "--out", tmp_path, *mapping)
    assert [file.name for file in sorted(tmp_path.glob("figures/by-*"))] == ["by-site.csv", "by-site.svg"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--leave-out", "scanner"], "It has site, Sex, Age, Name"),
        (["--leave-out", "name"], "from 2 to 100 different values"),
        (["--evaluation.by", "agee"], "It has site, Sex, Age, Name"),
        (["--leave-out", "site", "--folds", 3], "--folds and --leave-out cannot be combined"),
        (["--folds", 1], "greater than or equal to 2"),
    ],
)
def test_bad_folds_and_columns_are_refused_before_anything_is_written(hospitals, tmp_path, options, message):
    assert message in command(*smoke("probe", hospitals, tmp_path / "run", *options)).err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_ranks_score_folds_as_one_does(by_clinic, hospitals, tmp_path):
    succeed_in_process(smoke("probe", hospitals, tmp_path, "--leave-out", "site", "--devices", 2))
    pd.testing.assert_frame_equal(
        *(pd.read_csv(one / "predictions.csv") for one in (by_clinic[0], tmp_path)), atol=1e-4
    )
