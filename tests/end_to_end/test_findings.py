"""Training on, scoring and predicting several findings for an image."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

import chestlab
from chestlab.datamodules.phantoms import write_xray_phantoms
from chestlab.lightning_modules.losses import findings_cross_entropy
from tests.end_to_end.test_using_a_model import model_input
from tests.support.running import chestlab as command
from tests.support.running import read_json, smoke, succeed, succeed_in_process, wandb_records

SCORED = ["Drain", "Pacemaker"]


@pytest.fixture(scope="module")
def chart(tmp_path_factory):
    """160 films in CheXpert's form. Two findings are drawn into them, and a third is too rare to score."""
    folder, random = (
        write_xray_phantoms(tmp_path_factory.mktemp("chart"), patients=160, classes=["normal"], size=48),
        np.random.default_rng(0),
    )
    rows = []
    for number, file in enumerate(sorted(folder.rglob("*.png"))):
        drain, pacemaker, pixels = random.random() < 0.4, random.random() < 0.3, np.array(Image.open(file))
        pixels[10:40, 12:15] |= np.uint8(255 * drain)
        pixels[10:20, 28:38] |= np.uint8(255 * pacemaker)
        Image.fromarray(pixels).save(file, compress_level=0)
        rows.append([file, "FM"[number % 2], -1 if number % 10 == 0 else 1 * drain, pacemaker or "", number < 2 or ""])
    pd.DataFrame(rows, columns=["Path", "Sex", "Drain", "Pacemaker", "Hernia"]).to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


@pytest.fixture(scope="module")
def run(tmp_path_factory, chart):
    out = tmp_path_factory.mktemp("findings")
    return out, succeed(*smoke("tsrnet", chart, out, "--folds", 2, "--evaluation.by", "sex", "--wandb", "lab"))


def test_an_unknown_finding_gives_no_gradient():
    logits = torch.zeros(2, 2, requires_grad=True)
    findings_cross_entropy(logits, torch.tensor([[1, -1], [0, 1]]), [3.0, 1.0]).backward()
    assert (6 * logits.grad).flatten().tolist() == pytest.approx([-3, 0, 1, -1])


def test_each_finding_is_learnt_and_scored_as_scikit_learn_would(run):
    out, printed = run
    metrics, table = read_json(out / "metrics.json"), pd.read_csv(out / "predictions.csv")
    assert list(metrics["findings"]) == SCORED
    for name, block in metrics["findings"].items():
        known = table[table[f"y_{name}"].notna()]
        pair = known[f"y_{name}"], known[f"p_{name}"]
        assert (block["n"], block["auc"]) == (len(known), pytest.approx(roc_auc_score(*pair)))
        assert block["average_precision"] == pytest.approx(average_precision_score(*pair))
        assert block["operating_point"]["recall"] == known[f"above_threshold_{name}"][pair[0] == 1].mean()
        assert (block["intervals"]["auc"][0] > 0.6, list(block["by"]["sex"])) == (True, ["F", "M"])
    assert (metrics["findings"]["Drain"]["n"], metrics["test"]["n"]) == (144, 160)
    assert metrics["test"]["auc"] == pytest.approx(np.mean([one["auc"] for one in metrics["findings"].values()]))
    for words in (
        "its mean AUC over 2 findings",
        "Too rare to score, with under 3 test patients: Hernia",
        "By finding",
    ):
        assert words in (out / "report.html").read_text()
    assert "over 2 findings" in printed
    assert "W&B failed" not in printed
    assert "findings/Drain/auc" in json.dumps(wandb_records(out))
    assert chestlab.compare(out, out / "folds/0").differences[0].figures["average_precision"].value == 0


@pytest.mark.slow
def test_predict_onnx_and_grad_cam_give_each_finding(run, chart, tmp_path):
    files, predictor = pd.read_csv(chart)["Path"][:12].tolist(), chestlab.Predictor(run[0], "cpu", rule="threshold")
    table = predictor.predict(files)
    above = table.filter(like="above_threshold_")
    assert table["predicted"].str.contains("Drain").tolist() == above["above_threshold_Drain"].tolist()
    succeed("export", run[0], "--out", tmp_path / "m.onnx")
    images = {"images": model_input(predictor, list(map(type(tmp_path), files))).numpy()}
    probability, called = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["probabilities", "above_threshold"], images
    )
    np.testing.assert_allclose(probability, table.filter(regex="^p_"), atol=1e-3)
    assert called.tolist() == above.to_numpy().tolist()
    succeed("predict", run[0], files[0], "--out", tmp_path / "p.csv", "--gradcam", tmp_path / "maps")


def test_adapting_refits_each_finding_that_has_enough_labels(run, chart, tmp_path):
    """The new site calls a pacemaker a drain, so only a refit can find its drains."""
    model, rows = shutil.copytree(run[0] / "model", tmp_path / "model"), pd.read_csv(chart)[:60]
    rows.assign(Drain=rows["Pacemaker"], Pacemaker=-1).to_csv(tmp_path / "new.csv", index=False)
    adapted = chestlab.adapt(model, tmp_path / "new.csv", out=tmp_path / "new", settings={"data.findings": True})
    assert adapted.results.test.auc > adapted.results.before.auc + 0.2
    assert any("stay as they are: Hernia, Pacemaker" in notice for notice in adapted.notices)
    old, new = (chestlab.Predictor(one).predict(rows["Path"].tolist()) for one in (model, adapted.path))
    pd.testing.assert_frame_equal(new.filter(like="Pacemaker"), old.filter(like="Pacemaker"), atol=1e-5)
    assert roc_auc_score(rows["Pacemaker"].notna(), new["p_Drain"]) >= adapted.results.test.auc


def test_another_set_is_scored_on_the_findings_that_it_has(run, second_ct, tmp_path):
    assert "but none of covid" in command("evaluate", run[0], "--data", second_ct, "--out", tmp_path).err
    scored = chestlab.evaluate(run[0], second_ct, out=tmp_path, mapping={"covid": "Pacemaker"}).results
    assert (list(scored.findings), scored.findings["Pacemaker"].present) == (["Pacemaker"], 30)


def test_the_audit_takes_findings(chart, tmp_path):
    assert "rarest finding" in succeed("audit", chart, "--out", tmp_path)


@pytest.mark.slow
def test_two_ranks_score_findings_as_one_does(chart, tmp_path):
    succeed_in_process(smoke("finetune", chart, tmp_path / "run", "--devices", 2))
    alone = chestlab.evaluate(tmp_path / "run", chart, out=tmp_path / "alone").predictions.to_table()
    together = pd.read_csv(tmp_path / "run/predictions.csv")
    np.testing.assert_allclose(alone.filter(regex="^p_"), together.filter(regex="^p_"), atol=1e-4)
