"""Whole searches. They use a tiny frozen network, so that a trial only fits heads."""

import shutil

import pandas as pd
import pytest

import chestlab
from benchmarks.noise_search import search_on_noise
from chestlab.datamodules.phantoms import write_xray_phantoms
from chestlab.experiments.tuning import running
from tests.support.running import chestlab as command
from tests.support.running import read_json, succeed

# With 4,000 components a trial fails, which shows only once the data is known.
SPACE = """
stages.head.alpha: {min: 0.01, max: 100, log: true}
stages.head.components: [1, 8, 4000]
"""
WEAK = ["--stages.head.reducer", "pca", "--stages.head.components", 1]


def tune(data, out, *options):
    (space := out.with_name("space.yaml")).write_text(SPACE)
    return ["tune", "probe", "--profile", "smoke", "--data", data, "--out", out, "--space", space, *WEAK, *options]


def ids(run, *parts):
    rows = pd.read_csv(run / "splits.csv")
    return set(rows["id"][rows["split"].isin(parts)])


@pytest.fixture(scope="module")
def search(hospitals, tmp_path_factory):
    out = tmp_path_factory.mktemp("search") / "search"
    return out, succeed(*tune(hospitals, out, "--trials", 8))


def test_no_trial_uses_the_test_set_and_the_winner_trains_on_all_the_rest(search):
    out, _ = search
    folds, tested = list(out.glob("trials/*/folds/*")), ids(out / "best", "test")
    assert len(folds) >= 9
    for fold in folds:
        assert ids(fold, "unused") == tested
        assert ids(fold, "train", "val", "test") == ids(out / "best", "train", "val")
    assert ids(out / "defaults", "test") == tested


def test_the_best_inner_score_wins_and_a_failure_costs_one_trial(search):
    out, printed = search
    trials = pd.read_csv(out / "trials.csv")
    assert trials.loc[0, ["stages.head.alpha", "stages.head.components"]].tolist() == ["auto", 1]
    assert (trials["state"] == "failed").tolist() == (trials["stages.head.components"] == 4000).tolist()
    assert "4000 components" in trials["cause"].dropna().iloc[0]
    assert trials["inner_auc"].dropna().tolist() == pytest.approx(
        trials[trials["state"] == "complete"].filter(like="fold_").mean(axis=1).tolist()
    )
    winner, settings = (
        trials.loc[trials["inner_auc"].idxmax()],
        read_json(out / "best/run.json")["identity"]["settings"],
    )
    assert settings["stages.head.alpha"] == float(winner["stages.head.alpha"])
    assert f"the AUC of trial {winner['trial']} is {read_json(out / 'best/metrics.json')['test']['auc']:.3f}" in printed
    (paired,) = chestlab.compare(out / "defaults", out).differences  # a search's folder stands for its winner
    value, low, high = paired.figures["auc"]
    assert f"{value:+z.3f} ({low:+z.3f} to {high:+z.3f})" in (out / "report.html").read_text()
    assert ("gained nothing" in printed) == (low <= 0)


def test_the_trials_compute_the_features_of_each_fold_once(search):
    stages = list(search[0].glob("trials/*/folds/*/stages/features"))
    computed = [stage for stage in stages if not read_json(stage / "done.json").get("reused")]
    assert len(computed) == 3 < len(stages)
    assert [stage for stage in stages if (stage / "features.safetensors").is_file()] == computed


def test_a_folder_takes_only_its_own_search(search, hospitals):
    assert "seed was 0 and is now 1" in command(*tune(hospitals, search[0], "--seed", 1)).err
    assert 'metric was "auc"' in command(*tune(hospitals, search[0], "--metric", "f1")).err
    assert "holds no search" in command(*tune(hospitals, search[0] / "best")).err


@pytest.mark.slow
def test_a_search_that_was_interrupted_and_extended_ends_as_one_that_was_not(search, hospitals, tmp_path, monkeypatch):
    out = tmp_path / "search"
    assert "no trial beat the recipe's own" in succeed(*tune(hospitals, out, "--max-time", "0.001s"))
    assert len(pd.read_csv(out / "trials.csv")) == 1
    assert not (out / "defaults").exists()

    calls, record = [], running._Rounds.record

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        record(*arguments)

    monkeypatch.setattr(running._Rounds, "record", interrupted)
    assert command(*tune(hospitals, out, "--trials", 8)).code == 130
    assert "2 winners have now been tested" in succeed(*tune(hospitals, out, "--trials", 8))
    for name in ("trials.csv", "best/predictions.csv"):
        assert (out / name).read_text() == (search[0] / name).read_text()
    assert (out / "earlier/trial-0/metrics.json").is_file()


@pytest.mark.slow
def test_workers_score_trials_on_each_site_in_turn(hospitals, tmp_path):
    data = shutil.copytree(hospitals.parent, tmp_path / "data") / hospitals.name
    options = {"profile": "smoke", "data": data, "leave_out": "site", "workers": 2, "out": tmp_path / "search"}
    # The second learning rate diverges, which shows only on the worker.
    space = {"stages.finetune.optimizer.lr": [1e-3, 1e30]}
    result = chestlab.tune("finetune", space=space, settings={"stages.finetune.epochs": 1}, **options)
    states = dict(zip(result.trials["stages.finetune.optimizer.lr"], result.trials["state"], strict=True))
    assert states == {3e-3: "complete", 1e-3: "complete", 1e30: "failed"}
    site, tested = pd.read_csv(data).set_index("File")["Clinic"], ids(result.path / "best", "test")
    left_out = []
    for fold in sorted(result.path.glob("trials/0/folds/*")):
        rows = pd.read_csv(fold / "splits.csv")
        (own,) = set(site[rows["path"][rows["split"] == "test"]])
        assert own not in set(site[rows["path"][rows["split"].isin(["train", "val"])]])
        assert tested <= ids(fold, "unused")
        left_out.append(own)
    assert left_out == ["East", "North", "South"]
    assert not list(result.path.glob("trials/**/last.ckpt"))


@pytest.mark.slow
def test_on_random_labels_the_winner_looks_good_inside_and_is_at_chance_on_the_test_set(tmp_path):
    images = write_xray_phantoms(tmp_path / "images", patients=200, classes=["normal"], size=48)
    auc = search_on_noise(images, tmp_path / "noise", seed=0, trials=12)
    assert auc["winner, inner"] > max(0.58, auc["winner, test"])
    assert auc["winner, test"] == pytest.approx(0.5, abs=0.15)  # the standard error of 100 images is 0.06
    assert not auc["claims a gain"]
