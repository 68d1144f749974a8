"""Starting processes, and telling which of them this one is. It imports torch only to start others."""

import os
import re
import sys
import threading
import time
from collections.abc import Sequence

from chestlab.errors import ChestlabError, ProcessFailed


def adopt_launcher() -> None:
    """Under torchrun or srun, leave RANK, LOCAL_RANK, WORLD_SIZE and the rendezvous in the environment."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    elif "RANK" not in env and _slurm_tasks() > 1:
        env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=str(_slurm_tasks()))
        env.setdefault("MASTER_ADDR", first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "")))
        # Jobs and steps that share a node must not share a port.
        job = int(env.get("SLURM_JOB_ID", 0)) * 31 + int(env.get("SLURM_STEP_ID", 0))
        env.setdefault("MASTER_PORT", str(15000 + job % 15000))


def launched_processes() -> int | None:
    """How many processes a launcher started; None if there is no launcher."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def first_host(node_list: str) -> str:
    """`gpu[03-06,09],cpu1` -> `gpu03`."""
    if not node_list:
        raise ChestlabError("SLURM names no nodes for this job. Set MASTER_ADDR to the first node.")
    # Lightning's SLURMEnvironment cuts a name such as r[1-2]-n[07,9] short.
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def relaunch(processes: int, arguments: Sequence[str]) -> None:
    """Run the same command under torchrun on this machine, so that there is one code path for many devices."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // processes)))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "--module"]
    try:
        torchrun([*options, "--", "chestlab", *arguments])
    except ChildFailedError:
        raise ProcessFailed(1) from None
    except SignalException as signalled:
        raise ProcessFailed(128 + signalled.sigval) from None


def _slurm_tasks() -> int:
    env = os.environ
    # A batch script's own shell carries the job's task count, but it is one process: only srun starts the others.
    started_by_srun = "SLURM_PROCID" in env and ("SLURM_STEP_ID" in env or env.get("ENVIRONMENT") != "BATCH")
    return int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1) if started_by_srun else 1


def _exit_with_parent(parent: int) -> None:
    """A killed torchrun cannot stop its workers, which would train on and keep the run folder locked."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
