"""Training on, scoring and predicting a number."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import pytorch_lightning as pl
import SimpleITK
import torch
from PIL import Image

import chestlab
from chestlab.datamodules import ImageDataModule
from chestlab.datamodules.layouts import Columns
from chestlab.datamodules.phantoms import write_xray_phantoms
from chestlab.errors import ChestlabError
from chestlab.lightning_modules import Network, Optimization, Regressor, create_backbone
from tests.end_to_end.test_using_a_model import model_input
from tests.support.running import chestlab as command
from tests.support.running import read_json, smoke, succeed, wandb_records

NUMBER = ["--data.columns.label", "Density", "--data.target", "number"]
ANSWERS = ["predicted", "predicted_low", "predicted_high"]


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """150 films from two clinics. The grey of a square in each gives its density, from -900 to -100."""
    folder = write_xray_phantoms(tmp_path_factory.mktemp("films"), patients=150, classes=["normal"], size=48)
    files = sorted(folder.rglob("*.png"))
    density = np.random.default_rng(0).uniform(-900, -100, len(files)).round(1)
    for file, value in zip(files, density, strict=True):
        pixels = np.array(Image.open(file))
        pixels[14:34, 14:34] = 255 * (1 + value / 1000)
        Image.fromarray(pixels).save(file)
    rows = {"File": files, "Density": density, "Clinic": ["North", "South"] * 75, "Sex": list("FFM") * 50}
    pd.DataFrame(rows).to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


@pytest.fixture(scope="module")
def run(tmp_path_factory, films):
    out = tmp_path_factory.mktemp("number")
    return out, succeed(*smoke("probe", films, out, *NUMBER, "--evaluation.by", "sex"))


def assert_learnt(folder, share=0.5):
    test = read_json(folder / "metrics.json")["test"]
    assert test["mae"] < share * test["median_mae"]
    return test


def test_the_figures_follow_from_the_predictions(run):
    out, printed = run
    test, table = assert_learnt(out), pd.read_csv(out / "predictions.csv")
    assert test["mae"] == pytest.approx((table["predicted"] - table["label"]).abs().mean())
    assert test["coverage"] == pytest.approx(table["label"].between(*(table[end] for end in ANSWERS[1:])).mean())
    metrics = read_json(out / "metrics.json")
    assert list(metrics["by"]) == ["site", "sex", "true Density"]
    assert metrics["val"]["mae"] == pytest.approx(read_json(out / "stages/head/done.json")["val/mae"], rel=1e-2)
    assert "To estimate Density" in printed
    for words in ("beats predicting the median of Density", "Coverage", "By sex"):
        assert words in (out / "report.html").read_text()


def test_predict_gives_what_was_scored(run, films, tmp_path):
    scored = pd.read_csv(run[0] / "predictions.csv")[:5]
    files = [films.parent / path for path in scored["path"]]
    succeed("predict", run[0], *files, "--out", tmp_path / "p.csv", "--gradcam", tmp_path / "maps")
    table = pd.read_csv(tmp_path / "p.csv")
    assert list(table) == ["path", *ANSWERS, "gradcam", "unfamiliar"]
    np.testing.assert_allclose(table[ANSWERS], scored[ANSWERS], rtol=1e-3)


def test_adapting_learns_a_new_sites_offset_and_interval(run, films, tmp_path):
    scored = pd.read_csv(run[0] / "predictions.csv")
    scored["path"] = [films.parent / path for path in scored["path"]]
    pd.DataFrame({"File": scored["path"], "Density": scored["label"] + 300}).to_csv(tmp_path / "new.csv", index=False)
    adapted = chestlab.adapt(
        run[0], tmp_path / "new.csv", out=tmp_path / "new", settings={"data.columns.label": "Density"}
    )
    before, after = adapted.results.before, adapted.results.test
    assert (before.bias, after.bias) == (pytest.approx(-300, abs=40), pytest.approx(0, abs=20))
    assert (before.coverage < 0.2, after.coverage > 0.75) == (True, True)
    predictor = chestlab.Predictor(adapted.path)
    table = predictor.predict(scored["path"].tolist())
    assert (table["predicted"] - scored["label"] - 300).abs().mean() <= after.mae
    assert predictor.summary[1].startswith("Mean estimate of Density: ")
    assert "We adapted a model" in (adapted.path / "model/README.md").read_text()


def test_what_does_not_apply_is_refused_by_name(run, films, tmp_path):
    assert "'Density'" in command(*smoke("probe", films, tmp_path / "a", *NUMBER[:2])).err
    assert "has no rule" in command("export", run[0], "--out", tmp_path / "m.onnx", "--rule", "threshold").err


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [([7] * 150, NUMBER, "has the same Density"), ([-15] + [0] * 149, NUMBER[:2], "add --data.target number")],
)
def test_labels_that_cannot_be_learnt_are_explained(films, tmp_path, values, options, words):
    pd.read_csv(films).assign(Density=values)[:20].to_csv(tmp_path / "list.csv", index=False)
    assert words in command(*smoke("probe", tmp_path / "list.csv", tmp_path / "run", *options)).err


def test_another_set_is_scored_without_the_setting(run, films, tmp_path):
    scored = chestlab.evaluate(run[0], films, out=tmp_path, settings={"data.columns.label": "Density"})
    assert scored.results.test.mae == pytest.approx(read_json(run[0] / "metrics.json")["test"]["mae"], rel=1e-4)
    assert chestlab.compare(run[0], tmp_path).differences[0].figures["mae"].value == pytest.approx(0, abs=1e-2)


@pytest.mark.slow
def test_an_ensemble_of_folds_has_its_own_interval_in_predict_and_onnx(films, tmp_path):
    out = tmp_path / "run"
    printed = succeed(*smoke("tsrnet", films, out, *NUMBER, "--folds", 3, "--wandb", "lab"))
    assert 0.8 < assert_learnt(out)["coverage"] <= 1
    assert "W&B failed" not in printed
    assert all(key in json.dumps(wandb_records(out)) for key in ("test/mae", "test/coverage", "predicted_against_true"))

    files = [films.parent / path for path in pd.read_csv(films)["File"][:8]]
    predictor = chestlab.Predictor(out, "cpu")
    table, members = predictor.predict(files), [chestlab.Predictor(out / f"folds/{n}").predict(files) for n in range(3)]
    np.testing.assert_allclose(table["predicted"], np.mean([one["predicted"] for one in members], axis=0), rtol=1e-4)
    margins = [(one["predicted_high"] - one["predicted"]).mean() for one in members]
    assert min(margins) / 2 < (table["predicted_high"] - table["predicted"]).mean() <= max(margins) + 0.01
    succeed("export", out, "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    exported = session.run(ANSWERS, {"images": model_input(predictor, files).numpy()})
    np.testing.assert_allclose(np.transpose(exported), table[ANSWERS], rtol=1e-3)


@pytest.mark.slow
def test_a_study_compares_finetuning_with_each_site_left_out(films, tmp_path):
    settings = {"data.columns.label": "Density", "data.target": "number", "leave_out": "Clinic"}
    variants = {"short": {"stages.finetune.epochs": 1}, "long": {"stages.finetune.epochs": 5}}
    (tmp_path / "s.yaml").write_text(json.dumps({"recipe": "finetune", "settings": settings, "variants": variants}))
    printed = succeed("study", tmp_path / "s.yaml", "--profile", "smoke", "--data", films, "--out", tmp_path / "study")
    assert "each by a model that never saw its Clinic" in printed
    assert pd.read_csv(tmp_path / "study/differences.csv")["mae_difference"][0] < 0
    stage = next(tmp_path.glob("study/long/*/folds/0/stages/finetune"))
    history = pd.read_csv(stage / "history.csv")
    assert read_json(stage / "done.json")["kept_epoch"] == history["epoch"][history["val/mae"].idxmin()]


@pytest.mark.slow
def test_a_scan_gets_one_number_through_its_lungs(ct, tmp_path):
    rows = []
    for number, patient in enumerate(sorted(ct.glob("*/*/"))):
        slices = np.stack([np.array(Image.open(file).convert("L")) for file in sorted(patient.iterdir())] * 2)
        hounsfield = (slices / 255 - 0.5) * 1500 - 600
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(hounsfield.astype(np.int16)), tmp_path / f"{number}.nii.gz")
        rows.append({"File": f"{number}.nii.gz", "Density": number / 4})
    pd.DataFrame(rows).to_csv(tmp_path / "list.csv", index=False)
    out = tmp_path.with_name(f"{tmp_path.name}-run")
    succeed(*smoke("robust", tmp_path / "list.csv", out, *NUMBER))
    metrics, scored = read_json(out / "metrics.json"), pd.read_csv(out / "predictions.csv")
    assert (metrics["level"], "attention" in metrics) == ("scan", True)
    predictor, file = chestlab.Predictor(out, "cpu"), tmp_path / scored["path"][0]
    np.testing.assert_allclose(predictor.predict(file)[ANSWERS], scored[ANSWERS][:1], atol=1e-3)
    assert list(predictor.predict_slices(file)) == ["scan", "path", "score", "predicted"]


@pytest.mark.slow
def test_a_regressor_from_a_trainer_of_your_own_is_stored_in_its_unit(films, tmp_path):
    torch.manual_seed(0)
    data = ImageDataModule(films, image_size=32, batch_size=8, target="number", columns=Columns(label="Density"))
    network = Network([create_backbone("tiny_resnet", image_size=32, pretrained=False)], num_classes=1)
    module = Regressor(network, Optimization(lr=3e-3), **data.label_scale._asdict())
    trainer = pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    (tested,) = trainer.test(Regressor.load_from_checkpoint(tmp_path / "last.ckpt"), data, verbose=False)

    with pytest.raises(ChestlabError, match="label_scale"):
        chestlab.save_model(Regressor(network), data, tmp_path / "unscaled")
    stored = chestlab.save_model(module, data, tmp_path / "own")
    scored = chestlab.evaluate(stored, films, out=tmp_path / "scored", settings={"data.columns.label": "Density"})
    assert scored.results.test.mae == pytest.approx(tested["test/mae"], rel=1e-3)
