import numpy as np
import pandas as pd
import pytest

from chestlab.experiments.training.probe import probe_scores


@pytest.mark.parametrize(("sign_at_new_site", "across"), [(1, 1), (-1, 0)])
def test_the_probe_tells_features_that_carry_to_a_new_site_from_those_that_only_work_there(sign_at_new_site, across):
    is_new, is_ill = np.arange(60) >= 30, np.arange(60) % 2 == 1
    rows = pd.DataFrame(
        {"source": is_new, "held_out": is_new, "label": np.where(is_ill, "ill", "healthy"), "group": np.arange(60)}
    )
    features = (is_ill * np.where(is_new, sign_at_new_site, 1))[:, None] + np.random.default_rng(0).normal(
        0, 0.1, (60, 1)
    )
    assert probe_scores(features, rows) == {"across_sites": across, "within_site": 1}
