"""The segmenter of an earlier run, without the rest of its model."""

from pathlib import Path

from chestlab.errors import ChestlabError
from chestlab.experiments.model.card import find_card, holds_segmenter, read_card
from chestlab.experiments.model.segmenter import SegmenterModel
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.transfer import read_weights


def stored_finder(run: Path) -> LungFinder:
    """Of an ensemble, the first member's."""
    if holds_segmenter(run):
        return SegmenterModel.load(run).finder
    folder = find_card(run).parent
    if not (views := read_card(folder).lungs):
        raise ChestlabError(f"{run} was trained without --lungs, so it has no segmenter.")
    return LungFinder.from_weights(views[0].segmenter, read_weights(folder / WEIGHTS), "views.0.finder.")
