"""Fetching the next item while the caller works on this one."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

T = TypeVar("T")

_END: Any = object()


def _one_ahead(items: Iterable[T], set_up_thread: Callable[[], None] | None = None) -> Iterator[T]:
    fetch = partial(next, iter(items), _END)
    with ThreadPoolExecutor(1, "prefetch", set_up_thread) as thread:
        coming = thread.submit(fetch)
        while (item := coming.result()) is not _END:
            coming = thread.submit(fetch)
            yield item


class PrefetchingLoader(DataLoader[T]):
    """A DataLoader that reads and pins the next batch in a thread.

    Both steps release the GIL, so worker processes would only add the cost of copying.
    """

    def __iter__(self) -> Iterator[T]:  # type: ignore[override]
        # A new thread starts on GPU 0, where pinning would create a CUDA context for every rank.
        on_own_gpu = partial(torch.cuda.set_device, torch.cuda.current_device()) if self.pin_memory else None
        yield from _one_ahead(super().__iter__(), on_own_gpu)
