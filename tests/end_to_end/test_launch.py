"""Whole runs on several processes, over gloo on loopback."""

import os
import shutil
import signal
import time
from contextlib import ExitStack

import pandas as pd
import pytest

from chestlab.experiments.distributed.launch import adopt_launcher, first_host, launched_processes
from tests.support.running import (
    COMPLETE,
    Job,
    chestlab,
    free_port,
    read_json,
    results,
    smoke,
    succeed_in_process,
    torchrun,
    wandb_ids,
)

CPU = ["--hardware.accelerator", "cpu"]
LONG = [*CPU, "--stages.finetune.epochs", 12, "--stages.moco_target.epochs", 6]


@pytest.fixture(scope="module")
def two_ranks(ct, tmp_path_factory):
    out = tmp_path_factory.mktemp("two_ranks")
    return out, succeed_in_process(smoke("tsrnet", ct, out, *LONG, "--devices", 2))


def assert_all_gone(job):
    deadline = time.monotonic() + 30
    while job.processes() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert list(job.processes()) == []


@pytest.mark.parametrize(
    ("nodes", "host"), [("gpu[03-06,09],cpu1", "gpu03"), ("a,b", "a"), ("r[1-2]-n[07,9]", "r1-n07")]
)
def test_the_first_slurm_node(nodes, host):
    assert first_host(nodes) == host


def test_a_batch_scripts_own_shell_is_one_process(monkeypatch):
    batch = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "ENVIRONMENT": "BATCH"}
    monkeypatch.setattr(os, "environ", batch)
    adopt_launcher()
    assert launched_processes() is None


def test_bad_input_is_reported_before_any_process_starts(ct, tmp_path):
    outcome = chestlab(*smoke("tsrnet", ct, tmp_path / "run", *CPU, "--devices", 8))
    assert "batch size 8 on 8 devices" in outcome.err


@pytest.mark.slow
def test_devices_2_speaks_once_and_records_the_effective_values(two_ranks, ct):
    out, log = two_ranks
    assert log.count("Stage finetune") == log.count("Report: ") == 1
    assert "effective batch size 16, learning rate 0.00212" in log
    assert "Warning" not in log
    assert read_json(out / "stages/finetune/done.json")["effective_batch_size"] == 16
    splits = pd.read_csv(out / "splits.csv")
    assert pd.read_csv(out / "predictions.csv")["id"].tolist() == splits["id"][splits["split"] == "test"].tolist()
    assert "hardware.devices was 2 and is now 1" in chestlab(*smoke("tsrnet", ct, out, *LONG)).err


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "devices"), [("hierarchical", 3), ("probe", 2), ("finetune", 2)])
def test_the_other_recipes_run_whole_into_one_default_folder(xray, tmp_path, recipe, devices):
    succeed_in_process(["run", recipe, "--profile", "smoke", "--data", xray, *CPU, "--devices", devices], cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert all((run / name).is_file() for name in COMPLETE)


@pytest.mark.slow
def test_divergence_on_two_ranks_is_reported_once(ct, tmp_path):
    options = ["--devices", 2, "--wandb", "tests", "--stages.finetune.optimizer", "{name: sgd, lr: 1e30}"]
    with Job(smoke("finetune", ct, tmp_path, *CPU, *options)) as job:
        assert job.finish() == 1
    assert job.log.count("diverged") == 1
    assert "Traceback" not in job.log


@pytest.mark.slow
def test_signals_end_every_process_and_the_run_resumes_bit_for_bit_under_nohup(two_ranks, ct, tmp_path):
    words = smoke("tsrnet", ct, tmp_path, *LONG, "--devices", 2)
    for victim, sent, moment in [
        ("RANK=1", signal.SIGTERM, "epoch 2/6"),
        ("launcher", signal.SIGTERM, "epoch 2/12"),
        ("launcher", signal.SIGKILL, "/12"),
    ]:
        with Job(words) as job:
            job.wait_for(moment)
            worker = [pid for pid, environment in job.processes().items() if victim in environment]
            os.kill(worker[0] if worker else job.process.pid, sent)
            assert job.finish(timeout=60) != 0
            assert_all_gone(job)
    with Job(words, wrapper=["nohup"]) as job:
        job.wait_for("resuming")
        for pid in job.processes():  # as when the terminal closes
            os.kill(pid, signal.SIGHUP)
        job.succeed()
    assert results(tmp_path) == results(two_ranks[0])


@pytest.mark.slow
def test_two_torchrun_nodes_without_a_shared_disk_resume_and_agree_with_one_node(two_ranks, ct, tmp_path):
    def start(stack):
        port, jobs = free_port(), []
        for node in (0, 1):
            home = tmp_path / f"node{node}"
            shutil.copytree(ct, home / "data", dirs_exist_ok=True)
            launcher = torchrun("--nnodes=2", f"--node-rank={node}", f"--master-port={port}", "-m", "--", "chestlab")
            words = smoke("tsrnet", "data", "run", *LONG)
            jobs.append(stack.enter_context(Job(words, launcher=launcher, cwd=home, env={"CHESTLAB_CACHE": "cache"})))
        return jobs

    with ExitStack() as stack:
        start(stack)[0].wait_for("epoch 2/12")
    with ExitStack() as stack:
        assert "resuming" in "".join([job.succeed() for job in start(stack)])
    assert results(tmp_path / "node0/run") == results(two_ranks[0])
    assert not (tmp_path / "node1/run").exists()
    assert [len(list((tmp_path / f"node{node}/cache").glob("*/pixels.u8"))) for node in (0, 1)] == [1, 1]


def srun(stack, words_of_task):
    """Tasks with the environment that srun gives them."""
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": str(free_port()), "ENVIRONMENT": "BATCH"}
    return [
        stack.enter_context(Job(words, env=step | {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)}))
        for task, words in enumerate(words_of_task)
    ]


@pytest.mark.slow
def test_slurm_tasks_repeat_the_run_from_its_config(two_ranks, tmp_path):
    with ExitStack() as stack:
        logs = [job.succeed() for job in srun(stack, [["run", two_ranks[0] / "config.yaml", "--out", tmp_path]] * 2)]
    assert logs[1] == ""
    assert results(tmp_path) == results(two_ranks[0])


@pytest.mark.slow
def test_ranks_that_see_different_data_stop_with_one_message(ct, second_ct, tmp_path):
    with ExitStack() as stack:
        jobs = srun(stack, [smoke("probe", data, tmp_path / "run", *CPU) for data in (ct, second_ct)])
        assert [job.finish() for job in jobs] == [1, 1]
    assert "The ranks see different data" in jobs[0].log
    assert jobs[1].log == ""
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "data", "unlabeled", "moment"),
    [
        ("tsrnet", "sarscov2-ct", "luna-slices", "epoch 1/2"),
        ("hierarchical", "radiography", None, "Stage finetune.pneumonia"),
    ],
)
def test_real_data_on_two_ranks_killed_and_resumed_has_one_wandb_id(
    real_data, tmp_path, recipe, data, unlabeled, moment
):
    extra = ["--unlabeled", real_data / unlabeled] if unlabeled else []
    words = smoke(recipe, real_data / data, tmp_path, *extra, *CPU, "--devices", 2, "--wandb", "tests")
    with Job(words) as job:
        job.wait_for(moment)
        job.process.kill()
        assert_all_gone(job)
    assert not (tmp_path / "metrics.json").exists()
    assert "already done" in succeed_in_process(words)
    assert all((tmp_path / name).is_file() for name in COMPLETE)
    assert wandb_ids(tmp_path) == [read_json(tmp_path / "run.json")["wandb_id"]] * 2


@pytest.mark.slow
@pytest.mark.device
def test_a_compiled_run_stores_a_model_that_loads(ct, tmp_path):
    succeed_in_process(smoke("finetune", ct, tmp_path / "run", "--hardware.compile"))
    assert chestlab("predict", tmp_path / "run", ct, "--out", tmp_path / "p.csv").code == 0
