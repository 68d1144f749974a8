import pandas as pd
import pytest

from chestlab.experiments.config.documents import shipped
from chestlab.experiments.study import load_study
from tests.experiments.running import chestlab, read_json, succeed


def study(name, data, out, *options):
    return ["study", name, "--profile", "smoke", "--data", data, "--out", out, "--stages.finetune.epochs", 1, *options]


@pytest.mark.parametrize("name", shipped("study"))
def test_every_shipped_study_runs(name, ct, second_ct, xray, tmp_path):
    data = [xray] if "hierarchical" in name else [ct, "--pretrain-data", second_ct, "--unlabeled", second_ct]
    succeed(*study(name, data[0], tmp_path, "--seed", 0, *data[1:]))
    full_size = load_study(name, {"seed": 0, "data": {"pretrain": "x"}}).trials
    table = pd.read_csv(tmp_path / "results.csv")
    assert table["variant"].tolist() == [trial.variant for trial in full_size]
    assert table["accuracy_mean"].between(0, 1).all()
    assert len({str(trial.config.shareable()) for trial in full_size}) == len(full_size)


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
