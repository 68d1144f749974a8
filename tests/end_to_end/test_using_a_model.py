import json
import re
import shutil
import tracemalloc

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file

import chestlab as package
from chestlab.datamodules import read_image
from chestlab.datamodules.readers import decode_file
from chestlab.datamodules.readers.margins import content_box
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.gradcam import grad_cams
from chestlab.experiments.store.tables import read_csv, write_csv
from tests.support.files import chest_volume, write_dicom, write_pictures, write_volume
from tests.support.running import chestlab, smoke, succeed

DATA = {"tsrnet": "phantoms/ct", "hierarchical": "phantoms/xray"}
both = pytest.mark.parametrize("recipe", DATA)


def scored(demo, recipe):
    run = demo[0] / recipe
    table = pd.read_csv(run / "predictions.csv")
    return table, [demo[0] / DATA[recipe] / path for path in table["path"]]


def model_input(predictor, files):
    preprocessing = predictor.model.card.preprocessing
    pixels = [decode_file(file, preprocessing)[0].for_model(preprocessing)[0] for file in files]
    return as_input(np.stack(pixels), predictor.device)


@both
@pytest.mark.device
def test_the_model_folder_alone_repeats_the_runs_predictions(demo, recipe, tmp_path):
    expected, files = scored(demo, recipe)
    table = package.Predictor(shutil.copytree(demo[0] / recipe / "model", tmp_path / "moved")).predict(*files)
    assert list(table.columns) == ["path", "predicted", *expected.filter(regex="^p_"), "unfamiliar", "above_threshold"]
    assert table["predicted"].tolist() == expected["predicted"].tolist()
    np.testing.assert_allclose(table.filter(like="p_"), expected.filter(like="p_"), atol=1e-4)


def test_one_bad_file_is_named_and_loses_no_other_row(demo, tmp_path):
    scans = write_pictures(tmp_path / "scans", ["a/deep/1.png", "z.png"])
    (scans / "bad.png").write_text("?")
    for name, z in [("1", 9), ("2", 7), ("3", 8)]:
        tags = {"Modality": "CT", "SeriesInstanceUID": "1.2", "ImagePositionPatient": [0, 0, z]}
        write_dicom(scans / "series" / name, chest_volume()[z], **tags)
    write_volume(scans / "volume.nii.gz", chest_volume(lungs=[7, 8]))
    words = ["predict", demo[0] / "tsrnet", scans, tmp_path / "missing.png", "--out", tmp_path / "out.csv"]
    outcome = chestlab(*words, "--gradcam", tmp_path / "overlays")
    assert (outcome.code, "bad.png" in outcome.err, "missing.png" in outcome.err) == (1, True, True)
    table = pd.read_csv(tmp_path / "out.csv")
    names = ["a/deep/1.png", "series/2", "series/3", "series/1", "volume.nii.gz#7", "volume.nii.gz#8", "z.png"]
    assert table["path"].tolist() == [str(scans / name) for name in names]
    np.testing.assert_allclose(table["p_covid"][1:3], table["p_covid"][4:6], atol=1e-5)
    assert [Image.open(path).size for path in table["gradcam"]] == [(128, 64)] * 7
    with pytest.warns(UserWarning, match="bad.png"):
        assert len(package.Predictor(demo[0] / "tsrnet").predict(scans)) == 7


def test_predict_does_not_overwrite_other_files(small_run, ct):
    assert "not an earlier output" in chestlab("predict", small_run, ct, "--out", small_run / "predictions.csv").err


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(small_run, ct, tmp_path):
    predictor, peaks = package.Predictor(small_run), []
    for repeats in (1, 24, 48):
        tracemalloc.start()
        assert predictor.write_csv([ct] * repeats, tmp_path / "out.csv") == (90 * repeats, [])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@both
@pytest.mark.device
def test_grad_cam_finds_the_lesions_far_above_chance(demo, recipe):
    predictor, (table, files) = package.Predictor(demo[0] / recipe), scored(demo, recipe)
    lesions = pd.read_csv(demo[0] / DATA[recipe] / "lesions.csv")
    down, across = (np.mgrid[:64, :64] + 0.5) / 64
    hits, chance = [], []
    for path, label, image in zip(table["path"], table["label"], model_input(predictor, files), strict=True):
        if label == {"tsrnet": "covid", "hierarchical": "viral_pneumonia"}[recipe]:
            box = content_box(read_image(demo[0] / DATA[recipe] / path))
            x, y = box.left + across * (box.right - box.left), box.top + down * (box.bottom - box.top)
            near = np.any(
                [
                    np.hypot(x - one.x, y - one.y) < one.radius + 0.05
                    for one in lesions[lesions["path"] == path].itertuples()
                ],
                axis=0,
            )
            hits.append([near.flat[heat.argmax()] for heat in grad_cams(predictor.model, image[None], label).heats[0]])
            chance.append(near.mean())
    assert len(hits[0]) == {"tsrnet": 1, "hierarchical": 2}[recipe]
    # Chance is 0.09 on CT. Where so short a training ends depends on the processor's rounding, and 0.4 occurs.
    least = {"tsrnet": 0.3, "hierarchical": 0.6}[recipe]
    assert np.mean(hits, axis=0).min() > max(least, 2.5 * np.mean(chance))


@both
def test_onnx_gives_the_runs_predictions_at_any_batch_size(demo, recipe, tmp_path):
    succeed("export", demo[0] / recipe, "--out", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["model.onnx"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    session, (expected, files) = onnxruntime.InferenceSession(tmp_path / "model.onnx"), scored(demo, recipe)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    images = np.stack(list(map(read_image, files)))[:, None]
    for count in (1, len(images)):
        probability, predicted = session.run(["probabilities", "predicted"], {"images": images[:count]})
        np.testing.assert_allclose(probability, expected.filter(like="p_")[:count], atol=1e-3)
        assert [classes[i] for i in predicted] == expected["predicted"][:count].tolist()


@pytest.mark.slow
def test_weights_too_large_for_one_onnx_file_go_beside_it(small_run, ct, tmp_path, monkeypatch):
    monkeypatch.setattr("chestlab.experiments.predict.export.LARGEST_FILE", 1000)
    assert "Keep the two files together" in succeed("export", small_run, "--out", tmp_path / "a/m.onnx")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert sorted(path.name for path in moved.iterdir()) == [".chestlab-written", "m.onnx", "m.onnx.data"]
    with Image.open(next(ct.rglob("*.png"))) as small:
        film = np.pad(np.asarray(small.resize((900, 700)), np.float32) / 255, [(0, 90), (40, 40)], constant_values=1)
    (exported,) = onnxruntime.InferenceSession(moved / "m.onnx").run(["probabilities"], {"images": film[None, None]})
    np.testing.assert_allclose(exported, package.Predictor(small_run).predict(film).filter(regex="^p_"), atol=1e-3)


def test_a_newer_format_and_a_pickle_in_place_of_the_weights_are_refused(small_run, ct, tmp_path):
    model = shutil.copytree(small_run / "model", tmp_path / "model")
    words = ["predict", model, ct, "--out", tmp_path / "out.csv"]
    torch.save({"a": torch.ones(1)}, model / "weights.safetensors")
    assert "weights.safetensors is damaged" in chestlab(*words).err
    (model / "model.json").write_text('{"format": 99}')
    assert "has format 99, and this chestlab reads up to 4" in chestlab(*words).err


def test_names_stay_text_in_the_report_and_in_spreadsheets(ct, tmp_path):
    data = shutil.copytree(ct, tmp_path / "data")
    (data / "covid").rename(data / "=1+1")
    (data / "non_covid").rename(data / "<img src=x> $\\frac$ [red]")
    printed = succeed(*smoke("probe", data, tmp_path / "run"))
    assert "[red]" in printed
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert set(re.findall(r"<img src=(.{6})", page)) == {'"data:'}
    assert not re.search(r"https?://|<script|<link", page)
    for name in ("splits.csv", "predictions.csv"):
        assert not pd.read_csv(tmp_path / "run" / name, dtype=str).stack().str.startswith("=").any()
    assert all((data / path).is_file() for path in pd.read_csv(tmp_path / "run/splits.csv")["path"])
    assert "+0.0" in succeed("compare", tmp_path / "run", tmp_path / "run")
    assert read_image(data / pd.read_csv(tmp_path / "run/splits.csv")["path"].iloc[-1]).shape == (64, 64)


@given(st.lists(st.text("'=+-@ \t,\"\n07aNé", max_size=5), min_size=1))
def test_any_text_comes_back_from_a_csv_unchanged(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, pd.DataFrame({"id": "a", "label": cells}))
    assert read_csv(path)["label"].tolist() == cells


def test_a_manifests_heading_stays_text_too(tmp_path):
    write_csv(tmp_path / "table.csv", pd.DataFrame({"=1+1": ["a"]}))
    assert (tmp_path / "table.csv").read_text() == "'=1+1\na\n"


def test_the_report_has_every_part(demo):
    page = (demo[0] / "tsrnet/report.html").read_text()
    parts = ["Synthetic data", "keeping together patients", "Image border alone", "Confusion", "ROC for covid"]
    parts += [
        "Precision against sensitivity",
        "Reliability",
        "finetune: loss",
        "Most confident errors",
        "Grad-CAM",
        "variance of training",
    ]
    assert [part for part in parts if part not in page] == []


@pytest.mark.slow
def test_mirror_and_view_reach_the_head_the_stored_model_grad_cam_and_onnx(ct, tmp_path):
    options = ["--evaluation.mirror", "true", "--network.view", "{margin: 0.125, standardise: true}"]
    succeed(*smoke("tsrnet", ct, tmp_path / "run", *options))
    predictor, splits = package.Predictor(tmp_path / "run", "cpu"), pd.read_csv(tmp_path / "run/splits.csv")
    images = model_input(predictor, [ct / path for path in splits["path"][splits["split"] == "val"]])
    with torch.no_grad():
        features, probability = predictor.model.nodes[0].features(images), predictor.model(images)[0]
        torch.testing.assert_close(predictor.model(images.flip(-1))[0], probability)
    fitted_on = load_file(tmp_path / "run/stages/features/features.safetensors")["val"]
    torch.testing.assert_close(features, fitted_on, atol=1e-3, rtol=1e-2)
    maps = np.stack([grad_cams(predictor.model, images[:1], name).heats[0, 0] for name in ("covid", "non_covid")])
    assert 0 < maps[:, 4:-4, 4:-4].sum() == pytest.approx(maps.sum())
    succeed("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(exported, probability, atol=1e-3)
