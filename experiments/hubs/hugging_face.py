"""Fetching a model from the Hugging Face Hub."""

import re
import shutil
from functools import partial
from pathlib import Path

from chestlab.errors import ChestlabError
from chestlab.experiments.hubs.fetched import keep
from chestlab.experiments.hubs.wandb_models import MODEL_FILES

PREFIX = "hf-hub:"

_NAME = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>.+))?")
_PLACES = ("", "model/")  # a repository may hold a `model` folder's files, or the folder itself
_TRAINED_ON = ("trained_on.npy", "trained_on.json")  # a private repository may have them, for `evaluate`


def fetch_from_hugging_face(name: str) -> Path:
    """Return a local run folder with the model `name`, which is `hf-hub:OWNER/NAME` or `hf-hub:OWNER/NAME@REVISION`.

    If the Hub cannot be reached, the copy in its client's cache is used.

    Raises:
        ChestlabError: If the name is malformed, the repository cannot be fetched, or it holds no model of chestlab's.
    """
    if not (parts := _NAME.fullmatch(name.removeprefix(PREFIX))):
        raise ChestlabError(
            f"A model on the Hugging Face Hub is named as hf-hub:OWNER/NAME[@REVISION], and not as {name}."
        )
    from huggingface_hub import snapshot_download

    # Only the files that chestlab knows are fetched, so neither code nor a pickle reaches this machine.
    wanted = [*(place + file for place in _PLACES for file in MODEL_FILES), *_TRAINED_ON]
    try:
        snapshot = Path(snapshot_download(parts["repository"], revision=parts["revision"], allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise ChestlabError(
            f"{name} cannot be fetched: {' '.join(str(error).split())}\n"
            "Check the name and the network, and for a private model `hf auth login`."
        ) from None
    for place in _PLACES:
        if all((snapshot / place / file).is_file() for file in MODEL_FILES):
            commit = snapshot.name
            return keep(name, f"{PREFIX}{parts['repository']}@{commit}", commit, partial(_copy, snapshot, place))
    raise ChestlabError(
        f"{name} holds no model of chestlab's, which has {' and '.join(MODEL_FILES)}. "
        "To train from a backbone on the Hub, give its name as --network.backbones."
    )


def _copy(snapshot: Path, place: str, folder: Path) -> None:
    (folder / "model").mkdir()
    for file in MODEL_FILES:
        shutil.copyfile(snapshot / place / file, folder / "model" / file)
    for file in _TRAINED_ON:
        if (snapshot / file).is_file():
            shutil.copyfile(snapshot / file, folder / file)
