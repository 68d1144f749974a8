"""Running a stored network on several GPUs, or on each core of a CPU, while the caller reads the next pictures."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from itertools import cycle
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import choose_device
from chestlab.experiments.model.batching import BATCH_SIZE, as_input
from chestlab.experiments.model.precision import full_float32

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

_PIXELS_FOR_A_CORE = 4 * 224**2  # fewer read the weights too often, and many more do not reuse their memory


def choose_devices(first: torch.device, count: int | None) -> list[torch.device]:
    """By default one GPU, or each of torch's threads on a CPU."""
    if count is not None and count < 1:
        raise ChestlabError(f"--devices is a number from 1 on, and not {count}.")
    if first.type == "cpu":
        return [first] * (count or torch.get_num_threads())
    choose_device("cuda", (count or 1) - 1)  # refuses more than there are
    return [torch.device("cuda", index) for index in range(count or 1)]


class Replicas(Generic[M]):
    """`compute` maps the module and images (B, 1, size, size) to tensors with a row for each image."""

    def __init__(
        self, module: M, compute: Callable[[M, Tensor], Sequence[Tensor]], devices: Sequence[torch.device], size: int
    ) -> None:
        self._compute, self._devices, self._portion = compute, devices, BATCH_SIZE
        if devices[0].type == "cpu":
            self._portion = min(BATCH_SIZE, max(1, _PIXELS_FOR_A_CORE // size**2))
            self._copies = [module.eval()] * len(devices)
        else:
            self._copies = [deepcopy(module).to(device).eval() for device in devices]

    def map(self, batches: Iterable[tuple[T, np.ndarray]]) -> Iterator[tuple[T, list[Tensor]]]:
        """For each tag and its uint8 pixels (B, size, size), in order: the tag, and the outputs on the first device."""
        under_way = deque[tuple[T, list[Future[list[Tensor]]]]]()
        with ExitStack() as stack:
            stack.enter_context(full_float32())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            threads = [stack.enter_context(ThreadPoolExecutor(1, "replica", _alone)) for _ in self._devices]
            turns = cycle(enumerate(threads))
            for tag, pixels in batches:
                portions = (pixels[start : start + self._portion] for start in range(0, len(pixels), self._portion))
                dealt = zip(portions, turns, strict=False)
                under_way.append((tag, [thread.submit(self._run, place, one) for one, (place, thread) in dealt]))
                while sum(len(parts) for _, parts in list(under_way)[1:]) >= len(threads):
                    yield _joined(*under_way.popleft())
            while under_way:
                yield _joined(*under_way.popleft())

    @torch.no_grad()
    def _run(self, place: int, pixels: np.ndarray) -> list[Tensor]:
        outputs = self._compute(self._copies[place], as_input(pixels, self._devices[place]))
        return [output.to(self._devices[0]) for output in outputs]


def _alone() -> None:
    """Threads that share one convolution wait for each other after it. Those with their own pictures never do."""
    torch.get_num_threads()  # or the thread's first operation would set the number again
    torch.set_num_threads(1)


def _joined(tag: T, parts: list[Future[list[Tensor]]]) -> tuple[T, list[Tensor]]:
    return tag, [torch.cat(column) for column in zip(*(part.result() for part in parts), strict=True)]
