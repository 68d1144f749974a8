"""Segmenters that were trained on a set of masks, kept in the cache so that later runs need not train them again."""

from contextlib import suppress
from pathlib import Path

from chestlab.datamodules.cache.space import segmenter_file
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.transfer import read_weights, save_weights
from chestlab.storage import write_file


def take_kept(cache: Path, key: str, size: int, weights: Path) -> bool:
    """Write the segmenter that has this step's `key` to the file `weights`. False if the cache has no sound one."""
    try:
        finder = LungFinder.from_weights(size, read_weights(segmenter_file(cache, key)))
    except (ChestlabError, OSError):
        return False
    save_weights(weights, finder)
    return True


def keep(cache: Path, key: str, weights: Path) -> None:
    """Copy a step's `weights` to the cache. The run has its own copy, so a full cache is no fault."""
    with suppress(OSError):
        write_file(segmenter_file(cache, key), weights.read_bytes())
