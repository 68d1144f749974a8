"""The segmenter of an earlier run, without the rest of its model."""

from pathlib import Path

from chestlab.errors import ChestlabError
from chestlab.experiments.config.backbone_card import read_backbone_card
from chestlab.experiments.model.card import find_card, holds_segmenter, read_card
from chestlab.experiments.model.segmenter import SegmenterModel
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.transfer import read_weights


def stored_finder(run: Path) -> LungFinder:
    """Load the segmenter of the finished `run`. For an ensemble it is that of the first member.

    Raises:
        ChestlabError: If the run has no model, or was trained without `--lungs`.
    """
    if holds_segmenter(run):
        return SegmenterModel.load(run).finder
    folder = find_card(run).parent
    if backbone := read_backbone_card(folder):
        size, prefix = backbone.segmenter_size, "finder."
    else:
        size, prefix = next((view.segmenter for view in read_card(folder).lungs), None), "views.0.finder."
    if size is None:
        raise ChestlabError(f"{run} was trained without --lungs, so it has no segmenter.")
    return LungFinder.from_weights(size, read_weights(folder / WEIGHTS), prefix)
