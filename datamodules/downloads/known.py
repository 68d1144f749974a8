"""A known set: a description like a user's, with its licence and its download."""

from pathlib import Path

from pydantic import Field

from chestlab.datamodules.downloads.sources import Files, Kaggle
from chestlab.datamodules.downloads.store import catalogue
from chestlab.datamodules.sets.description import DataSet
from chestlab.errors import ChestlabError, did_you_mean


class KnownSet(DataSet):
    """An entry of known_sets.yaml. Its `path` starts at the downloaded folder."""

    about: str = Field(description="What it holds, in a few words")
    licence: str = Field(description="As its publisher states it")
    download: Kaggle | Files
    discard: list[Path] = Field(default=[], description="Folders of the download that are deleted once it is unpacked")


def known_set(name: str) -> KnownSet:
    """Return the description of a known set.

    Raises:
        ChestlabError: If no set has this name.
    """
    if name not in catalogue():
        guess = did_you_mean(name.lower(), catalogue())
        raise ChestlabError(f"There is no known set '{name}'.{guess} The sets are {', '.join(catalogue())}.")
    return KnownSet.model_validate(catalogue()[name])
