"""Fetching a model that a run uploaded to W&B as an artifact."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from chestlab.errors import ChestlabError
from chestlab.experiments.hubs.fetched import address_of, earlier_copy, keep, models_folder
from chestlab.experiments.hubs.wandb_session import wandb_session
from chestlab.terminal import notify, say

PREFIX = "wandb:"
MODEL_FILES = ("model.json", "weights.safetensors")  # at the top of an artifact, and under model/ in a run folder

_NAME = re.compile(r"(?P<collection>[^/:]+/[^/:]+/[^/:]+)(?::(?P<alias>[^/:]+))?")
_BESIDE_THE_MODEL = ("trained_on.npy", "trained_on.json", "metrics.json", "predictions.csv", "splits.csv")


def fetch_from_wandb(name: str) -> Path:
    """Return a local run folder with the model `name`, which is `wandb:ENTITY/PROJECT/NAME:ALIAS`.

    The alias is `latest` if it is left out. If W&B cannot be reached, the copy that the name last led to is used.

    Raises:
        ChestlabError: If the name is malformed, W&B has no such model, or there is neither a connection nor a copy.
    """
    if not (parts := _NAME.fullmatch(name.removeprefix(PREFIX))):
        raise ChestlabError(f"A model in W&B is named as wandb:ENTITY/PROJECT/NAME:ALIAS, and not as {name}.")
    path = f"{parts['collection']}:{parts['alias'] or 'latest'}"
    with wandb_session({"WANDB_CACHE_DIR": os.environ.get("WANDB_CACHE_DIR") or str(models_folder() / "wandb")}):
        import wandb

        try:
            api = wandb.Api()
        except wandb.Error as error:
            if (copy := earlier_copy(PREFIX + path)) is None:
                raise ChestlabError(
                    f"{name} cannot be fetched, because W&B cannot be used: {error}\n"
                    "Check the network, `wandb login` and WANDB_BASE_URL."
                ) from None
            notify(f"W&B cannot be used ({error}), so the copy of {address_of(copy)} that was fetched earlier is.")
            return copy
        try:
            artifact = api.artifact(path)
            address = f"{PREFIX}{parts['collection']}:{artifact.version}"
            return keep(PREFIX + path, address, artifact.digest, partial(_download, artifact, address))
        except ChestlabError:
            raise
        except (wandb.Error, ValueError, OSError) as error:
            raise ChestlabError(f"{name} cannot be fetched: {error}") from None


def _download(artifact: Any, address: str, folder: Path) -> None:
    """Only the files that chestlab knows are taken, so an artifact cannot choose where anything is written."""
    present = artifact.manifest.entries
    if not set(MODEL_FILES) <= set(present):
        raise ChestlabError(
            f"{address} holds no whole model of chestlab's. A run that was given `--wandb.upload models` prints the "
            "name of its model, which is `model-` and the run's id by default."
        )
    say(f"Fetching {address}")
    places = dict.fromkeys(MODEL_FILES, folder / "model") | dict.fromkeys(_BESIDE_THE_MODEL, folder)
    for file, place in places.items():
        if file in present:
            artifact.get_entry(file).download(str(place), skip_cache=True)
