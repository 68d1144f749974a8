"""With the real client, offline or against a server of our own."""

import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from matplotlib import get_cachedir

from chestlab.experiments.reporting import tracking
from chestlab.experiments.reporting.workspace import build_workspace
from chestlab.experiments.store.folder import find_runs
from tests.support.running import (
    Job,
    chestlab,
    read_json,
    results,
    smoke,
    succeed,
    succeed_in_process,
    wandb_ids,
    wandb_records,
)
from tests.support.wandb_server import WandbHandler

PATIENT = "Planted-Patient-Name"


def of_kind(records, kind):
    return [record[kind] for record in records if record["type"] == kind]


def summary(records):
    return {key: value for record in of_kind(records, "summary") for key, value in record.get("update", {}).items()}


def curve(records, name):
    stage, rows = name.split("/")[0], [record["item"] for record in of_kind(records, "history")]
    return [(row[f"{stage}/step"], row[name]) for row in rows if name in row]


def table(run, name):
    content = read_json(max(run.glob(f"wandb/latest-run/files/media/table/{name}_*.table.json")))
    return pd.DataFrame(content["data"], columns=content["columns"])


@pytest.fixture(scope="module")
def named_data(ct, tmp_path_factory):
    data = shutil.copytree(ct, tmp_path_factory.mktemp("data") / PATIENT)
    for file in data.glob("*/*/*.png"):
        file.rename(file.with_name(f"{PATIENT}-{file.name}"))
    return data


@pytest.fixture(scope="module")
def tracked(named_data, tmp_path_factory):
    """In a process of its own, so that the data's path is among its arguments, and with a home that we can search."""
    home = tmp_path_factory.mktemp("tracked")
    options = ["--wandb", "lab", "--wandb.entity", "team", "--wandb.group", "ct", "--wandb.tags", "a,b"]
    # Sums depend on the number of threads in their last bits.
    env = {"HOME": str(home / "user"), "OMP_NUM_THREADS": str(torch.get_num_threads()), "MPLCONFIGDIR": get_cachedir()}
    env |= {"WANDB_DATA_DIR": str(home / "user/data"), "WANDB_CACHE_DIR": "", "XDG_CACHE_HOME": ""}
    succeed_in_process(smoke("tsrnet", named_data, home / "run", *options), env=env)
    (records,) = wandb_records(home / "run")
    return home / "run", records


def test_without_a_project_wandb_is_not_even_imported(ct, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "W&B" not in succeed(*smoke("finetune", ct, tmp_path))
    assert not (tmp_path / "wandb").exists()
    assert (tmp_path / "stages/finetune/history.csv").is_file()


def test_one_run_with_a_flat_config_that_tells_what_is_comparable(tracked, small_run):
    run, records = tracked
    (start,) = of_kind(records, "run")
    assert (start["project"], start["entity"], start["run_group"], start["tags"]) == ("lab", "team", "ct", ["a", "b"])
    config = start["config"]["update"]
    assert (config["recipe"], config["split.kind"], config["stages.finetune.epochs"]) == ("tsrnet", "grouped", 2)
    assert config["data.fingerprint"] == read_json(small_run / "metrics.json")["fingerprint"]  # same data, other names
    assert [key for key, value in config.items() if isinstance(value, dict)] == ["_wandb"]
    assert results(run) | {"predictions.csv": None} == results(small_run) | {
        "predictions.csv": None
    }  # it has the names


def test_each_stage_has_its_own_step_axis_and_the_summary_has_the_test_metrics(tracked):
    run, records = tracked
    axes = {metric.get("glob_name"): metric.get("step_metric") for metric in of_kind(records, "metric")}
    for stage in ("moco_target", "finetune"):
        history = pd.read_csv(run / "stages" / stage / "history.csv")
        steps, losses = zip(*curve(records, f"{stage}/train/loss"), strict=True)
        assert (list(steps), losses) == (history["step"].tolist(), pytest.approx(history["train/loss"].tolist()))
        assert axes[f"{stage}/*"] == f"{stage}/step"
    metrics, logged = read_json(run / "metrics.json"), summary(records)
    assert {name: logged[f"test/{name}"] for name in metrics["test"]} == metrics["test"]
    assert [logged["test/auc_low"], logged["test/auc_high"]] == metrics["intervals"]["auc"]
    assert all(logged[f"test/{panel}_table.nrows"] > 1 for panel in ("confusion_matrix", "roc", "precision_recall"))
    assert table(run, "test/predictions")["id"].tolist() == pd.read_csv(run / "predictions.csv")["id"].tolist()


def test_a_patients_name_pictures_and_weights_stay_on_the_machine(tracked):
    run, records = tracked
    assert PATIENT in (run / "splits.csv").read_text()
    files = [path for path in (run / "wandb").rglob("*") if path.is_file()]
    assert [path for path in files if PATIENT.encode() in path.read_bytes()] == []
    assert PATIENT not in json.dumps(records)
    assert [path for path in files if b"phantom-0" in path.read_bytes()] == []  # the patients' ids
    assert of_kind(records, "run")[0]["host"] == "chestlab"
    assert {artifact["type"] for artifact in of_kind(records, "artifact")} == {"run_table"}
    assert not [path for path in files if path.read_bytes().startswith(b"\x89PNG")]


def test_all_that_a_later_sync_needs_is_in_the_run_folder(tracked):
    run, records = tracked
    staged = [Path(file["local_path"]) for one in of_kind(records, "artifact") for file in one["manifest"]["contents"]]
    assert len(staged) >= 4
    assert [path for path in staged if not (path.is_file() and path.is_relative_to(run))] == []
    assert [path for path in (run.parent / "user").rglob("*") if "wandb" in str(path.relative_to(run.parent))] == []


@pytest.fixture(scope="module")
def tree_by_site(xray, tmp_path_factory):
    """Two folds of a tree, on data of two sites."""
    home = tmp_path_factory.mktemp("tree_by_site")
    files = sorted(xray.rglob("*.png"))
    labels = [file.relative_to(xray).parts[0] for file in files]
    sites = ["north", "south"] * (len(files) // 2)
    pd.DataFrame({"path": files, "label": labels, "site": sites}).to_csv(home / "list.csv", index=False)
    succeed(*smoke("hierarchical", home / "list.csv", home / "run", "--folds", 2, "--wandb", "lab"))
    return home / "run", [wandb_records(home / folder)[0] for folder in ("run", "run/folds/0")]


def test_a_trees_stages_have_step_axes_that_wandb_finds(tree_by_site):
    run, (_, records) = tree_by_site
    axes = {metric.get("glob_name"): metric.get("step_metric") for metric in of_kind(records, "metric")}
    rows = [record["item"] for record in of_kind(records, "history")]
    for node in ("root", "pneumonia"):
        axis, loss = axes[f"finetune/{node}/*"], f"finetune/{node}/train/loss"
        history = pd.read_csv(run / f"folds/0/stages/finetune.{node}/history.csv")
        assert [row[axis] for row in rows if loss in row] == history["step"].tolist()
    assert [axis for axis in axes.values() if "." in (axis or "")] == []


def test_every_key_of_the_workspace_is_one_that_real_runs_log(tracked, tree_by_site):
    workspace = build_workspace(find_runs([tracked[0], tree_by_site[0]]), "team", "lab", "view")
    records = [*tracked[1], *tree_by_site[1][0], *tree_by_site[1][1]]
    history = {key for record in of_kind(records, "history") for key in record["item"]}
    tables = {key.removesuffix(".nrows") for key in summary(records) if key.endswith(".nrows")}
    panels = {section.name: section.panels for section in workspace.sections}
    assert {"Test figures", "Sites and folds", "moco_target", "finetune.root", "Throughput"} <= panels.keys()
    for panel in (panel for some in panels.values() for panel in some):
        if hasattr(panel, "table_name"):
            assert panel.table_name in tables
        elif hasattr(panel, "metrics"):
            assert {metric.name for metric in panel.metrics} <= summary(records).keys()
        else:
            assert {panel.x, *panel.y} <= history
    (run_set,) = workspace._to_model().spec.section.run_sets
    assert [(key.section, key.name) for key in run_set.grouping] == [("config", "data.fingerprint.value")]
    config = {f"config:{key}.value" for key in of_kind(records, "run")[0]["config"]["update"]}
    columns = {"run:displayName", *config, *(f"summary:{key}" for key in summary(records))}
    assert set(workspace.runset_settings.pinned_columns) <= columns


class KeepsViews(WandbHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.views += [request["variables"]] if "upsertView" in request["query"] else []
        viewer = {"id": "1", "entity": "team", "username": "someone", "flags": "{}", "teams": {"edges": []}}
        data = {"viewer": viewer, "upsertView": {"view": {"id": "1", "name": "nw-abc-v"}, "inserted": True}}
        self._send(json.dumps({"data": data}).encode())


@pytest.mark.slow
def test_the_workspace_command_saves_a_view(small_run, tmp_path):
    assert "TEAM/PROJECT" in chestlab("workspace", small_run, "--wandb", "lab").err
    with ThreadingHTTPServer(("127.0.0.1", 0), KeepsViews) as server:
        server.views = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        env |= {"WANDB_API_KEY": "0" * 40, "NETRC": str(tmp_path / "netrc")}
        log = succeed_in_process(["workspace", small_run, "--wandb", "team/lab"], env=env)
        server.shutdown()
    (view,) = server.views
    assert (view["entityName"], view["projectName"], "finetune/val/loss" in view["spec"]) == ("team", "lab", True)
    assert "/team/lab?nw=abc" in log


def test_uploads_on_request_and_a_second_start_that_keeps_the_id_and_the_curves(tracked, named_data, tmp_path):
    run = shutil.copytree(tracked[0], tmp_path / "run", symlinks=True)
    printed = succeed(
        *smoke("tsrnet", named_data, run, "--wandb", "lab", "--wandb.upload", "gradcam,file_names,models")
    )
    assert "W&B failed" not in printed
    first, second = wandb_records(run)
    assert wandb_ids(run) == [read_json(run / "run.json")["wandb_id"]] * 2
    assert dict(curve(second, "finetune/val/loss")) == pytest.approx(dict(curve(first, "finetune/val/loss")))
    assert table(run, "test/predictions")["path"].str.contains(PATIENT).all()
    artifacts = of_kind(second, "artifact")
    pictures = [f for one in artifacts for f in one["manifest"]["contents"] if f["path"].endswith(".png")]
    assert len(pictures) == len(pd.read_csv(run / "predictions.csv"))

    models = {one["name"]: json.loads(one["metadata"]) for one in artifacts if one["type"] == "model"}
    lineage, names = [], [f"model-{wandb_ids(run)[0]}"]
    while names:
        lineage.append(models[names[0]]["stage"])
        names = models[names[0]]["inputs"]
    assert lineage == ["model", "head", "finetune", "moco_target"]


@pytest.mark.slow
def test_a_studys_runs_share_a_group_and_the_metric_names_of_other_recipes(xray, tracked, tmp_path):
    words = ["study", "hierarchical-tree", "--profile", "smoke", "--data", xray, "--out", tmp_path, "--seed", 0]
    succeed(*words, "--wandb", "lab")
    sessions = [wandb_records(folder)[0] for folder in (tmp_path / "tree/seed-0", tmp_path / "flat/seed-0", tmp_path)]
    starts = [of_kind(records, "run")[0] for records in sessions]
    assert {start["run_group"] for start in starts} == {"hierarchical-tree"}
    assert len({start["run_id"] for start in starts}) == 3
    assert table(tmp_path, "study/results")["variant"].tolist() == ["Tree", "Flat"]
    assert {key for key in summary(tracked[1]) if key.startswith(("test/", "val/"))} <= summary(sessions[0]).keys()


def test_a_client_that_fails_midway_costs_nothing(small_run, ct, tmp_path, monkeypatch):
    import wandb

    def fail(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(wandb.Run, "log", fail)
    outcome = chestlab(*smoke("tsrnet", ct, tmp_path, "--wandb", "lab"))
    assert (outcome.code, outcome.out.count("W&B failed")) == (0, 1)
    assert results(tmp_path) == results(small_run)


class Unavailable(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(503)

    def log_message(self, *_):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("key", ["0" * 40, ""], ids=["outage", "no login"])
def test_a_run_that_cannot_go_online_logs_offline(small_run, ct, tmp_path, key):
    with ThreadingHTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": key}
        env |= {"WANDB_INIT_TIMEOUT": "3", "NETRC": str(tmp_path / "netrc")}
        log = succeed_in_process(smoke("tsrnet", ct, tmp_path / "run", "--wandb", "lab"), env=env)
        server.shutdown()
    assert "W&B cannot be used online" in log
    assert summary(wandb_records(tmp_path / "run")[-1])["test/n"] == len(pd.read_csv(tmp_path / "run/predictions.csv"))


@pytest.mark.slow
def test_the_command_line_that_a_sweep_agent_builds(ct, small_run, tmp_path, monkeypatch):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args
    from wandb.sdk.lib.config_util import save_config_file_from_dict

    sweep = yaml.safe_load((Path(__file__).parents[2] / "examples/sweep.yaml").read_text())
    chosen = {name: {"value": one.get("min") or one["values"][0]} for name, one in sweep["parameters"].items()}
    save_config_file_from_dict(str(tmp_path / "chosen.yaml"), chosen)
    env = {"DATA": str(ct), "WANDB_PROJECT": "lab", "WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1"}
    for name, value in (env | {"WANDB_SWEEP_PARAM_PATH": str(tmp_path / "chosen.yaml")}).items():
        monkeypatch.setenv(name, value)
    program, *words, last = create_sweep_command(sweep["command"])
    assert (program, last) == ("chestlab", "${args}")
    words += [*create_sweep_command_args({"args": chosen})["args"], "--profile=smoke", "--hardware.accelerator=cpu"]
    with Job(words, launcher=[Path(sys.executable).with_name(program)], cwd=tmp_path) as job:
        assert "on 2 x cpu" in job.succeed()

    run = tmp_path / "runs/sweep/trial1"
    assert wandb_ids(run) == ["trial1"]
    assert yaml.safe_load((run / "config.yaml").read_text())["stages"]["finetune"]["optimizer"]["lr"] == 1e-5
    target = summary(wandb_records(run)[0])[sweep["metric"]["name"]]
    assert target == read_json(run / "metrics.json")["test"]["auc"]
    assert not [key for key in summary(wandb_records(run)[0]) if key.startswith("test/")]
    splits, ordinary = (pd.read_csv(one / "splits.csv").set_index("id")["split"] for one in (run, small_run))
    assert set(splits.index[splits == "unused"]) == set(ordinary.index[ordinary == "test"])
    assert "chestlab run runs/sweep/trial1/config.yaml --split.nested false" in job.log


@pytest.mark.slow
def test_a_run_that_the_caller_has_open_is_left_alone(ct, tmp_path):
    import wandb

    try:
        own = wandb.init(project="theirs", dir=tmp_path, settings=wandb.Settings(x_disable_meta=True, console="off"))
        succeed(*smoke("probe", ct, tmp_path / "run", "--wandb", "lab"))
        assert wandb.run is own
        own.log({"later": 1})
        own.finish()
    finally:
        wandb.teardown()
    (theirs,), (ours,) = wandb_records(tmp_path), wandb_records(tmp_path / "run")
    assert [key for key in summary(theirs) if key[0] != "_"] in ([], ["later"])
    assert [row["item"].get("later") for row in of_kind(theirs, "history")] == [1]
    assert of_kind(ours, "run")[0]["config"]["update"]["recipe"] == "probe"
    assert summary(ours)["test/auc"] == read_json(tmp_path / "run/metrics.json")["test"]["auc"]


@pytest.mark.slow
def test_folds_log_their_own_gpus_and_do_not_warn_of_the_environment(ct, tmp_path, monkeypatch):
    listing = "GPU-theirs, 99, 9000\nGPU-ours, 75, 2048\nGPU-partitioned, [N/A], 512"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listing}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(tracking, "gpus_of", lambda hardware: ["GPU-ours", "GPU-partitioned"])
    options = ["--folds", 2, "--wandb", "lab", "--hardware.accelerator", "cpu"]
    outcome = chestlab(*smoke("probe", ct, tmp_path / "run", *options))
    assert (outcome.code, "environment variables" in outcome.err, "offline" in outcome.err) == (0, False, True)
    (records,) = wandb_records(tmp_path / "run/folds/1")
    first = next(row["item"] for row in of_kind(records, "history") if "gpu/minutes" in row["item"])
    figures = {key: value for key, value in first.items() if key.count("/") == 2}
    assert figures == {"gpu/0/utilisation": 0.75, "gpu/0/memory_gib": 2, "gpu/1/memory_gib": 0.5}
