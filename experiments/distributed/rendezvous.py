"""How the processes of a launcher find each other. Every wait has a time limit, and says what it is waiting for."""

import ipaddress
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist

from chestlab.errors import ChestlabError, some_of

JOIN_SECONDS = 300
_QUIET_SECONDS = 20


class Route(NamedTuple):
    """The two ends of a rank's connection to the first node."""

    own: str
    first_node: str


class Meeting(NamedTuple):
    """The result of `meet`: the store that all ranks share, and this rank's network interface."""

    store: dist.Store
    interface: str | None  # on which the other ranks reach this one


def seconds_from(variable: str, default: float) -> float:
    """Return the seconds in the environment `variable`, or `default` if it is not set.

    Raises:
        ChestlabError: If the value is not a number above 0.
    """
    text = os.environ.get(variable) or str(default)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ChestlabError(f"{variable} is '{text}'. Expected a number of seconds above 0, such as 600.")
    return float(text)


def meet(rank: int, size: int, patience: float = JOIN_SECONDS) -> Meeting:
    """Wait until all ranks have connected.

    torch's own rendezvous waits half an hour in silence, and does not say which rank is missing.

    Args:
        rank: The number of this rank.
        size: The number of ranks.
        patience: How many seconds to wait, unless `CHESTLAB_JOIN_SECONDS` is set.

    Raises:
        ChestlabError: If the master's address is not set, or a rank does not connect in time.
    """
    if unset := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ChestlabError(f"RANK and WORLD_SIZE say that this is one of {size} processes, but {unset[0]} is not set.")
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    wait = _Wait(seconds_from("CHESTLAB_JOIN_SECONDS", patience), size)
    routes = list[Route]()

    def first_node() -> str | None:
        try:
            with socket.create_connection((host, port), timeout=3) as connection:
                routes.append(Route(connection.getsockname()[0], connection.getpeername()[0]))
        except OSError as error:
            return f"rank 0 at {host}:{port} ({error.strerror or error})"
        return None

    def absent() -> str | None:
        ranks = [str(other) for other in range(size) if not store.check([f"route/{other}"])]
        noun = "ranks" if len(ranks) > 1 else "rank"
        return f"{noun} {some_of(ranks)} to join at {host}:{port}" if ranks else None

    try:
        if rank:
            wait.until(first_node)
        # With a world of one, the call returns at once, and the counting is left to us.
        shared = next(dist.rendezvous("env://", rank, 1, timeout=timedelta(seconds=wait.limit)))[0]
        store = dist.PrefixStore(f"chestlab/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", shared)
        if not rank:
            wait.until(first_node)
        store.set(f"route/{rank}", json.dumps(routes[0]))
        wait.until(absent, aloud=not rank)
        everyone = [Route(*json.loads(store.get(f"route/{other}"))) for other in range(size)]
    except dist.DistError as error:
        cause = str(error).splitlines()[0]
        raise ChestlabError(f"Rank {rank} could not meet the others at {host}:{port}: {cause}") from None
    return Meeting(store, interface_of(reachable_address(rank, everyone)))


def reachable_address(rank: int, routes: Sequence[Route]) -> str:
    """Return the address at which the others can reach `rank`, given the `routes` of all ranks.

    The first node's own name often resolves to loopback. The address at which the others found it is then used.
    """
    candidates = [routes[rank].own, *(route.first_node for route in routes)]
    return next((one for one in candidates if not ipaddress.ip_address(one).is_loopback), candidates[0])


def interface_of(address: str) -> str | None:
    """Return the name of the network interface that has `address`, or None if there is none."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if address in (one.address for one in held)), None)


class _Wait:
    def __init__(self, limit: float, size: int) -> None:
        self.limit, self._size, self._started = limit, size, time.monotonic()

    def until(self, missing: Callable[[], str | None], aloud: bool = True) -> None:
        while what := missing():
            waited = time.monotonic() - self._started
            if waited > self.limit:
                raise ChestlabError(
                    f"Gave up after {self.limit:g} s of waiting for {what}. The environment says that a launcher "
                    f"started {self._size} processes, and each must run this command. CHESTLAB_JOIN_SECONDS sets the "
                    "limit. To run without them, put `env WORLD_SIZE=1 RANK=0` before the command."
                )
            if aloud and waited > min(_QUIET_SECONDS, self.limit / 3):
                print(f"Waiting for {what}, for up to {self.limit:g} s.", file=sys.stderr, flush=True)
                aloud = False
            time.sleep(0.1)
