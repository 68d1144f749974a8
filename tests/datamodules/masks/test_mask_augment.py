import numpy as np
import torch

from chestlab.datamodules.masks.augment import vary, with_opaque_lungs
from tests.support.chests import draw_xray

LUNGS = draw_xray(0, shape=(64, 64))[1]
FILM = np.where(LUNGS, 60, 180)
IMAGES, MASKS = (torch.tensor(one, dtype=torch.float32).expand(200, 1, 64, 64) for one in (FILM / 255, LUNGS))


def test_whole_lungs_and_their_lower_parts_become_opaque_on_either_side():
    torch.manual_seed(0)
    is_opaque = (with_opaque_lungs(IMAGES, MASKS) - IMAGES)[:, 0].numpy() > 0.12
    down, across = np.indices(LUNGS.shape)
    left, right, upper_left, lower_left = (
        is_opaque[:, LUNGS & part].mean(axis=1)
        for part in (across < 32, across >= 32, (across < 32) & (down < 22), (across < 32) & (down > 42))
    )
    assert np.mean((left > 0.9) & (right < 0.1)) > 0.1
    assert np.mean((right > 0.9) & (left < 0.1)) > 0.1
    assert np.mean((left > 0.9) & (right > 0.9)) > 0.03
    assert np.mean((lower_left > 0.9) & (upper_left < 0.1)) > 0.05


def test_an_opaque_lung_stays_in_the_mask():
    torch.manual_seed(0)
    masks = vary(IMAGES, MASKS, is_ct=False)[1]
    assert min(half.mean(dim=(1, 2, 3)).min() for half in masks.chunk(2, dim=3)) > 0.08
