"""Turning the name of a run into a local folder. Every command and setting that names a run goes through here."""

import os
from collections.abc import Callable
from pathlib import Path

from chestlab.experiments.hubs.hugging_face import fetch_from_hugging_face
from chestlab.experiments.hubs.wandb_models import fetch_from_wandb

SEARCH_RECORD = "search.json"
WINNER = "best"

# Each takes the whole name, and returns a folder that `fetched.keep` made.
_HUBS: dict[str, Callable[[str], Path]] = {"wandb:": fetch_from_wandb, "hf-hub:": fetch_from_hugging_face}


def locate_run(name: str | os.PathLike[str]) -> Path:
    """Return the folder of the run or model that a user named, and fetch it first if it is on a hub.

    Args:
        name: A path, or the address `wandb:ENTITY/PROJECT/NAME:ALIAS` or `hf-hub:OWNER/NAME`. A path that exists wins
            over an address. The folder of a search stands for its winner.

    Returns:
        A path, which need not exist if `name` is one.

    Raises:
        ChestlabError: If an address is malformed, or its model cannot be fetched.
    """
    text, path = os.fspath(name), Path(name)
    for prefix, fetch in _HUBS.items():
        if text.startswith(prefix) and not os.path.lexists(path):
            return fetch(text)
    return path / WINNER if (path / SEARCH_RECORD).is_file() else path
