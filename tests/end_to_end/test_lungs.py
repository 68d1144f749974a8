import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.ndimage import binary_dilation

import chestlab as api
from chestlab import Predictor
from chestlab.datamodules import ImageDataModule, read_image, trim_margins
from chestlab.datamodules.cache.decoding import clear_cache
from chestlab.datamodules.phantoms import write_scan_phantoms
from chestlab.datamodules.snapshot import Snapshot
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.overlays import explain
from chestlab.experiments.run.lungs_choice import settle_lungs
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.trained_on import Seen
from chestlab.lightning_modules import Classifier, Network
from chestlab.lightning_modules.networks.transfer import read_weights
from tests.lightning_modules.training import plain_trainer, tiny
from tests.support.chests import draw_xray, save, write_xrays
from tests.support.files import write_pictures
from tests.support.running import (
    COMPLETE,
    chestlab,
    read_json,
    results,
    smoke,
    succeed,
    succeed_in_process,
    wandb_records,
)


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    return write_xrays(tmp_path_factory.mktemp("films"))


@pytest.fixture(scope="module")
def bare_films(tmp_path_factory):
    return write_xrays(tmp_path_factory.mktemp("bare"), first_seed=100, masks=False)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory, films):
    succeed(*smoke("lungs", films, out := tmp_path_factory.mktemp("segmenter")))
    return out


@pytest.fixture(scope="module")
def robust(tmp_path_factory, films):
    succeed(*smoke("robust", films, out := tmp_path_factory.mktemp("robust")))
    return out


def plan_of(recipe, data, masks=None, **settings):
    return make_plan(load_config(recipe, {"profile": "smoke", "data": {"path": data, "masks": masks}} | settings))


def test_a_segmenter_learns_and_its_run_is_whole_and_resumes(segmenter, films):
    assert all((segmenter / name).is_file() for name in COMPLETE)
    metrics, table = read_json(segmenter / "metrics.json"), pd.read_csv(segmenter / "predictions.csv")
    assert metrics["test"]["dice"] == pytest.approx(table["dice"].mean())
    assert metrics["test"]["intervals"]["dice"][0] > 0.85
    before = results(segmenter)
    (segmenter / "predictions.csv").write_text("id,dice\n")
    assert "already done" in succeed("run", segmenter / "config.yaml", "--out", segmenter)
    assert results(segmenter) == before


@pytest.mark.parametrize("run", ["segmenter", "robust"])
def test_predict_writes_each_mask_at_its_pictures_size_and_path(run, request, tmp_path):
    run, truth = request.getfixturevalue(run), {}
    for seed, (name, mask, shape) in enumerate(
        [("a/x.jpg", "a/x.png", (90, 70)), ("a/x.png", "a/x-2.png", (64, 64)), ("1.2.3.tif", "1.2.3.png", (200, 220))]
    ):
        pixels, lungs, _ = draw_xray(500 + seed, shape=shape)
        margins = ((0, 20 * seed), (50 * seed, 0))
        save(tmp_path / "new" / name, np.pad(pixels, margins))
        truth[mask] = np.pad(lungs, margins)
    words = ["predict", run, tmp_path / "new", "--out", tmp_path / "p.csv", "--masks", tmp_path / "masks"]
    succeed(*words)
    assert "Another image's mask is a/x.png" in succeed(*words)  # its own earlier masks are replaced
    for name, lungs in truth.items():
        mask = np.asarray(Image.open(tmp_path / "masks" / name))
        assert set(np.unique(mask)) == {0, 255}
        assert np.mean((mask > 0) != lungs) < lungs.mean() / 2
    save(tmp_path / "masks/a/x.png", truth["a/x.png"][:10])
    assert "not earlier masks, or were changed since, such as x.png" in chestlab(*words).err


def test_a_segmenter_is_scored_only_on_what_it_has_not_seen(segmenter, films, tmp_path):
    _, scores, table = api.evaluate(segmenter, films, out=tmp_path)
    pd.testing.assert_series_equal(table["dice"], pd.read_csv(segmenter / "predictions.csv")["dice"])
    assert f"Left out {60 - len(table)} images" in " ".join(scores.notices)


@pytest.mark.slow
def test_scores_predict_and_onnx_agree_and_need_no_masks(robust, films, tmp_path):
    scored = pd.read_csv(robust / "predictions.csv")
    files = [shutil.copy(films / path, tmp_path) for path in scored["path"]]
    table = Predictor(robust).predict(*files)
    np.testing.assert_allclose(table["p_effusion"], scored["p_effusion"], atol=1e-4)
    succeed("export", robust, "--out", tmp_path / "m.onnx")
    size = read_json(robust / "model/model.json")["preprocessing"]["image_size"]
    images = (Image.fromarray(trim_margins(read_image(films / path))) for path in scored["path"])
    pixels = np.rint(255 * np.stack([image.resize((size, size), Image.Resampling.BILINEAR) for image in images]))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    probabilities, unfamiliar = session.run(
        ["probabilities", "unfamiliar"], {"images": pixels[:, None] / np.float32(255)}
    )
    np.testing.assert_allclose(probabilities[:, 0], scored["p_effusion"], atol=1e-4)
    assert unfamiliar.tolist() == table["unfamiliar"].tolist() == scored["unfamiliar"].tolist()


def test_a_datamodule_serves_the_lungs_that_its_saved_model_cuts_from_whole_images(segmenter, bare_films, tmp_path):
    data = ImageDataModule(bare_films, image_size=32, batch_size=8, lungs=segmenter)
    plain_trainer(limit_train_batches=1).fit(module := Classifier(Network([tiny()], len(data.classes))), data)
    served = next(iter(data.test_dataloader())).image / 255
    (cropped := ImageDataModule(bare_films, image_size=32, batch_size=8, lungs=api.Lungs(segmenter, "crop"))).setup()
    darkened = next(iter(cropped.test_dataloader())).image / 255 - served
    assert darkened.min() == 0 < 0.2 < darkened.max()  # only what lies outside the lungs is blacked out

    predictor = Predictor(api.save_model(module, data, tmp_path), "cpu")
    features = predictor.embed(*(bare_films / path for path in data.parts["test"].rows["path"][:8])).vectors
    np.testing.assert_allclose(features, module.network.eval().features(served).detach(), atol=0.01)
    assert len(Seen.read(RunFolder(tmp_path)).thumbnails) > len(data.split.images)  # the segmenter's images too


def test_a_datamodule_refuses_a_run_without_a_segmenter_and_an_unknown_mode(small_run, segmenter, films):
    for lungs, message in [(small_run, "has no segmenter"), (api.Lungs(segmenter, "cut"), "'crop' or 'mask'")]:
        with pytest.raises(api.ChestlabError, match=message):
            ImageDataModule(films, image_size=32, lungs=lungs).setup()


def test_an_implausible_mask_makes_an_image_unfamiliar(robust, films, tmp_path):
    model = Model.load(robust)
    model.guards[0].offset += 100  # the guard passes everything
    model.views[0].finder.limits[0] = 0.6
    copy = shutil.copytree(robust, tmp_path / "run")
    model.save(copy / "model")
    assert Predictor(copy).predict(films)["unfamiliar"].all()
    assert api.evaluate(copy, films, out=tmp_path / "scored").results.unfamiliar == 1
    with torch.no_grad():
        assert model(torch.tensor(draw_xray(0, shape=(128, 128))[0] / 255).float()[None, None])[2].all()


def test_an_opaque_lung_is_never_called_healthy_without_a_mark(robust, tmp_path):
    for seed in range(10):
        pixels, lungs, _ = draw_xray(700 + seed)
        save(tmp_path / f"new/normal/clear{seed}.png", pixels)
        pixels[lungs & (np.arange(64) < 32)] = 200
        save(tmp_path / f"new/effusion/opaque{seed}.png", pixels)
    model = Model.load(robust)
    model.guards[0].offset += 100  # nothing else marks an image, and every one is called normal
    model.views[0].finder.limits = torch.tensor([0, 1, torch.inf])
    model.nodes[0].logit_shift += torch.tensor([0, 100])
    model.save(shutil.copytree(robust, tmp_path / "run") / "model")
    table = Predictor(tmp_path / "run").predict(tmp_path / "new")
    assert set(table["predicted"]) == {"normal"}
    assert table["unfamiliar"].tolist() == table["path"].str.contains(r"opaque\d").tolist()
    api.evaluate(tmp_path / "run", tmp_path / "new", out=tmp_path / "scored")
    scored = pd.read_csv(tmp_path / "scored/predictions.csv")
    assert scored["unfamiliar"].tolist() == (scored["label"] == "effusion").tolist()


def test_the_evidence_shows_a_marker_outside_the_lungs(robust):
    metrics, report = read_json(robust / "metrics.json"), (robust / "report.html").read_text()
    assert metrics["shortcuts"]["outside_lungs"]["accuracy"] > 0.9
    assert metrics["shortcuts"]["lung_shape"]["accuracy"] < 0.9
    assert metrics["attention"]["n"] == metrics["test"]["n"]
    assert metrics["lesions"]["n"] == metrics["members"]["test"]["by_class"]["effusion"]
    assert metrics["attention"]["lung_area"] == pytest.approx(0.52, abs=0.06)  # two ovals in their box
    assert metrics["lesions"]["chance_in_lungs"] == pytest.approx(0.2**2 / (2 * 0.27 * 0.6), abs=0.02)
    assert all(words in report for words in ("Grad-CAM inside the lungs", "Peak in a lesion", "Shape of the lungs"))


def test_grad_cam_shows_what_the_network_saw_and_evidence_only_there(robust):
    model, (pixels, lungs, _) = Model.load(robust), draw_xray(7, is_ill=True, shape=(128, 128))
    image, seen = np.hsplit(np.asarray(explain(model, pixels[None], "effusion")), 2)
    np.testing.assert_array_equal(image[..., 0], pixels)
    assert not seen[~binary_dilation(lungs, iterations=22)].any()
    assert seen[lungs].any(axis=1).mean() > 0.95
    assert "points to a shortcut" not in (robust / "report.html").read_text()


def test_a_model_of_whole_pictures_is_judged_by_the_sets_own_masks(films, tmp_path):
    attention = api.run("probe", data=films, profile="smoke", out=tmp_path / "run").results.attention
    assert attention.lung_area == pytest.approx(0.2, abs=0.03)
    refusal = chestlab("predict", tmp_path / "run", films, "--out", tmp_path / "p.csv", "--masks", tmp_path / "m").err
    assert "trained without --lungs" in refusal


@pytest.mark.parametrize("recipe", sorted(set(shipped("recipe")) - {"lungs"}))
def test_every_recipe_sees_its_pictures_through_a_segmenter_that_learns_from_no_test_picture(recipe, films):
    plan = plan_of(recipe, films, lungs="crop", tree=None)
    first, *others = plan.steps
    assert all(step.lungs.segmenter is first for step in others)
    assert set(first.parts["train"].rows["id"]) == set(plan.data.split.part("train").rows["id"])
    assert not any(step.lungs for step in plan_of(recipe, films, lungs="off", tree=None).steps)


def test_a_set_of_masks_loses_its_copies_of_held_out_pictures(films, bare_films):
    plan = plan_of("robust", films, masks=films, split={"seed": 5})
    learnt = {one for part in plan.steps[0].parts.values() for one in part.rows["id"]}
    assert learnt <= set(plan.data.split.part("train").rows["id"])
    plan = plan_of("robust", bare_films, masks=films)
    assert len(plan.trained_on().thumbnails) == sum(
        map(len, [*plan.steps[0].parts.values(), *plan.steps[1].parts.values()])
    )


def test_no_picture_that_an_earlier_segmenter_learnt_from_is_tested(segmenter, films):
    seen = pd.read_csv(segmenter / "splits.csv").query("split != 'test'")["id"]
    assert not plan_of("robust", films, masks=segmenter, seed=3).data.split.part("test").rows["id"].isin(seen).any()


def test_only_the_steps_that_a_change_touches_get_other_keys(films, tmp_path):
    def keys(data=films, **settings):
        return [step.key for step in plan_of("robust", data, **settings).steps]

    usual = keys()
    assert [a == b for a, b in zip(keys(lungs="crop"), usual, strict=True)] == [True, False, False]
    assert [a == b for a, b in zip(keys(stages={"head": {"copies": 2}}), usual, strict=True)] == [True, False, False]
    copy = shutil.copytree(films, tmp_path / "copy")
    assert keys(copy) == usual
    for file in copy.glob("*/lung masks/*.png"):
        save(file, np.asarray(Image.open(file))[::-1])
    assert not set(keys(copy)) & set(usual)


@pytest.mark.parametrize("source", ["segmenter", "robust"])
def test_a_segmenter_comes_from_an_earlier_run(source, request, bare_films, tmp_path):
    source = request.getfixturevalue(source)
    succeed(*smoke("finetune", bare_films, tmp_path, "--lungs", "crop", "--mask-data", source))
    name = "stages/lungs/weights.safetensors"
    assert (tmp_path / name).read_bytes() == (source / name).read_bytes()


def test_x_rays_without_masks_are_used_whole_and_the_run_says_so_first(bare_films, tmp_path):
    printed = succeed(*smoke("robust", bare_films, tmp_path, "--folds", 2))
    assert printed.startswith("Note: These X-rays have no lung masks")
    assert "chestlab data covid-qu-ex" in (tmp_path / "report.html").read_text()
    assert not Model.load(tmp_path).views
    assert "Stage head\n" not in succeed(*smoke("robust", bare_films, tmp_path, "--folds", 2))


def test_auto_masks_ct_and_x_rays_with_masks_unless_the_run_began_without(films, bare_films, ct):
    def settled(data, masks=None, ran_with=None):
        config = load_config("robust", {"profile": "smoke", "data": {"path": data, "masks": masks}})
        return settle_lungs(config, Snapshot(), ran_with).lungs

    assert [settled(films), settled(ct), settled(bare_films, masks=films)] == ["mask"] * 3
    assert [settled(bare_films), settled(films, ran_with="off")] == ["off"] * 2


@pytest.mark.slow
def test_a_set_of_masks_trains_its_segmenter_once_for_a_machine(films, bare_films, tmp_path):
    def is_trained(name, *options):
        words = smoke("probe", bare_films, tmp_path / name, "--lungs", "crop", "--mask-data", films, *options)
        return "Taken from the cache" not in succeed(*words, "--data.cache", tmp_path / "cache")

    assert is_trained("first")
    assert not is_trained("second", "--data.image_size", 48)
    first, second = (read_weights(tmp_path / name / "stages/lungs/weights.safetensors") for name in ("first", "second"))
    torch.testing.assert_close(first, second)
    (kept,) = (tmp_path / "cache").glob("*segmenter*")
    kept.write_bytes(b"damaged")
    assert is_trained("third")
    clear_cache(tmp_path / "cache")
    assert not kept.exists()


def test_what_cannot_work_is_refused_with_its_cause(films, bare_films, segmenter, small_run, tmp_path):
    out, noise = tmp_path / "out", write_pictures(tmp_path / "noise", [f"{'ab'[n % 2]}/{n}.png" for n in range(40)])
    for words, cause in [
        (smoke("robust", bare_films, out, "--lungs", "mask"), "Give --mask-data"),
        (smoke("lungs", bare_films, out), "Expected `images/` beside `masks/`"),
        (smoke("lungs", films, out, "--folds", 3), "takes no --folds"),
        (smoke("probe", films, out, "--mask-data", films), "Add --lungs mask"),
        (smoke("robust", films, out, "--mask-data", small_run), "has no segmenter"),
        (smoke("robust", films, out, "--mask-data", tmp_path / "gone"), "gone does not exist"),
        (smoke("robust", films, out, "--stages.lungs.size", 50), "multiple of 32"),
        (["adapt", segmenter, "--data", films, "--out", out], "holds a lung segmenter"),
        (["compare", segmenter, small_run], "figures of a lung segmenter"),
    ]:
        assert cause in chestlab(*words).err
        assert not out.exists()
    assert "finds no plausible lungs" in chestlab(*smoke("robust", noise, out, "--mask-data", segmenter)).err


@pytest.mark.slow
def test_each_fold_has_its_own_segmenter_in_the_ensemble(films, tmp_path):
    succeed(*smoke("robust", films, tmp_path / "run", "--folds", 2))
    files = sorted(films.glob("*/images/1?.png"))
    whole, *each = (Predictor(tmp_path / "run" / one).predict(*files) for one in ("", "folds/0", "folds/1"))
    assert len(Model.load(tmp_path / "run").views) == 2
    np.testing.assert_allclose(whole["p_effusion"], sum(one["p_effusion"] for one in each) / 2, atol=1e-4)
    succeed("adapt", tmp_path / "run", "--data", write_xrays(tmp_path / "new", 8, 200), "--out", tmp_path / "adapted")
    succeed("export", tmp_path / "adapted", "--out", tmp_path / "m.onnx")


@pytest.mark.slow
def test_scans_without_masks_teach_their_own_segmenter(tmp_path):
    scans = write_scan_phantoms(tmp_path / "scans", patients=8, slices=(10, 14))
    assert "a threshold rule teaches the segmenter" in succeed(*smoke("robust", scans, tmp_path / "run"))
    scored = pd.read_csv(tmp_path / "run/predictions.csv")
    outputs = ["--out", tmp_path / "p.csv", "--masks", tmp_path / "masks"]
    succeed("predict", tmp_path / "run", scans / scored["path"][0], *outputs)
    assert pd.read_csv(tmp_path / "p.csv")["p_covid"][0] == pytest.approx(scored["p_covid"][0], abs=1e-4)
    assert len(list((tmp_path / "masks").glob("phantom-*#*.png"))) >= 10


@pytest.mark.slow
def test_a_segmenter_logs_its_dice_to_wandb_and_exports(films, tmp_path):
    succeed(*smoke("lungs", films, tmp_path / "run", "--wandb", "project"))
    assert all(key in str(wandb_records(tmp_path / "run")) for key in ("test/dice_low", "lungs/val/dice"))
    assert "differ by at most" in succeed("export", tmp_path / "run", "--out", tmp_path / "m.onnx")


@pytest.mark.slow
@pytest.mark.device
def test_two_ranks_train_the_segmenter_and_what_follows_it(films, tmp_path):
    options = ["--lungs", "mask", "--devices", 2, "--stages.head.copies", 1]
    options += ["--hardware.accelerator", "cuda" if torch.cuda.device_count() > 1 else "cpu"]
    succeed_in_process(smoke("tsrnet", films, tmp_path, *options))
    scored = pd.read_csv(tmp_path / "predictions.csv")
    table = Predictor(tmp_path).predict(*(films / path for path in scored["path"]))
    np.testing.assert_allclose(table["p_effusion"], scored["p_effusion"], atol=1e-3)
    assert pd.read_csv(tmp_path / "stages/lungs/history.csv")["val/dice"].iloc[-1] > 0.85
