"""Running a network over many images, on any number of ranks, GPUs or CPU cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from itertools import cycle
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.model.batching import BATCH_SIZE, as_input, images_for_a_core
from chestlab.experiments.model.precision import full_float32
from chestlab.lightning_modules.networks.cpu_kernels import LinearAsConvolution
from chestlab.terminal import progress

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

# A module and images (B, 1, size, size) in [0, 1] -> tensors with a row for each image.
Compute = Callable[[M, Tensor], Sequence[Tensor]]
# uint8 pixels (B, size, size) and a device -> those images on that device.
Prepare = Callable[[np.ndarray, torch.device], Tensor]

_GPU_BATCH_SIZE = 256
_GPU_BYTES_PER_PIXEL = 4000  # of memory, so that 80 GB take a whole batch at 224 pixels, and 8 GB about 40 images


class Executor:
    """Runs inference in float32. Batches, and so results, do not depend on the number of ranks or devices.

    Attributes:
        batch_size: How many images to give `stream` at once.

    Args:
        cluster: The ranks, each with its device.
        devices: How many GPUs or CPU cores this process uses. By default its rank's GPU, or each of torch's threads.

    Raises:
        ChestlabError: If `devices` is below 1, or more than the machine's GPUs.
    """

    def __init__(self, cluster: Cluster, devices: int | None = None) -> None:
        self.cluster, self.devices = cluster, [cluster.device]
        if devices is not None and devices < 1:
            raise ChestlabError(f"--devices is a number from 1 on, and not {devices}.")
        if cluster.device.type == "cpu":
            self.devices *= devices or torch.get_num_threads()
        elif cluster.device.type == "cuda" and devices:
            self.devices = [choose_device("cuda", index) for index in range(devices)]
        self.batch_size = _GPU_BATCH_SIZE if cluster.device.type == "cuda" else BATCH_SIZE

    def apply(self, module: M, compute: Compute[M], images: ImageSet, prepare: Prepare = as_input) -> list[np.ndarray]:
        """Return the outputs of `compute(module, batch)` for all `images`, in order.

        The other arguments are those of `stream`. All ranks must call this together.
        """
        starts = range(0, len(images), self.batch_size)
        share = starts[self.cluster.rank :: self.cluster.size]
        batches = ((start, images.pixels(slice(start, start + self.batch_size))) for start in share)
        description = f"  Running the network on {len(images):,} images"
        results = progress(self.stream(module, compute, batches, prepare), description, len(share))
        own = {start: [output.cpu().numpy() for output in outputs] for start, outputs in results}
        by_start = {start: outputs for done in self.cluster.gather(own) for start, outputs in done.items()}
        return [np.concatenate(column) for column in zip(*(by_start[start] for start in starts), strict=True)]

    def stream(
        self, module: M, compute: Compute[M], batches: Iterable[tuple[T, np.ndarray]], prepare: Prepare = as_input
    ) -> Iterator[tuple[T, list[Tensor]]]:
        """Run `compute` on this process's devices while the caller reads the next batches.

        Args:
            module: The network. It is moved to the first device, and copied to further GPUs.
            compute: Takes the module and a batch of images, and returns tensors.
            batches: Pairs of any tag and uint8 pixels (B, size, size). B may be as large as a whole scan.
            prepare: Turns pixels into the images for `compute`.

        Yields:
            For each batch in order, its tag and its outputs on the first device.
        """
        first = self.devices[0]
        module.to(first, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        copies = [module if device == first else deepcopy(module).to(device) for device in self.devices]

        @torch.no_grad()
        def run(place: int, pixels: np.ndarray) -> list[Tensor]:
            with LinearAsConvolution() if first.type == "cpu" else nullcontext():
                return [output.to(first) for output in compute(copies[place], prepare(pixels, self.devices[place]))]

        under_way = deque[tuple[T, list[Future[list[Tensor]]]]]()
        with ExitStack() as stack:
            stack.enter_context(full_float32())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            threads = [stack.enter_context(ThreadPoolExecutor(1, "executor", _use_one_core)) for _ in self.devices]
            turns = cycle(enumerate(threads))
            ahead = 0 if first.type == "mps" else len(threads)  # two threads must not use Apple's GPU at once
            for tag, pixels in batches:
                assigned = zip(self._portions(pixels), turns, strict=False)
                under_way.append((tag, [thread.submit(run, place, one) for one, (place, thread) in assigned]))
                while under_way and sum(len(parts) for _, parts in list(under_way)[1:]) >= ahead:
                    yield _joined(*under_way.popleft())
            while under_way:
                yield _joined(*under_way.popleft())

    def _portions(self, pixels: np.ndarray) -> list[np.ndarray]:
        size = BATCH_SIZE
        if self.devices[0].type == "cpu":
            size = min(size, images_for_a_core(pixels[0].size))
        elif self.devices[0].type == "cuda":
            memory = min(torch.cuda.get_device_properties(device).total_memory for device in self.devices)
            size = min(self.batch_size, max(size, memory // _GPU_BYTES_PER_PIXEL // pixels[0].size))
        return [pixels[start : start + size] for start in range(0, len(pixels), size)]


def _use_one_core() -> None:
    """Limit this thread to one core.

    Cores that share a convolution wait for each other, which separate batches avoid.
    """
    torch.get_num_threads()  # or the thread's first operation would set the number again
    torch.set_num_threads(1)


def _joined(tag: T, parts: list[Future[list[Tensor]]]) -> tuple[T, list[Tensor]]:
    return tag, [torch.cat(column) for column in zip(*(part.result() for part in parts), strict=True)]
