"""The ranks of a run, and how they communicate.

Only the leader, which is rank 0, touches the run folder, so the nodes need not share a disk.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from chestlab.cores import usable_cores
from chestlab.environment import environment
from chestlab.errors import ChestlabError, ReportedByLeader, some_of
from chestlab.experiments.distributed.gpus import apple_gpu_fault, gpu_fault
from chestlab.experiments.distributed.launch import launched_processes
from chestlab.experiments.distributed.rendezvous import JOIN_SECONDS, meet, seconds_from
from chestlab.terminal import notify

T = TypeVar("T")

_WAIT_SECONDS = 7200  # how long the leader waits for the others, which may be filling their own caches
_QUIET_SECONDS = 60
_FOR_THE_LEADER = timedelta(days=7)


@dataclass
class Cluster:
    """This process's place among the ranks of a run. `Cluster(device)` is a single process.

    Attributes:
        device: The device of this rank.
        rank: The number of this rank.
        size: The number of ranks.
        control: A gloo process group on which ranks wait for the leader, because NCCL's timeout is too short.
        failed_together: Whether `fail` was called, so that all ranks are known to be stopping.
        store: A shared store in which each rank records its `gatherings`, so that late ranks can be named.
        interface: The network interface that gloo uses.
        gatherings: How many times this rank has called `gather`.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None
    failed_together: bool = False
    store: Any = None
    interface: str | None = None
    gatherings: int = 0

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Return the `value` of every rank, in the order of the ranks. All ranks must call this together.

        Raises:
            ChestlabError: If a rank has ended, or does not arrive in time.
        """
        values = [value] * self.size
        if self.size > 1:
            with self._waiting() as limit:
                dist.monitored_barrier(self.control, limit, wait_all_ranks=True)
                dist.all_gather_object(values, value, group=self.control)
        return values

    def on_leader(self, work: Callable[[], T]) -> T:
        """Call `work` on the leader only, and return its result on every rank.

        Errors are handled as in `everywhere`.
        """
        result: list[Any] = [self.everywhere(lambda: work() if self.is_leader else None)]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self.control)
        return result[0]

    def everywhere(self, work: Callable[[], T]) -> T:
        """Call `work` on every rank, and return this rank's result. All ranks must call this together.

        If it raises `ChestlabError` or `OSError` on any rank, all ranks stop through `fail`, with one message.
        """
        failure = None
        try:
            result = work()
        except (ChestlabError, OSError) as error:
            failure = error
        messages = self.gather(failure and str(failure))
        if reports := [f"On rank {rank}: {text}" for rank, text in enumerate(messages) if text]:
            self.fail(failure or ChestlabError(reports[0]))
        return result

    def fail(self, error: Exception) -> NoReturn:
        """Raise `error` on the leader and `ReportedByLeader` on the other ranks. All ranks must call this together."""
        self.failed_together = True
        raise error if self.is_leader else ReportedByLeader

    def precision(self, wanted: str) -> str:
        """Return the precision `wanted`, with `auto` replaced by the fastest one that all ranks support."""
        if wanted != "auto":
            return wanted
        if self.device.type == "cuda":
            native = torch.cuda.get_device_capability(self.device)[0] >= 8
            return "bf16-mixed" if all(self.gather(native)) else "16-mixed"
        if self.device.type == "mps":
            return "32-true"
        # Where the processor has no bfloat16 instructions, emulating them is slower than float32.
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return "bf16-mixed" if all(self.gather(native)) else "32-true"

    @contextmanager
    def _waiting(self) -> Iterator[timedelta]:
        """Yield how long to wait for the other ranks. Only the leader times out, so the error is reported once."""
        self.gatherings += 1
        limit = seconds_from("CHESTLAB_WAIT_SECONDS", _WAIT_SECONDS)
        reminder = threading.Timer(min(_QUIET_SECONDS, limit / 3), self._name_the_late, [limit])
        try:
            self.store.set(f"gatherings/{self.rank}", str(self.gatherings))
            if self.is_leader:
                reminder.start()
            yield timedelta(seconds=limit) if self.is_leader else _FOR_THE_LEADER
        except RuntimeError as error:
            cause = re.sub(r"^\[.*?\]:? *", "", str(error).strip().splitlines()[0])
            raise ChestlabError(
                f"Rank {self.rank} has lost the others: {cause}. A rank has ended, and its output says why, or it "
                "took longer than CHESTLAB_WAIT_SECONDS. The same command resumes."
            ) from None
        finally:
            reminder.cancel()

    def _name_the_late(self, limit: float) -> None:
        reached = (self.store.add(f"gatherings/{rank}", 0) for rank in range(self.size))
        if late := [str(rank) for rank, count in enumerate(reached) if count < self.gatherings]:
            notify(f"Waiting for rank {some_of(late)} to catch up, for up to {limit:g} s.")


def choose_device(accelerator: str = "auto", index: int = 0, *, for_training: bool = False) -> torch.device:
    """Return the device to compute on.

    Args:
        accelerator: `"cpu"`, `"cuda"`, `"mps"` for Apple's GPU, or `"auto"` to use a GPU if there is one.
        index: Which GPU to use. Apple's machines have one, so for any other `auto` gives their CPU.
        for_training: Treat an unusable GPU as an error, because training on the CPU could take days. Otherwise `auto`
            prints a notice and uses the CPU.

    Raises:
        ChestlabError: If a GPU is needed but cannot be used, or there is none with that index.
    """
    if accelerator == "cpu":
        return torch.device("cpu")
    if accelerator == "mps" or (accelerator == "auto" and torch.backends.mps.is_available()):
        return _apple_device(index, is_required=accelerator == "mps")
    if fault := gpu_fault():
        if for_training or accelerator == "cuda":
            raise ChestlabError(f"{fault}\nOr use the CPU, with --hardware.accelerator cpu.")
        notify(f"The CPU is used. {fault}")
    if fault or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if index >= count:
        raise ChestlabError(f"At least {index + 1} GPUs are needed on this machine, and PyTorch sees {count}.")
    return torch.device("cuda", index)


def _apple_device(index: int, is_required: bool) -> torch.device:
    fault = "Apple's GPU serves one process, so leave out --devices and --workers." if index else apple_gpu_fault()
    if fault and is_required:
        raise ChestlabError(f"{fault}\nOr use the CPU, with --hardware.accelerator cpu.")
    if fault:
        notify(f"The CPU is used. {fault}")
    return torch.device("cpu") if fault else torch.device("mps", 0)


def backend_for(device: torch.device) -> str:
    """Return the backend over which ranks on `device` exchange tensors. Windows has no NCCL, so its GPUs use gloo."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def gpu_of_this_rank() -> int:
    """Return the GPU index for a process that a launcher started. It is 0 if srun shows each task only its own GPU."""
    local_rank = os.environ.get("LOCAL_RANK", "0")
    is_task_of_srun = os.environ.get("SLURM_LOCALID") == local_rank and "TORCHELASTIC_RUN_ID" not in os.environ
    return 0 if is_task_of_srun and torch.cuda.device_count() == 1 else int(local_rank)


@contextmanager
def join_cluster(accelerator: str, patience: float = JOIN_SECONDS) -> Iterator[Cluster]:
    """Connect to the other ranks, if a launcher started several processes. Lightning then reuses the process group.

    Args:
        accelerator: The kind of device, as for `choose_device`.
        patience: How many seconds to wait for the other ranks.

    Yields:
        This process's `Cluster`.

    Raises:
        ChestlabError: If the device cannot be used, or a rank does not join in time.
    """
    size = launched_processes() or 1
    index = gpu_of_this_rank() if size > 1 else 0
    if torch.backends.mps.is_available():  # ranks cannot share Apple's GPU, so the first does without it too
        index = size - 1
    device = choose_device(accelerator, index, for_training=True)
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
    if size == 1:
        yield Cluster(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    rank = int(os.environ["RANK"])
    store, found = meet(rank, size, patience)
    # Left to itself, gloo binds to whatever the host name resolves to, which is often loopback.
    interface = os.environ.get("GLOO_SOCKET_IFNAME") or found
    with environment({"GLOO_SOCKET_IFNAME": interface} if interface else {}):
        dist.init_process_group(backend_for(device), store=store, rank=rank, world_size=size)
        control = dist.new_group(backend="gloo", timeout=_FOR_THE_LEADER)
    cluster = Cluster(device, rank, size, control, store=store, interface=interface)
    try:
        yield cluster
    except Exception:
        if cluster.failed_together:
            cluster.gather("failed")  # if a rank left first, the launcher would kill the leader before it says why
        raise
    cluster.gather("finished")
    dist.destroy_process_group()
