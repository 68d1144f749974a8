import numpy as np
import pandas as pd
import pytest

from chestlab.datamodules.attributes import subgroups
from chestlab.datamodules.splits.assigning import assign_by_name


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["F", "M", ""], ["F", "M", "unknown"]),
        (["0", "1", "2", "10"], ["0", "1", "2", "10"]),
        ([*map(str, range(20, 80)), "411", "", "90+"], ["under 40", "40 to under 60", "60 or more", "unknown"]),
        (
            [f"{tenth / 10:.1f}".replace(".", ",") for tenth in range(5, 26)],
            ["under 1", "1 to under 1.5", "1.5 to under 2", "2 or more"],
        ),
    ],
)
def test_numbers_come_in_round_bands_and_codes_by_name(cells, names):
    assert list(subgroups(pd.Series(cells)).categories) == names


@pytest.mark.parametrize("seed", range(5))
def test_each_site_has_its_share_of_each_class_in_every_part(seed):
    random = np.random.default_rng(seed)
    sites = pd.Series(np.repeat(["large", "middle", "small"], [500, 120, 20]))
    units, labels = pd.Series([random.bytes(6).hex() for _ in sites]), pd.Series(["a", "b"] * 320)
    shares = pd.crosstab(
        [sites, labels], assign_by_name(units, labels, [0.6, 0.2, 0.2], random, sites), normalize="index"
    )
    assert shares[2].between(0.15, 0.25).all()
