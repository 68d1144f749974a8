"""Rare classes, the positive class, the threshold, patients and the verdict, under default settings."""

import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

import chestlab
from chestlab.datamodules import read_image, trim_margins
from chestlab.datamodules.loading.balance import BalancedSampler, equalising_weights
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.heads.calibration import fit_balanced_calibration
from chestlab.lightning_modules.class_tree import build_tree
from tests.support.running import chestlab as command
from tests.support.running import read_json, smoke, succeed


@given(st.lists(st.integers(1, 80), min_size=2, max_size=4), st.integers(1, 4), st.integers(0, 9))
def test_ranks_together_see_each_class_equally_often(sizes, ranks, epoch):
    classes = pd.Series(np.repeat(np.arange(len(sizes)), [4 * size for size in sizes]))
    samplers = [BalancedSampler(classes, num_replicas=ranks, rank=rank, drop_last=True) for rank in range(ranks)]
    for sampler in samplers:
        sampler.set_epoch(epoch)
    drawn = [list(sampler) for sampler in samplers]
    assert {len(one) for one in drawn} == {len(classes) // ranks}
    assert np.ptp(np.bincount(classes[np.concatenate(drawn)])) < len(sizes)


@pytest.mark.parametrize("lean", [0, 3])
def test_calibration_removes_a_lean_to_the_common_class_and_adds_none(lean):
    target = pd.Series(np.repeat([0, 1], [4000, 200]))
    odds = np.random.default_rng(0).normal(2.0 * (2 * target - 1), 2) - lean  # without the lean, the true log odds
    scores = np.column_stack([-odds / 2, odds / 2])
    scale, shift = fit_balanced_calibration(scores, target.to_numpy(), equalising_weights(target))
    assert (scale, shift[1] - shift[0]) == pytest.approx((1, lean), abs=0.35)


def test_one_rare_sample_is_enough_to_undo_a_large_lean():
    random, target = np.random.default_rng(0), pd.Series(np.repeat([0, 1], [120, 1]))
    for _ in range(10):
        odds = random.normal(4.0 * target - 2) - 12
        scale, shift = fit_balanced_calibration(np.c_[-odds, odds] / 2, target.to_numpy(), equalising_weights(target))
        assert (shift[0] - shift[1]) / scale == pytest.approx(-12, abs=1.5)


def test_only_the_paper_recipes_leave_classes_unbalanced():
    assert [name for name in shipped("recipe") if not load_config(name).balance] == [
        "hierarchical-paper",
        "tsrnet-paper",
    ]


@pytest.fixture(scope="module")
def screening(tmp_path_factory):
    """200 healthy and 20 ill patients to learn from, and 40 of each to test."""
    folder = write_ct_phantoms(tmp_path_factory.mktemp("screening"), patients=240, slices=1, size=48)
    rows = pd.DataFrame({"path": sorted(folder.rglob("*.png"))}).assign(
        label=lambda rows: [path.parts[-3] for path in rows["path"]]
    )
    place = rows.groupby("label").cumcount()
    rows = rows.assign(split=np.where(place < 40, "test", "train"))[(place < 60) | (rows["label"] != "covid")]
    rows.to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["probe", "finetune"])
def test_a_rare_class_is_found(screening, tmp_path, recipe):
    balanced, plain = (
        chestlab.run(
            recipe, data=screening, profile="smoke", out=tmp_path / str(balance), settings={"balance": balance}
        ).results.test
        for balance in (True, False)
    )
    assert balanced.recall > max(0.4, plain.recall + 0.2)


def test_no_positive_class_is_guessed(ct, tmp_path):
    for old, new in [("covid", "mass"), ("non_covid", "nodule")]:
        shutil.copytree(ct / old, tmp_path / "data" / new)
    printed = succeed(*smoke("probe", tmp_path / "data", tmp_path / "run", "--wandb", "lab"))
    metrics = read_json(tmp_path / "run/metrics.json")
    assert (metrics["positive"], "operating_point" in metrics, list(metrics["by_class"])) == (
        None,
        False,
        ["mass", "nodule"],
    )
    assert metrics["by_class"]["mass"]["recall"] == metrics["by_class"]["nodule"]["specificity"]
    assert ("--evaluation.positive" in " ".join(metrics["verdict"]), "W&B failed" in printed) == (True, False)
    assert "above_threshold" not in chestlab.Predictor(tmp_path / "run").predict(ct)
    succeed("evaluate", tmp_path / "run", "--data", tmp_path / "data", "--out", tmp_path / "scored")
    succeed("compare", tmp_path / "run", tmp_path / "scored")
    words = smoke("probe", tmp_path / "data", tmp_path / "other", "--evaluation.rule", "threshold")
    assert "needs a positive class" in command(*words).err


@pytest.mark.slow
def test_the_threshold_gives_one_answer_in_the_report_predict_and_onnx(xray, tmp_path):
    run = chestlab.run(
        "hierarchical", data=xray, profile="smoke", out=tmp_path / "run", settings={"evaluation.rule": "threshold"}
    )
    assert run.results.positive_vs_rest.recall == run.results.operating_point.recall
    assert "The model calls covid at p" in (run.path / "report.html").read_text()
    table, plain = (chestlab.Predictor(run.path, rule=rule).predict(xray) for rule in (None, "most_probable"))
    above = table["p_covid"] >= run.results.operating_point.threshold
    assert table["above_threshold"].tolist() == plain["above_threshold"].tolist() == above.tolist()
    assert (table["predicted"] == "covid").tolist() == above.tolist() != (plain["predicted"] == "covid").tolist()

    succeed("predict", run.path, xray, "--out", tmp_path / "p.csv")
    assert set(pd.read_csv(tmp_path / "p.csv", dtype=str)["above_threshold"]) <= {"true", "false"}
    succeed("export", run.path, "--out", tmp_path / "m.onnx")
    pictures = [
        Image.fromarray(trim_margins(read_image(path))).resize((32, 32), Image.Resampling.BILINEAR)
        for path in table["path"]
    ]
    images = np.float32(np.rint(np.stack(pictures)[:, None] * 255) / 255)
    predicted, called = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        ["predicted", "above_threshold"], {"images": images}
    )
    assert (called.tolist(), [run.results.classes[one] for one in predicted]) == (
        above.tolist(),
        table["predicted"].tolist(),
    )


def slices_of(patients, labels, probabilities):
    classes = ["covid", "normal", "viral"]
    tree, probability = build_tree(["normal", {"ill": ["covid", "viral"]}], classes), np.array(probabilities)
    routed = np.where(probability[:, 1] > 0.5, 1, np.where(probability[:, 0] > probability[:, 2], 0, 2))
    attributes = pd.DataFrame({"patient": patients})
    return Predictions(
        classes, "covid", np.array(labels), routed, probability, np.array(patients), None, attributes, tree
    )


def test_a_patient_is_one_prediction_that_follows_the_tree():
    slices = slices_of(["a", "a", "a", "", ""], [1, 1, 0, 1, 1], [[0.35, 0.4, 0.25]] * 2 + [[0.25, 0.52, 0.23]] * 3)
    patients = slices.pooled("patient")
    assert sorted(zip(patients.group, patients.label, patients.predicted, strict=True)) == [
        ("", 1, 1),
        ("", 1, 1),
        ("a", 0, 0),
    ]


@given(st.integers(0, 1000))
def test_a_patients_prediction_does_not_depend_on_the_labels(seed):
    random = np.random.default_rng(seed)
    slices = slices_of(
        random.choice(list("abcd"), 20), random.integers(0, 3, 20), softmax(random.normal(size=(20, 3)), axis=1)
    )
    one, other = (
        replace(slices, label=label).pooled("patient") for label in (slices.label, random.permutation(slices.label))
    )
    assert len(one.label) == len(set(slices.group))
    assert one.predicted.tolist() == other.predicted.tolist()


def test_the_verdict_names_a_site_that_gives_the_label_away_and_a_lone_fold(ct, tmp_path):
    files = sorted(ct.rglob("*.png"))
    rows = [
        (file, file.parts[-3], file.parts[-2] * bool(number), file.parts[-3] + "-clinic")
        for number, file in enumerate(files)
    ]
    pd.DataFrame(rows, columns=["path", "label", "MRN", "site"]).to_csv(tmp_path / "list.csv")
    printed = succeed(
        *smoke("probe", tmp_path / "list.csv", tmp_path / "run", "--split.folds", 3, "--data.patient_pattern", "none")
    )
    metrics, report = read_json(tmp_path / "run/metrics.json"), (tmp_path / "run/report.html").read_text()
    verdict = " ".join(metrics["verdict"])
    for words in (
        "chance: its balanced accuracy",
        "the site (100.0%)",
        "covid shares no source",
        "only fold 0 of 3",
        "1 of 90 images have no patient id",
    ):
        assert words in verdict
        assert words in report
    assert "Doubt:     The site gives the class away" in printed
    assert not any(sentence.startswith("It beats") and "site" in sentence for sentence in metrics["verdict"])
    assert metrics["per_patient"]["n"] < metrics["test"]["n"]
    assert sum(part["images"] for part in metrics["members"].values()) == 90
    for heading in ("Balanced", "Sensitivity", "NPV", "Site covid-clinic"):
        assert heading in report


def test_a_model_that_learned_is_said_to_beat_chance_and_the_border(demo):
    first, *rest = read_json(demo[0] / "hierarchical/metrics.json")["verdict"]
    assert first.startswith("The model beats chance")
    assert any(sentence.startswith("It beats") and "the image border" in sentence for sentence in rest)
