"""The guard, and adapting a model to another site."""

import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import chestlab
from chestlab.datamodules import read_image
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.datamodules.readers import Preprocessing
from chestlab.experiments.evaluation.guard_fitting import fit_guard
from chestlab.experiments.model.batching import as_input
from tests.end_to_end.test_using_a_model import model_input
from tests.support.chests import save
from tests.support.files import write_dicom
from tests.support.running import chestlab as command
from tests.support.running import read_json, smoke, succeed


def marked(predictor, pictures):
    return predictor.predict(*pictures)["unfamiliar"].mean()


def test_the_guard_marks_what_is_no_upright_x_ray(demo, ct, xray):
    predictor = chestlab.Predictor(demo[0] / "hierarchical")
    films = [read_image(file) for file in xray.rglob("*.png")]
    assert read_json(demo[0] / "hierarchical/metrics.json")["unfamiliar"] <= 0.05
    assert marked(predictor, films) <= 0.05
    blanks = [np.full((64, 64), grey, np.float32) for grey in (0, 0.5, 1)]
    for others in ([ct], load_sample_images().images, blanks, [1 - f for f in films], [f[::-1] for f in films]):
        assert marked(predictor, others) >= 0.95
    assert "are unlike the training data" in predictor.notices[-1]


@pytest.mark.slow
def test_onnx_has_the_guard(small_run, ct, xray, tmp_path):
    predictor, files = chestlab.Predictor(small_run, "cpu"), [next(one.rglob("*.png")) for one in (ct, xray)]
    succeed("export", small_run, "--out", tmp_path / "m.onnx")
    images = np.concatenate([model_input(predictor, files).numpy(), np.zeros((1, 1, 32, 32), np.float32)])
    (flags,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["unfamiliar"], {"images": images})
    assert flags.tolist() == [False, True, True]


def test_a_dicom_of_another_modality_is_marked_whatever_it_shows(xray, tmp_path):
    def as_dicom(file, path, modality):
        return write_dicom(
            path, np.asarray(Image.open(file)).astype(np.uint16), Modality=modality, BitsStored=8, HighBit=7
        )

    for file in xray.rglob("*.png"):
        as_dicom(file, tmp_path / "data" / file.relative_to(xray).with_suffix(".dcm"), "DX")
    succeed(*smoke("probe", tmp_path / "data", tmp_path / "run"))
    files = [as_dicom(file, tmp_path / f"{code}.dcm", code) for code in ("CR", "OT", "CT", "MR")]
    assert chestlab.Predictor(tmp_path / "run").predict(files)["unfamiliar"].tolist() == [False, False, True, True]


@pytest.fixture(scope="module")
def foggy(tmp_path_factory, demo):
    """Another scanner's slices, which the demo's CT model mostly takes for ill."""
    folder = write_ct_phantoms(tmp_path_factory.mktemp("foggy"), patients=40, slices=1, size=64, seed=5)
    for file in folder.rglob("*.png"):
        Image.open(file).point(lambda grey: 255 * (grey / 255) ** 0.75).save(file)
    return folder


@pytest.mark.slow
def test_labels_refit_the_model_and_are_kept_out_of_later_scores(demo, foggy, tmp_path):
    old = shutil.copytree(demo[0] / "tsrnet", tmp_path / "old", ignore=shutil.ignore_patterns("stages", "config.yaml"))
    files = sorted(foggy.rglob("*.png"))
    rows = [(file, {"covid": "Ill", "non_covid": "Well"}[file.parts[-3]] * (n % 2)) for n, file in enumerate(files)]
    pd.DataFrame(rows, columns=["image", "finding"]).to_csv(tmp_path / "some.csv", index=False)
    words = ["adapt", old, "--data", tmp_path / "some.csv", "--out", tmp_path / "new"]
    assert "--ignore-labels" in command(*words).err
    printed = succeed(*words, "--map", "Ill=covid", "--map", "Well=non_covid")
    metrics = read_json(tmp_path / "new/metrics.json")
    assert ("Before adapting" in printed, metrics["test"]["n"], metrics["before"]["n"]) == (True, 40, 40)
    assert metrics["test"]["balanced_accuracy"] > metrics["before"]["balanced_accuracy"] + 0.1

    before, after = (chestlab.evaluate(tmp_path / one, foggy, out=tmp_path / f"{one}-scored") for one in ("old", "new"))
    assert (after.results.left_out_as_trained_on, after.results.unfamiliar) == (40, 0)
    assert chestlab.compare(before, after).differences[0].figures["balanced_accuracy"].value > 0.1
    succeed("export", tmp_path / "new", "--out", tmp_path / "m.onnx")
    succeed("predict", tmp_path / "new", files[0], "--out", tmp_path / "p.csv", "--gradcam", tmp_path / "maps")
    assert "is the model that is being adapted" in command("adapt", old, "--data", foggy, "--out", old).err


def test_cross_validation_finds_no_gain_from_random_labels(small_run, foggy, tmp_path):
    files = sorted(foggy.rglob("*.png"))
    labels = np.random.default_rng(0).permutation(["covid", "non_covid"] * 40)
    pd.DataFrame({"path": files, "label": labels}).to_csv(tmp_path / "list.csv", index=False)
    assert chestlab.adapt(small_run, tmp_path / "list.csv", out=tmp_path / "new").results.test.auc < 0.65


def test_without_labels_the_guard_learns_the_site_and_no_score_changes(demo, foggy, tmp_path):
    old, ill = demo[0] / "tsrnet", sorted((foggy / "covid").rglob("*.png"))
    for number, file in enumerate(ill):  # the site's scanner also stores half of its slices inverted
        pixels = np.asarray(Image.open(file))
        save(tmp_path / f"site/{number}.png", 255 - pixels if number % 2 else pixels)
    adapted = chestlab.adapt(old, tmp_path / "site", out=tmp_path / "new")
    before, after = (chestlab.Predictor(run).predict(tmp_path / "site") for run in (old, adapted.path))
    assert adapted.results is None
    pd.testing.assert_frame_equal(after.drop(columns="unfamiliar"), before.drop(columns="unfamiliar"), check_exact=True)
    assert before["unfamiliar"].mean() > 0.4
    assert after["unfamiliar"].mean() < 0.1


def test_adapting_to_another_kind_of_image_does_not_silence_the_guard(small_run, xray, tmp_path):
    assert "stay marked" in succeed("adapt", small_run, "--data", xray, "--out", tmp_path, "--ignore-labels")
    assert marked(chestlab.Predictor(tmp_path), [xray]) > 0.9


@pytest.mark.slow
def test_a_guard_from_one_hospital_passes_another_and_marks_ct(real_data):
    def load(path, **options):
        return load_images(find_samples(real_data / path, **options), Preprocessing(image_size=32))

    home, away = (load("tuberculosis/manifest.csv", where={"site": site}) for site in ("shenzhen", "montgomery"))
    guard = fit_guard(home.where(home.rows.index % 5 > 0), home.where(home.rows.index % 5 == 0))
    films, slices = (as_input(one.pixels(slice(None)), torch.device("cpu")) for one in (away, load("covid-ct")))
    assert (guard(films) > 0).float().mean() < 0.15
    for others in (slices, 1 - films, films.flip(2, 3)):
        assert (guard(others) > 0).float().mean() > 0.95
