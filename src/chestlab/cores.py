"""The cores that this process may use, which on a cluster are far fewer than the machine has."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AHEAD = 4


def usable_cores() -> int:
    """Return the number of cores that the affinity mask, a container's quota and SLURM's allocation all allow.

    SLURM is asked separately because not every cluster enforces its allocation.
    """
    from joblib import cpu_count

    allotted = os.environ.get("SLURM_CPUS_ON_NODE", "")
    return min(cpu_count(), int(allotted)) if allotted.isdigit() else cpu_count()


def threads_for_each(processes: int) -> str:
    """Return the OMP_NUM_THREADS that shares the cores among `processes`, unless the user has set a value."""
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, usable_cores() // processes))


def map_in_threads(work: Callable[[T], R], items: Iterable[T], most: int) -> Iterator[R]:
    """Yield `work` of each of `items` in order, computed ahead on up to `most` cores.

    Only a few results for each thread are held, so they cannot pile up while the caller is busy.
    """
    threads, under_way = min(most, usable_cores()), deque[Future[R]]()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            under_way.append(pool.submit(work, item))
            if len(under_way) > _AHEAD * threads:
                yield under_way.popleft().result()
        while under_way:
            yield under_way.popleft().result()
