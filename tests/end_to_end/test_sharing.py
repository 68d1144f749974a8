"""Models on their way through W&B, with the real client and one server of our own."""

import json
import socket

import numpy as np
import pandas as pd
import pytest
import yaml

import chestlab
from chestlab.datamodules.phantoms import write_ct_phantoms
from tests.support.running import chestlab as command
from tests.support.running import read_json, smoke, succeed
from tests.support.wandb_server import serving

pytestmark = pytest.mark.slow

PLANTED = "Planted"
BACKBONE, MODEL = "wandb:team/lab/backbone", "wandb:team/lab/covid:latest"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, serving(patch, tmp_path_factory.mktemp("login")) as server:
        yield server


def with_names(folder, seed):
    """A manifest whose files, patients and further column all carry a name."""
    files = sorted(write_ct_phantoms(folder / PLANTED, patients=12, slices=2, size=64, seed=seed).rglob("*.png"))
    patients = [f"{PLANTED}-{seed}-{file.parts[-2]}" for file in files]
    rows = {"path": files, "label": [file.parts[-3] for file in files], "patient": patients, "kin": patients}
    pd.DataFrame(rows).to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


@pytest.fixture(scope="module")
def chain(server, tmp_path_factory):
    """A backbone and a model made from it, each uploaded, and the data of three hospitals."""
    home = tmp_path_factory.mktemp("chain")
    data = [with_names(home / f"hospital-{seed}", seed) for seed in (1, 2, 3)]
    short = ["--stages.multitask.epochs", 1, "--stages.lungs.epochs", 1]
    printed = succeed(
        *smoke("pretrain", data[0], home / "backbone", *short, "--wandb=lab", "--wandb.artifact=backbone")
    )
    options = ["--network.checkpoint", BACKBONE, "--evaluation.by", "kin", "--wandb=lab", "--wandb.artifact=covid"]
    printed += succeed(*smoke("probe", data[1], home / "model", *options))
    assert "W&B" not in printed.replace("--wandb", "")
    assert f"The model is {MODEL}" in printed
    return home, data


def test_a_fetched_model_predicts_and_compares_as_its_folder_does(chain, tmp_path):
    home, data = chain
    for name, model in [("local.csv", home / "model"), ("fetched.csv", MODEL)]:
        succeed("predict", model, data[2].with_name(PLANTED), "--out", tmp_path / name)
    assert (tmp_path / "fetched.csv").read_text() == (tmp_path / "local.csv").read_text()
    comparison = chestlab.compare(home / "model", MODEL)
    assert comparison.runs[0].test == comparison.runs[1].test
    assert comparison.differences[0].shared == comparison.runs[0].test.n
    assert comparison.differences[0].figures["accuracy"].value == 0


def test_a_fetched_model_keeps_its_own_and_its_backbones_images_out_of_a_test_set(chain, tmp_path):
    home, data = chain
    for name, own in [("backbone", data[0]), ("model", data[1])]:
        result = chestlab.evaluate(MODEL, own, out=tmp_path / name)
        assert set(result.predictions.column("id")) == set(
            pd.read_csv(home / name / "splits.csv").query("split == 'test'")["id"]
        )
        assert any("came with hashes" in notice for notice in result.results.notices)


def test_lineage_runs_from_the_backbone_to_the_adapted_model_and_no_name_or_image_goes_up(server, chain, tmp_path):
    home, data = chain
    succeed("adapt", MODEL, "--data", data[2], "--out", tmp_path / "a", "--wandb=lab", "--wandb.artifact=adapted")
    more = write_ct_phantoms(tmp_path / PLANTED, patients=4, slices=2, size=64, seed=4)
    result = chestlab.evaluate("wandb:team/lab/adapted:v0", more, out=tmp_path / "e", wandb="lab")
    run = list(server.runs.values())[-1]
    assert (run.settings["jobType"], run.summary["test/auc"]) == ("evaluate", result.results.test.auc)
    lineage = []
    while run.used:
        (used,) = run.used
        assert run.config["used_models"] == [f"wandb:team/lab/{used}"]
        lineage.append(used)
        run = server.runs[server.latest(used.partition(":")[0]).made_by]
    assert lineage == ["adapted:v0", "covid:v0", "backbone:v0"]
    assert json.loads(server.latest("adapted").metadata)["used_models"] == ["wandb:team/lab/covid:v0"]
    assert yaml.safe_load((home / "model/config.yaml").read_text())["network"]["checkpoint"] == f"{BACKBONE}:v0"

    sent = b"".join(server.received)
    assert PLANTED in (home / "model/trained_on.json").read_text().title()
    assert PLANTED.lower().encode() not in sent.lower()
    assert f'"{socket.gethostname()}"'.encode() not in sent
    assert not any(thumbnail.tobytes() in sent for thumbnail in np.load(home / "model/trained_on.npy"))
    assert b"\x89PNG" not in sent


def test_an_alias_moves_and_the_whole_record_goes_up_on_request(server, chain, tmp_path):
    _, data = chain
    words = smoke("probe", data[1], tmp_path / "run", "--lungs=crop", "--mask-data", BACKBONE, "--wandb=other")
    succeed(*words, "--wandb.artifact=whole")
    assert server.runs[read_json(tmp_path / "run/run.json")["wandb_id"]].used == ["backbone:v0"]
    fetched = [chestlab.compare("wandb:team/other/whole").runs[0].path]
    succeed(*words, "--wandb.artifact=whole", "--wandb.upload=trained_on")
    fetched.append(chestlab.compare("wandb:team/other/whole").runs[0].path)
    patients = [read_json(folder / "trained_on.json")["patients"] for folder in fetched]
    assert patients == [[], read_json(tmp_path / "run/trained_on.json")["patients"]]


def test_a_wrong_name_is_explained_and_an_earlier_copy_serves_without_a_login(server, chain, tmp_path, monkeypatch):
    def predict(name):
        return command("predict", name, chain[1][2].with_name(PLANTED), "--out", tmp_path / "out.csv")

    assert "ENTITY/PROJECT/NAME:ALIAS" in predict("wandb:covid").err
    assert "'covid:v7' not found" in predict("wandb:team/lab/covid:v7").err
    table = next(one.name for one in server.artifacts if "predictions" in one.name)
    assert "holds no whole model" in predict(f"wandb:team/lab/{table}").err
    assert predict(MODEL).code == 0
    monkeypatch.setattr(server, "accepts_logins", False)
    assert "the copy of wandb:team/lab/covid:v0" in predict(MODEL).out
    assert "wandb login" in predict("wandb:team/lab/another").err


def test_a_search_is_one_group_and_only_its_final_runs_have_test_scores(server, hospitals, tmp_path):
    options = {"profile": "smoke", "data": hospitals, "wandb": "search", "folds": 2, "out": tmp_path / "search"}
    settings = {"stages.head": {"reducer": "pca", "components": 1}, "wandb.artifact": "winner"}
    result = chestlab.tune("probe", space={"stages.head.components": [1, 8]}, settings=settings, **options)
    runs = [run for run in server.runs.values() if run.settings["project"] == "search"]
    assert len({run.settings["groupName"] for run in runs}) == 1
    runs = {run.settings["displayName"].partition(",")[0]: run for run in runs}
    assert list(runs) == ["trial 0", "trial 1", "defaults", "best", "search"]
    assert [name for name, run in runs.items() if "test/auc" in run.summary] == ["defaults", "best"]
    assert runs["trial 1"].config["stages.head.components"] == 8
    assert runs["trial 1"].summary["inner/auc"] == result.trials["inner_auc"][1]
    assert runs["search"].summary["test_difference/low"] == result.differences["auc"].low
    assert [server.runs[one.made_by] for one in server.artifacts if one.name == "winner"] == [runs["best"]]
    images = hospitals.with_name("covid")
    pd.testing.assert_frame_equal(
        chestlab.Predictor("wandb:team/search/winner").predict(images), chestlab.Predictor(result.path).predict(images)
    )
