"""Runs that chestlab 0.1.0 stored: the one in format1/, and those beside the real data where it is at hand."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from pydantic import create_model

from chestlab import Predictor
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.run.identity import differences
from chestlab.experiments.stages.head import HeadStage
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.migrations import as_it_ran, format_1_key, format_1_stage
from chestlab.experiments.store.stored import StoredRun, split_fingerprint
from chestlab.experiments.store.tables import read_csv, write_csv
from tests.support.files import write_pictures
from tests.support.running import chestlab, read_json, smoke, succeed

OWN = Path(__file__).with_name("format1")
AS_TRAINED = ["--hardware.precision", "32-true", "--stages.finetune.epochs", 30, "--stages.head.components", 2]
UNTRIMMED = ["--data.trim_margins", "false"]  # as the changelog says to do for --reuse


class Stored(NamedTuple):
    run: Path
    expected: Path


def work_in_copy(source, tmp_path, monkeypatch):
    shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    for folder in [tmp_path / "copy", *(tmp_path / "copy").rglob("*/")]:
        folder.chmod(0o755)
    monkeypatch.chdir(tmp_path / "copy")


@pytest.fixture
def run(tmp_path, monkeypatch):
    work_in_copy(OWN, tmp_path, monkeypatch)
    return Path("run")


@pytest.fixture(params=["own", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tsrnet", "hierarchical"))])
def stored(request, tmp_path, monkeypatch):
    if request.param == "own":
        return Stored(request.getfixturevalue("run"), Path("expected.csv"))
    source = request.getfixturevalue("real_data").with_name("compat")
    if not source.is_dir():
        pytest.skip("there is no folder `compat` beside the real data")
    work_in_copy(source, tmp_path, monkeypatch)
    return Stored(Path(request.param), Path(f"{request.param}-expected.csv"))


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def resume(run):
    return ["run", run / "config.yaml", "--out", run]


def rewrite_split(run, change):
    """As if 0.1.0 had read the data in that way."""
    rows, record = change(read_csv(run / "splits.csv")), read_json(run / "run.json")
    record["identity"]["data"] = split_fingerprint(rows)
    write_csv(run / "splits.csv", rows)
    (run / "run.json").write_text(json.dumps(record))


def test_it_predicts_its_stored_probabilities(stored):
    pd.testing.assert_frame_equal(
        Predictor(stored.run).predict("images").iloc[:, :-1], pd.read_csv(stored.expected), atol=1e-4
    )


@pytest.mark.slow
def test_it_evaluates_exports_and_compares(stored):
    assert "has no guard" in succeed("evaluate", stored.run, "--data", "images", "--out", "scored")
    then, now = (read_csv(folder / "predictions.csv") for folder in (stored.run, Path("scored")))
    pd.testing.assert_frame_equal(now[then.columns], then, atol=1e-4)
    assert "onnxruntime and PyTorch differ by at most" in succeed("export", stored.run, "--out", "model.onnx")
    assert "+0.0" in succeed("compare", stored.run, "scored")


def test_it_adapts(stored):
    printed = succeed("adapt", stored.run, "--data", "images", "--out", "adapted", "--ignore-labels")
    before, after = (Predictor(run).predict("images") for run in (stored.run, "adapted"))
    pd.testing.assert_frame_equal(after.drop(columns="unfamiliar"), before)
    assert "answers stay as they are" in printed


def test_its_config_trains_nothing_and_changes_nothing(stored):
    before = contents(stored.run)
    printed = succeed(*resume(stored.run))
    assert printed.count("already done\n") == len(read_json(stored.run / "run.json")["identity"]["steps"])
    assert contents(stored.run) == before


def test_an_unfinished_run_goes_on_with_its_own_split(stored):
    splits, predictions = (read_csv(stored.run / name) for name in ("splits.csv", "predictions.csv"))
    last = list(read_json(stored.run / "run.json")["identity"]["steps"])[-1]
    for name in ("metrics.json", "predictions.csv", "trained_on.npy", f"stages/{last}/done.json"):
        (stored.run / name).unlink()
    assert f"Stage {last}\n" in succeed(*resume(stored.run))
    pd.testing.assert_frame_equal(read_csv(stored.run / "splits.csv"), splits)
    pd.testing.assert_frame_equal(read_csv(stored.run / "predictions.csv")[predictions.columns], predictions, atol=1e-3)


def test_its_first_command_finds_it_under_its_old_default_name(run):
    old = shutil.copytree(run, "runs/tsrnet-0123abcd")
    assert f"-> {old}" in succeed("run", "tsrnet", "--profile", "smoke", "--data", "images", *AS_TRAINED)
    assert len(list(Path("runs").iterdir())) == 1


def test_a_run_that_reuses_it_gets_its_split_and_stages(run):
    words = smoke("tsrnet", "images", "snn", *AS_TRAINED, *UNTRIMMED, "--stages.head.classifier", "snn")
    assert succeed(*words, "--reuse", run).count("reused from") == 3
    assert Path("snn/splits.csv").read_text() == (run / "splits.csv").read_text()
    assert succeed(*words).count("already done") == 4


@pytest.mark.parametrize(("resolved", "reused"), [("32-true", 4), ("bf16-mixed", 0)])
def test_its_stages_of_automatic_precision_are_reused_only_in_that_precision(run, resolved, reused):
    config = as_it_ran(load_config("run/config.yaml", {"hardware": {"precision": "auto"}}), 1)
    steps = make_plan(config, StoredRun.read(RunFolder(run)), precision=resolved).steps
    for step in steps:  # as 0.1.0 would have marked them
        RunFolder(run).mark_done(step.name, step.done | {"key": format_1_key(step)})
    assert sum(format_1_stage(RunFolder(run), step) is not None for step in steps) == reused


@pytest.mark.slow
def test_its_config_repeats_it_in_another_folder(run):
    succeed("run", run / "config.yaml", "--out", "again", "--stages.moco_target", "null")
    assert Path("again/splits.csv").read_text() == (run / "splits.csv").read_text()


def test_nothing_is_reused_from_a_run_that_saw_other_pixels(run):
    np.save(run / "trained_on.npy", np.load(run / "trained_on.npy") // 4)
    printed = succeed(*smoke("tsrnet", "images", "new", *AS_TRAINED, *UNTRIMMED, "--reuse", run))
    assert "it read these files as other images" in printed
    assert ": reused" not in printed


@pytest.mark.parametrize("default", [None, 0, 3])
def test_a_new_setting_orphans_no_run_and_changes_no_key_while_it_is_off(run, default):
    folder, config = RunFolder(run), as_it_ran(load_config("run/config.yaml"), 1)
    later = create_model("LaterHead", __base__=HeadStage, added=(int | None, default))
    later_config = create_model("LaterConfig", __base__=RunConfig, stages=(dict, ...))
    config = later_config.model_construct(
        **dict(config, stages=config.stages | {"head": later(**dict(config.stages["head"]))})
    )
    plan, keys = make_plan(config, StoredRun.read(folder)), folder.record()["identity"]["steps"]
    assert differences(folder, plan) == []
    assert {step.name: step.key for step in plan.steps} == keys
    assert ({step.name: step.key_as_new for step in plan.steps} == keys) == (not default)


def test_it_keeps_labels_that_are_now_read_differently(run):
    rewrite_split(run, lambda rows: rows.replace({"label": {"non_covid": "non covid"}}))
    plan = make_plan(load_config("run/config.yaml"), StoredRun.read(RunFolder(run)))
    assert plan.data.split.images.classes == ["covid", "non covid"]
    assert plan.data.fingerprint == read_json(run / "run.json")["identity"]["data"]


def test_a_split_that_leaks_is_kept_with_a_warning_but_not_handed_on(run):
    sides = ["train", "val", "train", "test"]
    rewrite_split(run, lambda rows: rows.assign(group=rows["id"], split=sides * (len(rows) // 4)))
    assert "16 patients or images in more than one split" in succeed(*resume(run))
    plan = make_plan(load_config("run/config.yaml"), relatives=[StoredRun.read(RunFolder(run))])
    assert plan.data.split.images.rows.groupby("patient")["split"].nunique().max() == 1


@pytest.mark.parametrize("change", ["added", "replaced", "removed", "edited split"])
def test_changed_data_is_still_refused(run, change):
    first = min(Path("images").rglob("*.png"))
    if change == "removed":
        first.unlink()
    elif change == "edited split":
        (run / "splits.csv").write_text((run / "splits.csv").read_text().replace(",train", ",test", 2))
    else:
        write_pictures(Path(), [first.with_name("new.png") if change == "added" else first])
    before = contents(run)
    assert "the images, their labels or their split have changed" in chestlab(*resume(run)).err
    assert contents(run) == before


def test_evaluate_leaves_out_new_pictures_of_its_patients(run):
    later = write_ct_phantoms(Path("later"), patients=8, slices=1, size=32, seed=8)
    for folder in later.glob("*/phantom-8-*"):
        folder.rename(folder.with_name(folder.name.replace("-8-", "-")))
    succeed("evaluate", run, "--data", later, "--out", "scored")
    tested = (
        set(read_csv(folder / "splits.csv").query("split == 'test'")["group"]) for folder in (run, Path("scored"))
    )
    assert next(tested) == next(tested)
