"""The processes of a run. The leader, rank 0, alone touches the run folder, so nodes need not share a disk."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from chestlab.errors import ChestlabError, ReportedByLeader
from chestlab.experiments.training.launch import launched_processes

T = TypeVar("T")


@dataclass
class Cluster:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group without NCCL's short timeout, on which ranks wait for the leader
    failed_together: bool = False

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def on_leader(self, work: Callable[[], T]) -> T:
        """Do `work` once, and give every rank its result."""
        result: list[Any] = [self.everywhere(lambda: work() if self.is_leader else None)]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self.control)
        return result[0]

    def everywhere(self, work: Callable[[], T]) -> T:
        """Do `work` on each rank. If one refuses its input or cannot write, all stop, with one message."""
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
        """All ranks call this together; only the leader reports `error`."""
        self.failed_together = True
        raise error if self.is_leader else ReportedByLeader

    def precision(self, wanted: str) -> str:
        if wanted != "auto":
            return wanted
        if self.device.type == "cuda":
            native = torch.cuda.get_device_capability(self.device)[0] >= 8
            return "bf16-mixed" if all(self.gather(native)) else "16-mixed"
        # Where the processor has no bfloat16 instructions, emulating them is slower than float32.
        native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return "bf16-mixed" if all(self.gather(native)) else "32-true"


def choose_device(accelerator: str = "auto", index: int = 0) -> torch.device:
    if accelerator == "cpu" or (accelerator == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if count == 1 and "SLURM_LOCALID" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        index = 0  # srun can show each task its own GPU alone
    if index >= count:
        raise ChestlabError(f"At least {index + 1} GPUs are needed on this machine, and PyTorch sees {count}.")
    return torch.device("cuda", index)


@contextmanager
def join_cluster(accelerator: str) -> Iterator[Cluster]:
    """Start the process group at once, if a launcher started several processes. Lightning then reuses it."""
    size = launched_processes() or 1
    device = choose_device(accelerator, int(os.environ.get("LOCAL_RANK", 0)) if size > 1 else 0)
    if size == 1:
        yield Cluster(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    cluster = Cluster(device, dist.get_rank(), size, dist.new_group(backend="gloo", timeout=timedelta(days=7)))
    try:
        yield cluster
    except Exception:
        if cluster.failed_together:
            cluster.gather("failed")  # if a rank left first, the launcher would kill the leader before it says why
        raise
    cluster.gather("finished")
    dist.destroy_process_group()
