"""The summary, the figures and the model card of a run, and the model at another site."""

import shlex
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import ModelCard, constants

import chestlab
from tests.experiments.reporting.conftest import ILL
from tests.support.files import picture, write_dicom
from tests.support.running import chestlab as outcome_of
from tests.support.running import read_json, succeed


def test_the_terminal_ends_in_the_lines_that_open_the_report(run):
    out, printed = run
    *lines, report = printed.split("\n\n")[-1].splitlines()
    assert [line.split(":")[0] for line in lines] == ["Task", "Tested on", "Result", "Doubt", "Next"]
    assert report.startswith("Report: ")
    assert f"{read_json(out / 'metrics.json')['test']['auc']:.3f}" in lines[2]
    assert "from the column 'Projection' alone" in lines[3]
    assert "--evaluation.by Projection" in lines[4]
    page = (out / "report.html").read_text()
    order = ["/ward.csv</h1>", "<dt>Doubt", "Confusion", "ROC for", "Against shortcuts", "<h2>By site"]
    assert sorted(order, key=page.index) == order


def test_the_flow_adds_up_and_counts_what_each_fold_trained_on(run):
    out = run[0]
    flow, splits = pd.read_csv(out / "figures/flow.csv"), pd.read_csv(out / "figures/splits.csv", index_col=0)
    assert flow.query("step in ('kept', 'excluded')")["count"].tolist() == [120, 3, 2, 1, 114]
    for number, fold in enumerate(read_json(out / "metrics.json")["folds"]):
        own = pd.read_csv(out / f"folds/{number}/splits.csv")
        counted = flow[flow["step"] == fold["name"]].set_index("what")["count"]
        assert counted.to_dict() == own["split"].value_counts().to_dict()
        column = splits[f"{fold['name']}: train"]
        assert column["Class healthy"] == len(own.query("split == 'train' and label == 'healthy'"))
        assert column["View AP"] + column["View PA"] == column["Images"] == counted["train"]


def test_each_chart_is_a_vector_file_and_each_table_has_the_figures(run):
    figures, metrics = run[0] / "figures", read_json(run[0] / "metrics.json")
    texts = {file.stem: list(ElementTree.parse(file).getroot().itertext()) for file in figures.glob("*.svg")}
    assert {"flow", "confusion", "shortcuts", "reliability", "by-site", "by-fold"} <= set(texts)
    assert ILL in texts["confusion"]
    model = pd.read_csv(figures / "results.csv").iloc[0]
    assert [model["auc"], model["auc_low"]] == pytest.approx([metrics["test"]["auc"], metrics["intervals"]["auc"][0]])
    confusion = pd.read_csv(figures / "confusion.csv", index_col=0)
    assert (confusion.to_numpy().tolist(), confusion.index[0]) == (metrics["confusion"], f"'{ILL}")


def test_the_card_says_what_was_done_and_names_nobody(run, ward):
    out = run[0]
    card, stored = ModelCard.load(out / "model/README.md"), read_json(out / "model/model.json")
    assert card.data.library_name == "chestlab"
    for words in ("Of 120 files, we used 114 images of 114 patients from 3 sites", "By site", "'Projection'", "torch "):
        assert words in card.text
    assert f"{stored['threshold']:.4g}" in card.text
    assert [one for one in ("Secret", "Planted", ".png", ward.parent.name, out.name, " <img") if one in card.text] == []

    (typed,) = [line for line in card.text.splitlines() if line.startswith("chestlab run")]
    words = [{"DATA": str(ward), "VALUES": "yes"}.get(word, word) for word in shlex.split(typed)[1:]]
    assert succeed(*words, "--print-config") == (out / "config.yaml").read_text()


def test_predict_gives_uids_and_sets_its_answers_beside_those_at_home(run, ward, tmp_path):
    uids = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4"}
    for number in range(4):
        write_dicom(tmp_path / f"pacs/{number}.dcm", picture(number), SOPInstanceUID=f"1.2.3.4.{number}", **uids)
    shutil.copy(pd.read_csv(ward)["File"][0], tmp_path / "pacs/z.png")
    printed = succeed("predict", run[0], tmp_path / "pacs", "--out", tmp_path / "p.csv", "--uids")
    here, home = pd.read_csv(tmp_path / "p.csv", keep_default_na=False), pd.read_csv(run[0] / "predictions.csv")
    assert here["instance_uid"].tolist() == [*(f"1.2.3.4.{number}" for number in range(4)), ""]
    assert here.loc[0, ["study_uid", "series_uid"]].tolist() == list(uids.values())
    assert f"unfamiliar: {here['unfamiliar'].mean():.1%} here, and {home['unfamiliar'].mean():.1%} at home" in printed
    called = [np.mean(table["predicted"] != "healthy") for table in (here, home)]
    assert f"Called {ILL}: {called[0]:.1%} here, and {called[1]:.1%} at home" in printed

    scans = chestlab.Predictor(run[0], per_scan=True, uids=True).predict(sorted(tmp_path.glob("pacs/*.dcm")))
    assert scans[["series_uid", "instance_uid"]].to_numpy().tolist() == [["1.2.3.4", ""]]
    assert "study_uid" not in chestlab.Predictor(run[0]).predict(tmp_path / "pacs")


def test_a_model_on_the_hub_predicts_and_evaluates(small_run, second_ct, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, commit in [("chest", "a" * 40), ("other", "b" * 40)]:
        repository = tmp_path / f"hub/models--team--{name}"
        shutil.copytree(small_run / "model", repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
    (repository / "snapshots" / commit / "model.json").unlink()

    expected = chestlab.Predictor(small_run).predict(second_ct)
    for name in ("hf-hub:team/chest", f"hf-hub:team/chest@{'a' * 40}"):
        pd.testing.assert_frame_equal(chestlab.Predictor(name).predict(second_ct), expected)
    scored = chestlab.evaluate("hf-hub:team/chest", second_ct, out=tmp_path / "scored").results
    assert any("Nothing records what this model was trained on" in sentence for sentence in scored.verdict)
    for name, error in [
        ("other", "holds no model of chestlab's"),
        ("none", "cannot be fetched"),
        ("a/b", "is named as"),
    ]:
        assert error in outcome_of("predict", f"hf-hub:team/{name}", second_ct, "--out", tmp_path / "p.csv").err
