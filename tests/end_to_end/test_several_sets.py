"""Several sets as one, through the commands."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import chestlab
from chestlab.datamodules.snapshot import Snapshot
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.run.lungs_choice import settle_lungs
from tests.support import running
from tests.support.chests import write_xrays
from tests.support.running import read_json, smoke, succeed


def test_robust_does_not_count_on_masks_that_all_lie_at_one_site_that_is_left_out(tmp_path):
    first, second = (write_xrays(tmp_path / name, 2, 10 * n) for n, name in enumerate("ab"))
    bare = write_xrays(tmp_path / "c", 2, 20, masks=False)
    for sets, leave_out, lungs in [
        ([first, bare], None, "mask"),
        ([first, bare], "site", "off"),
        ([first, second], "set", "mask"),
    ]:
        config = load_config("robust", {"data": {"path": sets}, "leave_out": leave_out})
        assert settle_lungs(config, Snapshot()).lungs == lungs


@pytest.mark.slow
def test_each_set_is_left_out_in_turn_even_one_with_a_single_class(tmp_path):
    sets = [write_xrays(tmp_path / name, 8, 100 * n, masks=False) for n, name in enumerate(["east", "west", "ward"])]
    shutil.rmtree(sets[2] / "normal")
    (sets[1] / "effusion").rename(sets[1] / "fluid")
    run, more = tmp_path / "run", [word for one in sets[1:] for word in ("--data", one)]
    options = [*more, "--map", "fluid=effusion", "--leave-out", "site", "--balance_sites"]
    printed = succeed(*smoke("probe", sets[0], run, *options))
    assert ["ward", "8", "0", "8"] in [line.split() for line in printed[: printed.index("Stage")].splitlines()]
    predictions = pd.read_csv(run / "predictions.csv")
    assert predictions["site"].value_counts().to_dict() == {"east": 16, "west": 16, "ward": 8}
    assert all(Path(path).is_file() for path in predictions["path"])
    assert read_json(run / "metrics.json")["classes"] == ["effusion", "normal"]

    assert "Stage features\n" not in succeed("run", run / "config.yaml", "--out", run)
    assert "inside the data" in running.chestlab(*smoke("probe", sets[0], sets[2] / "run", *options)).err

    others = [write_xrays(tmp_path / name, 3, 1000 * n, masks=False) for n, name in enumerate(["north", "south"], 1)]
    mapping = {"normal": "normal", "*": "effusion"}
    scored = chestlab.evaluate(run, [*others, sets[1]], out=tmp_path / "scored", mapping=mapping).results
    assert (list(scored.by["site"]), scored.left_out_as_trained_on) == (["north", "south"], 16)
