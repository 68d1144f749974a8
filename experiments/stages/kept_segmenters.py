"""Caching segmenters that were trained on a separate set of masks, so that later runs need not train them again."""

from contextlib import suppress
from pathlib import Path

from chestlab.datamodules.cache.space import segmenter_file
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.transfer import read_weights, save_weights
from chestlab.storage import write_file


def take_kept(cache: Path, key: str, size: int, weights: Path) -> bool:
    """Copy a cached segmenter into a run.

    Args:
        cache: The cache folder.
        key: The key of the step that would train the segmenter.
        size: The segmenter's input size.
        weights: The file to write.

    Returns:
        Whether the cache had an intact segmenter for this key.
    """
    try:
        finder = LungFinder.from_weights(size, read_weights(segmenter_file(cache, key)))
    except (ChestlabError, OSError):
        return False
    save_weights(weights, finder)
    return True


def keep(cache: Path, key: str, weights: Path) -> None:
    """Copy the file `weights` into `cache` under `key`. A failure is ignored, because the run has its own copy."""
    with suppress(OSError):
        write_file(segmenter_file(cache, key), weights.read_bytes())
