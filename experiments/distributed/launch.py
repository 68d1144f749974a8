"""Starting the processes of a run, and detecting a launcher. torch is imported only when processes are started."""

import os
import re
import signal
import threading
import time
from collections.abc import Sequence

import psutil

from chestlab.cores import threads_for_each
from chestlab.environment import environment
from chestlab.errors import ChestlabError, ProcessFailed

_ENDING_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")


def adopt_launcher() -> None:
    """Under srun, set RANK, LOCAL_RANK, WORLD_SIZE and the master's address in the environment, as torchrun does.

    Under torchrun, make this process end when torchrun does.
    """
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        end_with_parent(os.getppid())
    elif "RANK" not in env and _slurm_tasks() > 1:
        env.update(RANK=env["SLURM_PROCID"], LOCAL_RANK=env["SLURM_LOCALID"], WORLD_SIZE=str(_slurm_tasks()))
        env.setdefault("MASTER_ADDR", first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "")))
        # Jobs and steps that share a node must not share a port.
        job = int(env.get("SLURM_JOB_ID", 0)) * 31 + int(env.get("SLURM_STEP_ID", 0))
        env.setdefault("MASTER_PORT", str(15000 + job % 15000))
        if cores := env.get("SLURM_CPUS_PER_TASK") or _share_of_the_node():
            env.setdefault("OMP_NUM_THREADS", cores)


def launched_processes() -> int | None:
    """Return how many processes a launcher started, or None if there is no launcher."""
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def first_host(node_list: str) -> str:
    """Return the first host in a SLURM `node_list`, such as `gpu03` for `gpu[03-06,09],cpu1`.

    Raises:
        ChestlabError: If the list is empty.
    """
    if not node_list:
        raise ChestlabError("SLURM names no nodes for this job. Set MASTER_ADDR to the first node.")
    # Lightning's SLURMEnvironment cuts a name such as r[1-2]-n[07,9] short.
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def relaunch(processes: int, arguments: Sequence[str]) -> None:
    """Run a chestlab command under torchrun on this machine, and wait for it.

    This way, training on several devices has one code path, whether or not the user starts a launcher.

    Args:
        processes: How many processes to start.
        arguments: The words after `chestlab`.

    Raises:
        ProcessFailed: If a process fails, or a signal ends the run.
    """
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    handlers = {name: signal.getsignal(getattr(signal, name)) for name in _ENDING_SIGNALS if hasattr(signal, name)}
    # torchrun would replace the handler with which `nohup` ignores the closing terminal.
    handled = ",".join(name for name, handler in handlers.items() if name != "SIGHUP" or handler != signal.SIG_IGN)
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "--module"]
    try:
        with environment({"OMP_NUM_THREADS": threads_for_each(processes)}):
            torchrun([*options, f"--signals-to-handle={handled}", "--", "chestlab", *arguments])
    except ChildFailedError:
        raise ProcessFailed(1) from None
    except SignalException as signalled:
        raise ProcessFailed(128 + signalled.sigval) from None
    finally:
        for name, handler in handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(getattr(signal, name), handler)


def end_with_parent(parent: int) -> None:
    """Make this process exit when the process with the id `parent` does.

    A killed launcher cannot stop its workers, which would go on training and keep the run folder locked.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _slurm_tasks() -> int:
    env = os.environ
    # A batch script's own shell carries the job's task count, but it is one process: only srun starts the others.
    started_by_srun = "SLURM_PROCID" in env and ("SLURM_STEP_ID" in env or env.get("ENVIRONMENT") != "BATCH")
    if not started_by_srun or _typed_into_a_slurm_shell():
        return 1
    return int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)


def _typed_into_a_slurm_shell() -> bool:
    """After `srun -n 4 --pty bash`, only task 0 has a shell, and no other task will run this command.

    An srun typed there hands the terminal's variables on to real tasks. Their process group is led by a child of
    slurmstepd, whereas a shell gives each command a group of its own.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ["SLURM_PROCID"] != "0":
        return False
    try:
        starter = psutil.Process(os.getpgrp()).parent()
        return starter is None or not starter.name().startswith("slurmstepd")
    except psutil.Error:
        return True


def _share_of_the_node() -> str | None:
    """Return the number of cores for one task. SLURM writes the task counts of the nodes as `4(x2),3`."""
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    cores = os.environ.get("SLURM_CPUS_ON_NODE")
    return str(max(1, int(cores) // max(map(int, counts)))) if counts and cores else None
