"""The `model/` folder of a run that trains a segmenter alone."""

from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from torch import Tensor, nn

from chestlab.datamodules.readers import Preprocessing
from chestlab.experiments.model.card import CARD, SegmenterSize, find_card
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.experiments.store.migrations import current_card
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.transfer import read_weights, save_weights
from chestlab.settings import Settings
from chestlab.storage import FORMAT, read_versioned_json, write_json
from chestlab.validation import validate


class SegmenterCard(Settings):
    format: int = FORMAT
    recipe: str
    segmenter: SegmenterSize
    preprocessing: Preprocessing
    synthetic: bool


class SegmenterModel(nn.Module):
    """Images (B, 1, size, size) in [0, 1] -> each pixel's probability of lung, and whether each mask is implausible."""

    output_names = ["lungs", "unfamiliar"]

    def __init__(self, card: SegmenterCard, finder: LungFinder) -> None:
        super().__init__()
        self.card, self.finder = card, finder
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        log_odds, is_implausible = find_lungs(self.finder, images)
        return log_odds.sigmoid(), is_implausible

    def save(self, folder: Path) -> None:
        save_weights(folder / WEIGHTS, self)
        write_json(folder / CARD, self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        file = find_card(path)
        card = validate(SegmenterCard, current_card(read_versioned_json(file)), CARD)
        return cls(card, LungFinder.from_weights(card.segmenter, read_weights(file.with_name(WEIGHTS)), "finder."))


def mask_at(log_odds: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """bool, for `size` as width and height. The log odds are enlarged and not the mask, which keeps it smooth."""
    return np.asarray(Image.fromarray(log_odds).resize((size[0], size[1]), Image.Resampling.BILINEAR)) > 0


def find_lungs(finder: LungFinder, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log odds of lung (B, 1, size, size), and whether each mask is implausible (B,)."""
    log_odds = finder(images)
    return log_odds, finder.is_implausible(log_odds)
