"""What all contenders get alike. It imports nothing that a peer's environment lacks."""

import json
import sys
import time
from dataclasses import dataclass

INPUT_SIZE = 224
INPUT_BATCHES = 10
QUEUE_SIZE = 512
TEMPERATURE = 0.2
MOMENTUM = 0.999

FIGURES_MARK = "figures: "


@dataclass(frozen=True)
class Workload:
    data: str  # a folder of class folders
    scratch: str
    accelerator: str
    precision: str
    cores: int
    image_size: int  # for training; the input pipelines alone work at INPUT_SIZE
    batch_size: int
    steps: int  # timed in each round, after as many to warm up
    images: int = 20_000  # in the contests of the search for duplicates and of a run's start
    segmenter: str | None = None  # a folder that `robust` takes as --mask-data

    @property
    def on_one_core(self) -> bool:
        """Then contenders are timed by their processes' CPU time, which other work on the machine hardly changes."""
        return self.accelerator == "cpu" and self.cores == 1

    def now(self) -> float:
        if self.on_one_core:
            return time.process_time()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()


def end_round(figures: dict[str, float]) -> None:
    """Hand in a round's figures, and wait while the other contenders have their turns. Exit if no round follows."""
    from benchmarks.memory import peak_gb

    figures = {"peak_gb": peak_gb()} | figures  # a contender that starts a command gives that command's peak
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        figures["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    print(f"\n{FIGURES_MARK}{json.dumps(figures)}", file=sys.__stdout__, flush=True)
    if not sys.stdin.readline():
        raise SystemExit(0)
