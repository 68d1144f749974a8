"""The settings that name another run, `data.masks` and each `network.checkpoint`, which may be an address on a hub."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from chestlab.experiments.hubs.fetched import address_of
from chestlab.experiments.hubs.names import locate_run

_NAMING_A_RUN = {("data", "masks"), ("network", "checkpoint")}


def with_local_runs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested `settings` with each address of a model replaced by the folder that it is fetched to.

    Raises:
        ChestlabError: If a model cannot be fetched.
    """

    def local(name: str) -> str:
        # `--network.checkpoint A,B` has one for each backbone.
        parts = [name] if os.path.lexists(name) else [part.strip() for part in name.strip("[]").split(",")]
        folders = [locate_run(part) for part in parts]
        if folders == list(map(Path, parts)):
            return name
        return ",".join(part and str(folder) for part, folder in zip(parts, folders, strict=True))

    return _renamed(settings, local)


def with_addresses(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested `settings` with each fetched model named by its version's address, which works anywhere."""
    return _renamed(settings, lambda name: address_of(Path(name)) or name)


def _renamed(value: Any, rename: Callable[[str], str], keys: tuple[str, str] = ("", "")) -> Any:
    if isinstance(value, Mapping):
        return {key: _renamed(item, rename, (keys[1], key)) for key, item in value.items()}
    if keys not in _NAMING_A_RUN:
        return value
    if isinstance(value, list):
        return [_renamed(item, rename, keys) for item in value]
    return rename(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
