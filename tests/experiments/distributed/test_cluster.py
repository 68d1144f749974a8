"""What a cluster does to a launch: its shells, networks, cores and GPUs, each imitated."""

import os
import subprocess
import sys
import warnings
from contextlib import ExitStack

import pytest
import torch

from chestlab.cores import threads_for_each
from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import choose_device, gpu_of_this_rank
from chestlab.experiments.distributed.gpus import gpu_fault
from chestlab.experiments.distributed.launch import adopt_launcher
from chestlab.experiments.distributed.rendezvous import Route, interface_of, reachable_address
from tests.support.running import Job, chestlab, free_port, smoke

STEP = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "localhost"}
TASK_0 = STEP | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
DEFAULT_WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"})
    return os.environ


@pytest.mark.parametrize(("starter", "processes"), [("bash", "None"), ("slurmstepd", "4")])
def test_a_command_typed_into_sruns_shell_is_one_process_but_a_task_started_from_there_is_not(
    tmp_path, starter, processes
):
    (tmp_path / starter).symlink_to("/bin/bash")
    code = "from chestlab.experiments.distributed.launch import *; adopt_launcher(); print(launched_processes())"
    command = [tmp_path / starter, "-c", 'set -m; "$0" -c "$1"; true', sys.executable, code]
    env = os.environ | TASK_0 | {"SLURM_PTY_PORT": "40000"}
    assert subprocess.check_output(command, env=env, text=True, start_new_session=True).strip() == processes


@pytest.mark.parametrize(("rank", "awaited"), [(0, "ranks 1, 2, 3 to join"), (2, "rank 0 at localhost")])
def test_a_wait_for_ranks_that_never_start_names_them_and_ends(ct, tmp_path, env, rank, awaited):
    env |= TASK_0 | {"SLURM_PROCID": str(rank), "MASTER_PORT": str(free_port()), "CHESTLAB_JOIN_SECONDS": "0.6"}
    outcome = chestlab(*smoke("finetune", ct, tmp_path, "--hardware.accelerator", "cpu"))
    assert outcome.code == 1
    assert f"Waiting for {awaited}" in outcome.err
    assert f"Gave up after 0.6 s of waiting for {awaited}" in outcome.err


@pytest.mark.slow
def test_the_leader_names_a_rank_that_falls_behind_and_gives_up():
    code = (
        "import time; from chestlab.experiments.distributed.cluster import join_cluster\n"
        "with join_cluster('cpu') as cluster: time.sleep(60 * cluster.rank)"
    )
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "CHESTLAB_WAIT_SECONDS": "2"}
    with ExitStack() as stack:
        leader, _ = (stack.enter_context(Job([code], launcher=["-c"], env=env | {"RANK": rank})) for rank in "01")
        assert leader.finish(timeout=55) == 1
    assert "Waiting for rank 1 to catch up" in leader.log
    assert "Rank 0 has lost the others" in leader.log


def test_gloo_gets_the_interface_on_which_the_other_nodes_reach_this_one():
    first_node, second_node = Route("127.0.0.1", "127.0.1.1"), Route("192.0.2.8", "192.0.2.7")
    routes = [first_node, first_node, second_node]
    assert [reachable_address(rank, routes) for rank in range(3)] == ["192.0.2.7", "192.0.2.7", "192.0.2.8"]
    assert interface_of(reachable_address(1, [first_node, first_node])) == "lo"


def test_threads_come_from_the_jobs_cores_and_not_the_machines(env, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert threads_for_each(1) == "1"
    monkeypatch.setattr("joblib.cpu_count", lambda: 128)
    env["SLURM_CPUS_ON_NODE"] = "16"
    assert threads_for_each(4) == "4"
    env |= TASK_0 | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}
    adopt_launcher()
    assert env["OMP_NUM_THREADS"] == "8"


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old.", stacklevel=1)
        return False

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-40GB, 535.183.01'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.usefixtures("old_driver")
@pytest.mark.parametrize("devices", [1, 4])
def test_an_old_driver_stops_a_run_with_the_install_command(ct, tmp_path, devices):
    outcome = chestlab(*smoke("finetune", ct, tmp_path / "run", "--devices", devices))
    assert outcome.code == 1
    assert "driver, 535.183.01, is too old" in outcome.err
    assert "pip install" in outcome.err
    assert "/whl/cu126" in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("old_driver")
def test_with_an_old_driver_prediction_says_that_it_uses_the_cpu_and_the_doctor_fails(capsys, monkeypatch):
    assert choose_device().type == "cpu"
    assert "is too old" in capsys.readouterr().out
    outcome = chestlab("doctor", "--profile", "smoke", "--devices", 4)
    assert (outcome.code, "FAILED driver" in outcome.out, "ok     cache" in outcome.out) == (1, True, True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_fault() is None


@pytest.mark.parametrize(("capability", "runs"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)])
def test_a_gpu_that_the_wheel_has_no_kernels_for(monkeypatch, capability, runs):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    answers = {"is_available": True, "device_count": 1, "get_arch_list": DEFAULT_WHEEL, "get_device_name": "Tesla V100"}
    for name, answer in (answers | {"get_device_capability": capability}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    fault = gpu_fault()
    assert (fault is None) == runs
    assert runs or ("no kernels for the Tesla V100" in fault and "/whl/cu126" in fault)


def test_under_slurm_one_gpu_serves_a_task_of_srun_but_not_several_devices_or_workers(env, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    env.update(SLURM_LOCALID="0", LOCAL_RANK="1")
    with pytest.raises(ChestlabError, match="At least 4 GPUs"):
        choose_device("auto", 3)
    assert gpu_of_this_rank() == 1  # started by another launcher, within one task
    env.update(SLURM_LOCALID="1")
    assert gpu_of_this_rank() == 0
