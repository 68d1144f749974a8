"""`predict` reads as training did, and says what it inferred or left out."""

import os

import pandas as pd
import pytest

from chestlab import Predictor
from tests.support.files import chest_slice, up_to, write_dicom, write_pictures, write_values
from tests.support.running import chestlab, read_json, smoke, succeed


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on 12-bit pictures, of which one class is dark."""
    folder = tmp_path_factory.mktemp("twelve_bits")
    for seed in range(40):
        label, white = [("bright", 4095), ("dark", 1000)][seed % 2]
        write_values(folder / f"data/{label}/{seed}.png", up_to(white, seed))
    succeed(*smoke("finetune", folder / "data", folder / "run"))
    return folder / "run"


def probabilities(predictor, *paths):
    return pytest.approx(predictor.predict(*paths)["p_dark"].tolist(), abs=1e-5)


def test_a_dark_file_alone_gets_the_scale_and_the_probability_that_it_had_in_the_run(run):
    assert read_json(run / "model/model.json")["preprocessing"]["white_levels"] == [4095]
    scored = pd.read_csv(run / "predictions.csv")
    dark = scored[scored["label"] == "dark"].iloc[0]
    predictor = Predictor(run)
    assert probabilities(predictor, run.parent / "data" / dark["path"]) == [dark["p_dark"]]
    assert predictor.notices == []


def test_a_picture_far_beyond_the_models_scale_is_not_white(run, tmp_path):
    predictor, deeper = Predictor(run), write_values(tmp_path / "16.png", up_to(65535))
    usual = predictor.predict(write_values(tmp_path / "12.png", up_to(4095)))
    table = predictor.predict(deeper)
    assert table["p_dark"][0] == pytest.approx(usual["p_dark"][0], abs=1e-3)
    assert sum("16.png" in notice and "data.white_levels" in notice for notice in table.attrs["notices"]) == 1


def test_a_model_without_a_scale_gives_one_to_all_of_its_input(run, tmp_path):
    write_values(tmp_path / "1.png", up_to(1000))
    write_values(tmp_path / "2.png", up_to(4095))
    predictor = Predictor(run)
    expected, card = predictor.predict(tmp_path)["p_dark"].tolist(), predictor.model.card
    unscaled = card.preprocessing.model_copy(update={"white_levels": None})
    predictor.model.card = card.model_copy(update={"preprocessing": unscaled})
    assert probabilities(predictor, tmp_path) == expected
    assert "white was taken to be 4095" in predictor.notices[0]


def test_localizers_are_left_out_with_one_notice(run, tmp_path):
    for name, kind in [("slice", "AXIAL"), ("front", "LOCALIZER"), ("side", "LOCALIZER")]:
        write_dicom(tmp_path / "scan" / name, chest_slice(), Modality="CT", ImageType=["ORIGINAL", "PRIMARY", kind])
    said = succeed("predict", run, tmp_path / "scan", "--out", tmp_path / "out.csv")
    assert (said.count("is a localizer"), "Left out 2 files" in said) == (1, True)
    assert pd.read_csv(tmp_path / "out.csv")["path"].tolist() == [str(tmp_path / "scan/slice")]
    assert "localizer" in chestlab("predict", run, tmp_path / "scan/side", "--out", tmp_path / "out.csv").err


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_a_looping_link_is_named_and_the_other_rows_are_written(run, tmp_path, in_a_folder):
    scans = write_pictures(tmp_path / "scans", ["a.png", "z.png"])
    (scans / "loop.png").symlink_to("loop.png")
    os.mkfifo(tmp_path / "pipe.png")
    paths = [tmp_path / "pipe.png", *([scans] if in_a_folder else sorted(scans.iterdir()))]
    outcome = chestlab("predict", run, *paths, "--out", tmp_path / "out.csv", "--gradcam", tmp_path / "overlays")
    assert (outcome.code, "loop.png" in outcome.err, "pipe.png" in outcome.err) == (1, True, True)
    assert pd.read_csv(tmp_path / "out.csv")["path"].tolist() == [str(scans / "a.png"), str(scans / "z.png")]
