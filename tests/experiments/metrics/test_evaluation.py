import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from sklearn import metrics as sk

from chestlab.datamodules.class_meanings import positive_class
from chestlab.datamodules.loading.altering import blank_centre
from chestlab.datamodules.phantoms import write_xray_phantoms
from chestlab.experiments.metrics.classification import (
    calibration_figures,
    figures,
    threshold_for,
)
from chestlab.experiments.metrics.intervals import summarise
from chestlab.experiments.metrics.predictions import Predictions
from tests.support.running import chestlab, read_json, smoke, succeed


def binary(label, score, group=None):
    label, score = np.asarray(label), np.asarray(score, float)
    group = np.arange(len(label)) if group is None else np.asarray(group)
    return Predictions(
        ["no", "yes"], "yes", label, (score > 0.5).astype(int), np.column_stack([1 - score, score]), group
    )


@given(st.integers(2, 4), st.integers(0, 1000))
def test_figures_equal_scikit_learns_with_imbalance_ties_and_weights(n_classes, seed):
    random = np.random.default_rng(seed)
    label = np.r_[np.arange(n_classes), random.geometric(0.6, 60).clip(max=n_classes) - 1]
    probability = softmax(random.integers(0, 3, (len(label), n_classes)) + np.eye(n_classes)[label], axis=1)
    predicted, weight = (
        np.r_[np.arange(n_classes), probability.argmax(axis=1)[n_classes:]],
        random.integers(1, 4, len(label)),
    )
    classes = list("abcd"[:n_classes])
    found = figures(Predictions(classes, "a", label, predicted, probability, label), weight[None])
    averaged = [0] if n_classes == 2 else range(n_classes)
    options = {"labels": averaged, "average": "macro", "sample_weight": weight}
    expected = {
        "accuracy": sk.accuracy_score(label, predicted, sample_weight=weight),
        "balanced_accuracy": sk.balanced_accuracy_score(label, predicted, sample_weight=weight),
        "precision": sk.precision_score(label, predicted, **options),
        "recall": sk.recall_score(label, predicted, **options),
        "specificity": np.mean([sk.recall_score(label != c, predicted != c, sample_weight=weight) for c in averaged]),
        "f1": sk.f1_score(label, predicted, **options),
        "auc": np.mean([sk.roc_auc_score(label == c, probability[:, c], sample_weight=weight) for c in averaged]),
        "npv": np.mean([sk.precision_score(label != c, predicted != c, sample_weight=weight) for c in averaged]),
    }
    assert {name: value[0] for name, value in found.items()} == pytest.approx(expected)


def test_calibration_per_patient_and_the_operating_point_on_paper():
    predictions = binary([1, 1, 1, 1, 0, 0], [0.95, 0.95, 0.65, 0.25, 0.45, 0.05], list("aabbcc"))
    calibration = summarise(predictions, calibration_figures)
    assert calibration["ece"] == pytest.approx((3 * 0.05 + 0.35 + 0.75 + 0.45) / 6)
    assert calibration["brier"] == pytest.approx(sk.brier_score_loss(predictions.label, predictions.probability[:, 1]))
    assert predictions.pooled("group").probability[:, 1] == pytest.approx([0.95, 0.45, 0.25])
    assert [threshold_for(predictions, wanted) for wanted in (0.75, 0.8)] == pytest.approx([0.55, 0.15])


@pytest.mark.parametrize(
    ("classes", "positive"),
    [
        (["covid", "flu"], "covid"),
        (["0", "1"], "1"),
        (["+", "-"], "+"),
        (["effusion", "normal"], "effusion"),
        (["Effusion", "No Effusion"], "Effusion"),
        (["Nodule", "NoNodule"], "Nodule"),
        (["TB-negative", "TB-positive"], "TB-positive"),
        (["fibrosis", "without fibrosis"], "fibrosis"),
        (["nodule", "mass"], None),
        (["0", "1", "2"], None),
        (["bacterial", "normal", "viral"], None),
    ],
)
def test_the_positive_class(classes, positive):
    assert positive_class(classes) == positive


def test_evaluating_on_the_runs_own_data_leaves_exactly_its_test_set(small_run, ct, tmp_path):
    printed = succeed("evaluate", small_run, "--data", ct, "--out", tmp_path)
    ours, again = read_json(small_run / "metrics.json"), read_json(tmp_path / "metrics.json")
    seen = (pd.read_csv(small_run / "splits.csv")["split"] != "test").sum()
    assert f"Left out {seen} images" in printed
    assert (again["left_out_as_trained_on"], again["test"]) == (seen, pytest.approx(ours["test"]))
    pd.testing.assert_frame_equal(*(pd.read_csv(run / "predictions.csv") for run in (small_run, tmp_path)), atol=1e-5)
    assert "other than an evaluation" in chestlab("evaluate", small_run, "--data", ct, "--out", small_run).err


def test_evaluating_on_another_set_with_a_class_mapping(demo, tmp_path):
    run, data = demo[0] / "hierarchical", write_xray_phantoms(tmp_path / "data", patients=8, seed=9)
    (data / "covid").rename(data / "sick")
    (data / "normal").rename(data / "other")
    shutil.copytree(data / "viral_pneumonia", data / "other", dirs_exist_ok=True)
    splits = pd.read_csv(run / "splits.csv")
    Image.open(demo[0] / "phantoms/xray" / splits["path"][splits["split"] == "train"].iloc[0]).save(
        data / "sick/seen.jpg"
    )
    words = ["evaluate", run, "--data", data, "--out", tmp_path / "out"]
    assert "but not other, sick" in chestlab(*words).err
    succeed(*words, "--map", "sick=covid", "--map", "other=normal,viral_pneumonia", "--map", "viral_pneumonia=")
    metrics = read_json(tmp_path / "out/metrics.json")
    assert (metrics["classes"], metrics["test"]["n"], metrics["left_out_as_trained_on"]) == (["covid", "other"], 24, 1)
    assert metrics["test"]["auc"] > 0.9


def test_compare_pairs_runs_and_says_when_test_sets_differ(small_run, ct, tmp_path):
    succeed(*smoke("probe", ct, tmp_path / "same"))
    succeed(*smoke("probe", ct, tmp_path / "other", "--seed", 1))
    first, second = (read_json(run / "metrics.json")["test"]["auc"] for run in (small_run, tmp_path / "same"))
    printed = succeed("compare", small_run, tmp_path / "same")
    assert f"{second - first:+z.3f}" in printed
    assert "differ" not in printed
    assert "The test sets differ" in succeed("compare", small_run, tmp_path / "other")


@pytest.mark.parametrize(("size", "share", "side"), [(10, 0.6, 6), (112, 0.6, 68), (16, 0.99, 14)])
def test_blanking_leaves_nothing_of_the_centre_and_all_of_the_rest(size, share, side):
    images = np.random.default_rng(0).choice(np.uint8([0, 200]), (2, size, size))
    blanked = blank_centre(images, share)
    centre = blanked != images
    assert centre.sum() == 2 * side**2
    assert np.array_equal(centre, centre[:, ::-1, ::-1])
    assert np.array_equal(blank_centre(images + centre, share), blanked)


def test_a_model_that_reads_lungs_fails_with_them_blanked(demo, tmp_path):
    words = ["evaluate", demo[0] / "tsrnet", "--data", demo[0] / "phantoms/ct", "--out", tmp_path, "--blank"]
    assert "central 80% of each side blanked" in succeed(*words, 0.8)
    assert read_json(tmp_path / "metrics.json")["test"]["balanced_accuracy"] < 0.7
    assert "such as 0.6, and not 60" in chestlab(*words, 60).err
