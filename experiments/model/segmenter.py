"""The stored model of a run that trains only a lung segmenter."""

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
    """The contents of model.json for a lung segmenter."""

    format: int = FORMAT
    recipe: str
    segmenter: SegmenterSize
    preprocessing: Preprocessing
    synthetic: bool


class SegmenterModel(nn.Module):
    """A lung segmenter as a stored model, made of its `card` and its network `finder`.

    `forward` maps images (B, 1, size, size) in [0, 1] to each pixel's probability of being lung, and to whether each
    mask is implausible.
    """

    output_names = ["lungs", "unfamiliar"]

    def __init__(self, card: SegmenterCard, finder: LungFinder) -> None:
        super().__init__()
        self.card, self.finder = card, finder
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        log_odds, is_implausible = find_lungs(self.finder, images)
        return log_odds.sigmoid(), is_implausible

    def save(self, folder: Path) -> None:
        """Write the weights and model.json into `folder`."""
        save_weights(folder / WEIGHTS, self)
        write_json(folder / CARD, self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load the segmenter in `path`, which is a run folder or a `model` folder.

        Raises:
            ChestlabError: If there is no model, or it is damaged.
        """
        file = find_card(path)
        card = validate(SegmenterCard, current_card(read_versioned_json(file)), CARD)
        return cls(card, LungFinder.from_weights(card.segmenter, read_weights(file.with_name(WEIGHTS)), "finder."))


def mask_at(log_odds: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return a boolean mask of `size` (width, height).

    `log_odds` are resized before thresholding, for a smooth edge.
    """
    return np.asarray(Image.fromarray(log_odds).resize((size[0], size[1]), Image.Resampling.BILINEAR)) > 0


def find_lungs(finder: LungFinder, images: Tensor) -> tuple[Tensor, Tensor]:
    """Run `finder` on `images`. Return the log odds (B, 1, size, size), and whether each mask is implausible (B,)."""
    log_odds = finder(images)
    return log_odds, finder.is_implausible(log_odds)
