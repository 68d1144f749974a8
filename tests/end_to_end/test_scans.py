"""One answer for a whole scan."""

import shutil
import tracemalloc

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import SimpleITK
import torch
from PIL import Image

import chestlab
from chestlab.datamodules.phantoms import write_scan_phantoms
from chestlab.datamodules.readers.decoded_image import apply_window
from chestlab.lightning_modules.networks.pooling import ScanPooling
from tests.end_to_end.test_using_a_model import model_input
from tests.support.files import write_dicom
from tests.support.running import chestlab as command
from tests.support.running import read_json, results, smoke, succeed, succeed_in_process


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    return write_scan_phantoms(tmp_path_factory.mktemp("volumes"), patients=10, slices=(9, 14), size=48)


@pytest.fixture(scope="module")
def scan_run(tmp_path_factory, volumes):
    out = tmp_path_factory.mktemp("scan_run")
    return out, succeed(*smoke("tsrnet", volumes, out))


def voxels(file):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(file))


@pytest.mark.parametrize("kind", ["attention", "mean", "max", "top_k"])
@pytest.mark.parametrize("count", [1, 3, 9])
def test_pooling_ignores_the_order_of_slices_and_weighs_them_to_one(kind, count):
    torch.manual_seed(0)
    pooling, features = ScanPooling(kind, 6), torch.randn(2, count, 6)
    torch.testing.assert_close(pooling(features), torch.stack([pooling(one.flip(0)) for one in features]))
    torch.testing.assert_close(pooling.weights(features).sum(dim=1), torch.ones(2))
    assert (pooling.weights(features) > 0).sum(dim=1).max() <= (4 if kind == "top_k" else count)


def test_volumes_are_scans_by_default_in_the_split_the_figures_and_the_report(scan_run, volumes):
    out, printed = scan_run
    splits, metrics = pd.read_csv(out / "splits.csv"), read_json(out / "metrics.json")
    assert sorted(splits["path"]) == sorted(str(file.relative_to(volumes)) for file in volumes.rglob("*.gz"))
    assert (metrics["level"], metrics["test"]["n"]) == ("scan", (splits["split"] == "test").sum())
    assert "--level image" in printed
    assert ".nii.gz#" in (out / "report.html").read_text()


@pytest.mark.slow
def test_every_format_of_a_scan_gets_the_one_answer_that_was_scored(scan_run, volumes, tmp_path):
    scored = pd.read_csv(scan_run[0] / "predictions.csv").iloc[0]
    nifti, folder = volumes / scored["path"], tmp_path / "in"
    volume = voxels(nifti)
    (folder / "pngs").mkdir(parents=True)
    SimpleITK.WriteImage(SimpleITK.ReadImage(nifti), folder / "scan.mha")
    for z, values in enumerate(volume):
        for series, slices in [("1.2", volume), ("1.3", volume[::-1] - 200)]:
            tags = {"Modality": "CT", "SeriesInstanceUID": series, "ImagePositionPatient": [0, 0, z]}
            write_dicom(folder / f"dicom/{7 * z % len(volume)}-{z}-{series}.dcm", slices[z], **tags)
        Image.fromarray(np.rint(apply_window(values, -600, 1500) * 255).astype(np.uint8)).save(folder / f"pngs/{z}.png")
    words = ["predict", scan_run[0], nifti, folder, "--out", tmp_path / "p.csv", "--slices", tmp_path / "s.csv"]
    succeed(*words, "--gradcam", tmp_path / "maps")
    table, slices = pd.read_csv(tmp_path / "p.csv"), pd.read_csv(tmp_path / "s.csv")
    assert len(table) == 5  # the darker DICOM series is another scan
    assert np.isclose(table["p_covid"], scored["p_covid"], atol=0.01).sum() >= 4
    assert slices.groupby("scan")["score"].agg(["size", "sum"]).to_numpy() == pytest.approx(
        np.tile([len(volume), 1], (5, 1))
    )
    assert {Image.open(path).size for path in table["gradcam"]} == {(64, 96)}

    predictor = chestlab.Predictor(scan_run[0], "cpu")
    assert predictor.predict(volume)["p_covid"].tolist() == pytest.approx([scored["p_covid"]], abs=1e-3)
    succeed("export", scan_run[0], "--out", tmp_path / "m.onnx")
    session, files = onnxruntime.InferenceSession(tmp_path / "m.onnx"), sorted(folder.glob("pngs/*"))
    for chosen in (files, files[:1]):
        (exported,) = session.run(["probabilities"], {"images": model_input(predictor, chosen).numpy()})
        assert exported[:, 0] == pytest.approx(predictor.predict(chosen)["p_covid"].tolist(), abs=1e-3)


def test_a_slice_model_pools_its_rows_on_request(small_run, ct):
    patient = next(ct.glob("covid/*"))
    slices, scans = (chestlab.Predictor(small_run, per_scan=per_scan).predict(patient) for per_scan in (False, True))
    assert (scans["path"].tolist(), scans["p_covid"][0]) == ([str(patient)], pytest.approx(slices["p_covid"].mean()))


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["attention", pytest.param("max", marks=pytest.mark.slow)])
def test_folders_of_slices_train_on_frozen_features_in_folds(ct, second_ct, tmp_path, pooling):
    options = {"level": "scan", "folds": 2, "settings": {"network.pooling": pooling}}
    run = chestlab.run("probe", data=ct, profile="smoke", out=tmp_path / "run", **options)
    assert sorted(run.predictions.column("path")) == sorted(str(one.relative_to(ct)) for one in ct.glob("*/*"))
    assert (run.path / "folds/0/stages/pooling").exists() == (pooling == "attention")
    assert chestlab.evaluate(run, second_ct, out=tmp_path / "scored").results.test.n == 20
    assert chestlab.adapt(run, second_ct, out=tmp_path / "adapted").results.before.n == 20


def test_slices_that_form_no_scan_or_disagree_are_refused(ct, tmp_path):
    rows = pd.DataFrame({"path": sorted(ct.rglob("*.png"))}).assign(label=["a", "b"] * 45)
    rows.to_csv(tmp_path / "list.csv", index=False)
    assert "different labels" in command(*smoke("probe", tmp_path / "list.csv", tmp_path / "a", "--level", "scan")).err
    for number, file in enumerate(rows["path"]):
        (tmp_path / "flat" / file.parts[-3]).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "flat" / file.parts[-3] / f"{number}.png")
    assert "which images" in command(*smoke("probe", tmp_path / "flat", tmp_path / "b", "--level", "scan")).err


def test_a_long_scan_is_never_held_at_full_size(scan_run, volumes, tmp_path):
    large = voxels(next(volumes.rglob("*.gz"))).repeat(8, axis=1).repeat(8, axis=2).repeat(12, axis=0)
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(large), tmp_path / "long.mha")
    predictor = chestlab.Predictor(scan_run[0])
    tracemalloc.start()
    assert len(predictor.predict(tmp_path / "long.mha")) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes  # its slices as floats would take twice that


@pytest.mark.slow
def test_two_ranks_train_on_scans_resume_exactly_and_score_as_one_does(volumes, tmp_path):
    words = smoke("tsrnet", volumes, tmp_path / "run", "--devices", 2)
    succeed_in_process(words)
    first = results(tmp_path / "run")
    alone = chestlab.evaluate(tmp_path / "run", volumes, out=tmp_path / "alone").predictions.to_table()
    assert alone["p_covid"].tolist() == pytest.approx(
        pd.read_csv(tmp_path / "run/predictions.csv")["p_covid"].tolist(), abs=1e-4
    )
    for name in ("metrics.json", "stages/finetune/done.json", "stages/finetune/last.ckpt"):
        (tmp_path / "run" / name).unlink()
    succeed_in_process(words)
    assert results(tmp_path / "run") == first
