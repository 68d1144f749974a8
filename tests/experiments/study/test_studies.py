import numpy as np
import pandas as pd
import pytest
import torch

from chestlab.errors import ChestlabError
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.study.contrasts import contrast_variants
from chestlab.experiments.study.convergence import epochs_to_common_level
from chestlab.experiments.study.study import check_study, load_study
from tests.support.running import chestlab, read_json, succeed


def study(name, data, out, *options):
    return ["study", name, "--profile", "smoke", "--data", data, "--out", out, "--stages.finetune.epochs", 1, *options]


@pytest.mark.parametrize("name", shipped("study"))
def test_every_shipped_study_compares_different_settings_on_grouped_splits(name):
    trials = load_study(name, {"seed": 0, "data": {"pretrain": "x", "unlabeled": "x"}}).trials
    assert all(trial.config.split.kind == "grouped" for trial in trials if trial.variant != "Random")
    assert all(trial.config.split.nested == name.endswith("tuning") for trial in trials)
    assert len({str(trial.config.shareable()) for trial in trials}) == len(trials) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", shipped("study"))
def test_every_variant_of_a_shipped_study_passes_the_checks_before_training(name, ct, second_ct, xray, tmp_path):
    data = {"path": xray} if "hierarchical" in name else {"path": ct, "pretrain": second_ct, "unlabeled": second_ct}
    loaded = load_study(name, {"profile": "smoke", "seed": 0, "data": data})
    assert check_study(loaded, Cluster(torch.device("cpu")), tmp_path, []) == tmp_path


def test_a_shipped_studys_table_has_each_runs_own_accuracy(ct, tmp_path):
    succeed(*study("split", ct, tmp_path, "--seed", 0))
    table = pd.read_csv(tmp_path / "results.csv").set_index("variant")["accuracy_mean"]
    runs = {name: read_json(tmp_path / name.lower() / "seed-0/metrics.json") for name in ("Grouped", "Random")}
    assert [run["split"] for run in runs.values()] == ["grouped", "random"]
    assert table.to_dict() == pytest.approx({name: run["test"]["accuracy"] for name, run in runs.items()}, abs=1e-4)


@pytest.mark.slow
def test_variants_share_stages_folds_differ_and_the_study_resumes(ct, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "recipe: tsrnet\nfolds: 3\nsettings: {stages.moco_target: null}\n"
        "variants:\n  =ELM:\n  SNN | <b>: {stages.head.classifier: snn}\n"
    )
    words = study(tmp_path / "mine.yaml", ct, tmp_path / "out", "--stages.moco_target.epochs", 1)
    printed = succeed(*words)
    assert (printed.count("epoch 1/1"), printed.count("Stage finetune: reused")) == (3, 3)
    runs = [read_json(path) for path in sorted(tmp_path.glob("out/elm/*/metrics.json"))]
    assert sum(run["test"]["n"] for run in runs) == 90
    row, scores = pd.read_csv(tmp_path / "out/results.csv").iloc[0], pd.Series([run["test"]["auc"] for run in runs])
    assert (row["variant"], row["runs"]) == ("'=ELM", 3)
    assert (row["auc_mean"], row["auc_sd"]) == pytest.approx((scores.mean(), scores.std()))
    difference = pd.read_csv(tmp_path / "out/differences.csv").iloc[0]
    elm, snn = (
        pd.concat(map(pd.read_csv, tmp_path.glob(f"out/{name}/*/predictions.csv"))).eval("label == predicted").mean()
        for name in ("elm", "snn-b")
    )
    assert (difference["reference"], difference["accuracy_difference"]) == ("'=ELM", pytest.approx(snn - elm))
    assert pd.isna(difference["epochs"])  # both have the same network
    assert r"| SNN \| \<b\> |" in (tmp_path / "out/results.md").read_text()
    assert "epoch" not in succeed(*words)


def test_a_bad_variant_is_refused_before_the_first_trains(ct, tmp_path):
    (tmp_path / "mine.yaml").write_text("recipe: tsrnet\nvariants: {good: null, bad: {stages.head.components: 99}}")
    assert "99 components" in chestlab(*study(tmp_path / "mine.yaml", ct, tmp_path / "out")).err
    assert "needs --pretrain-data" in chestlab(*study("tsrnet-transfer", ct, tmp_path / "out")).err
    assert not (tmp_path / "out").exists()


def test_stand_ins_reach_inside_ranet():
    trials = load_study("tsrnet-architecture", {"study": {"stand_ins": {"resnet50": "resnet18.a1_in1k"}}}).trials
    assert [trial.config.network.backbones for trial in trials[:2]] == [
        ["resnet18.a1_in1k"],
        ["ranet:resnet18.a1_in1k"],
    ]


def test_only_the_stand_ins_in_use_are_named():
    stand_ins = {"resnet50": "resnet18", "resnet18": "resnet10t", "densenet201": "densenet121"}
    assert load_study("tsrnet-architecture", {"study": {"stand_ins": stand_ins}}).stand_ins == {"resnet50": "resnet18"}


@pytest.mark.parametrize(
    ("change", "repeats"),
    [
        ({}, [(0, 0), (1, 0), (2, 0)]),
        ({"folds": 3}, [(0, 0), (0, 1), (0, 2)]),
        ({"folds": 3, "seeds": [4, 5], "only_folds": [0, 2]}, [(4, 0), (4, 2), (5, 0), (5, 2)]),
    ],
)
def test_every_seed_gets_every_fold(change, repeats):
    trials = load_study("split", {"study": change | {"only": ["Grouped"]}}).trials
    assert [(trial.config.seed, trial.config.split.fold) for trial in trials] == repeats


@pytest.mark.slow
def test_a_second_study_reuses_the_first_and_folds_pair_across_splits_and_studies(ct, tmp_path):
    options = ["--study.folds", 3, "--stages.moco_target", "null"]
    succeed(*study("split", ct, tmp_path / "first", *options, "--study.only", "Grouped"))
    printed = succeed(*study("split", ct, tmp_path / "second", *options, "--reuse", tmp_path))
    assert (printed.count("epoch 1/1"), printed.count("Stage finetune: reused")) == (3, 3)
    grouped, random = (
        pd.concat(map(pd.read_csv, tmp_path.glob(f"{name}/*/predictions.csv"))).eval("label == predicted").mean()
        for name in ("first/grouped", "second/random")
    )
    row = pd.read_csv(tmp_path / "second/differences.csv").iloc[0]
    assert row["accuracy_difference"] == pytest.approx(random - grouped)
    assert pd.isna(row["epochs"])  # their validation sets differ
    printed = succeed("compare", tmp_path / "first/grouped", tmp_path / "second/random")
    assert f"{100 * (random - grouped):+z.1f} ({100 * row['accuracy_low']:+z.1f} to" in printed
    assert f"{100 * grouped:.1f}%" in printed


def test_a_network_that_stalls_early_has_not_converged_sooner():
    stalled, better = np.array([0.5, 0.7, 0.695, 0.705]), np.array([0.72, 0.8, 0.9, 0.95])
    assert epochs_to_common_level(stalled, better) == [2, 1]


@pytest.mark.slow
def test_epochs_to_converge_come_from_each_nodes_validation_curve(xray, tmp_path):
    command = study("hierarchical-loss", xray, tmp_path, "--study.only", "Penalised,Plain", "--study.seeds", "0,1")

    def with_curves(curves):
        for pattern, curve in curves.items():
            for path in tmp_path.glob(f"{pattern}/history.csv"):
                pd.DataFrame({"val/balanced_accuracy": curve}).to_csv(path)
        succeed(*command)
        return pd.read_csv(tmp_path / "differences.csv").iloc[0]

    succeed(*command)
    late = {"plain/*/*/*.root": [0.5, 0.6, 0.9], "plain/*/*/*.pneumonia": [0.5, 0.9, 0.9]}
    row = with_curves({"penalised/*/*/*": [0.9, 0.9, 0.9], **late})
    assert [row["epochs"], row["epochs_reference"]] == [1, 2.5]
    assert row["epochs_low"] < -1.5 < row["epochs_high"]

    one_stays_at_chance = with_curves({"plain/seed-1/*/*.root": [0.52, 0.49, 0.5]})
    assert pd.isna(one_stays_at_chance["epochs"])


def test_contrasts_pair_only_equal_test_sets_and_repeating_one_does_not_narrow_them(ct, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "recipe: probe\nseeds: [0]\ncontrasts: [[weak, plain], [leaky, weak]]\n"
        "variants: {plain: null, weak: {stages.head: {reducer: pca, components: 1}}, leaky: {split.kind: random}}"
    )
    printed = succeed("study", tmp_path / "mine.yaml", "--profile", "smoke", "--data", ct, "--out", tmp_path / "out")
    table = pd.read_csv(tmp_path / "out/differences.csv")
    assert table["accuracy_difference"].isna().tolist() == [False, True]
    assert "not paired" in printed
    runs = [(name, RunFolder(tmp_path / "out" / name / "seed-0")) for name in ("plain", "weak")]
    once, thrice = (contrast_variants(runs * times, [("weak", "plain")]).table for times in (1, 3))
    assert once["auc_low"][0] < once["auc_high"][0]
    pd.testing.assert_frame_equal(once, thrice, rtol=0.1)  # counted thrice, margins would shrink by 42%


@pytest.mark.parametrize(
    ("change", "message"),
    [({"contrasts": [["Tree", "Bush"]]}, "no variant 'Bush'"), ({"only_folds": [1]}, "only_folds, but no folds")],
)
def test_a_study_that_contradicts_itself_is_refused(change, message):
    with pytest.raises(ChestlabError, match=message):
        load_study("hierarchical-tree", {"study": change})
