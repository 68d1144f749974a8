import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chestlab.experiments.model.opacity import lung_opacity, opacity_limits
from chestlab.experiments.model.targets.findings import Findings
from chestlab.lightning_modules.class_tree import build_tree
from tests.support.chests import draw_xray

LUNGS = draw_xray(0, shape=(128, 128))[1]
DOWN, ACROSS = np.indices(LUNGS.shape)


def opacity(pixels, lungs=LUNGS):
    return lung_opacity(*(torch.tensor(one).float()[None, None] for one in (pixels, lungs))).item()


@pytest.mark.parametrize(
    "region", [ACROSS < 64, ACROSS > 64, (ACROSS < 64) & (DOWN > 60), (ACROSS > 64) & (DOWN < 68), DOWN > 60]
)
def test_a_zone_as_dense_as_the_heart_scores_about_zero_wherever_it_lies(region):
    assert opacity(np.where(LUNGS, 0.2, 0.7)) < -1
    assert opacity(np.where(LUNGS & ~region, 0.2, 0.7)) == pytest.approx(0, abs=0.3)


@given(st.floats(0.3, 0.8), st.floats(0, 0.2))
def test_brightness_and_contrast_do_not_count(contrast, brightness):
    pixels = draw_xray(0, shape=(128, 128))[0] / 255
    assert opacity(brightness + contrast * pixels) == pytest.approx(opacity(pixels), abs=1e-3)


def test_an_image_without_lungs_has_a_finite_opacity():
    assert np.isfinite(opacity(np.zeros(LUNGS.shape), np.zeros(LUNGS.shape)))


def test_each_class_has_its_own_limit_and_none_marks_lungs_that_hold_air():
    values = np.concatenate([np.linspace(-2, -1, 200), np.linspace(-1, 1, 200)])
    assert opacity_limits(values, np.repeat([0, 1], 200), 3) == pytest.approx([-0.25, 0.98, -0.25])


def test_only_an_image_known_to_have_no_finding_counts_as_without():
    target = Findings(["a", "b"], build_tree(None, ["a", "b"]), None)
    assert target.kind_of(torch.tensor([[0, 0], [0, 1], [-1, 0]])).tolist() == [0, 1, 1]
