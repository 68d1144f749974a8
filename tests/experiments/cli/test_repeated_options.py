import shlex

import pytest
import yaml

from chestlab.errors import ChestlabError
from chestlab.experiments import api
from chestlab.experiments.config.options import parse_options
from tests.support.running import chestlab, succeed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run probe --mask-data a --mask-data b", "--mask-data is given twice, as a and as b"),
        ("run probe --mask-data=a --seed 1 --mask-data b", "--mask-data is given twice"),
        ("run probe --data a --data.path b", "data.path is given twice, as a and as b"),
        ("run probe --hardware '{devices: 2}' --devices 1", "hardware.devices is given twice"),
        ("run probe --balance false --balance", "--balance is given twice"),
        ("run probe --network.backbones a --network.backbones b", "--network.backbones is given twice"),
        ("run tsrnet --stages.head null --stages.head.hidden 3", "stages.head is given twice, as null"),
        ("run probe --data.classes a --data.classes null", "--data.classes is given twice"),
        ("study split --seed 1 --study.seeds 2,3", "--seed and --study.seeds"),
        ("audit a --against b --against c", "--against is given twice"),
        ("audit a --data.columns.label x --data.columns.label y", "--data.columns.label is given twice"),
        ("evaluate r --data a --out o --out p", "--out is given twice"),
        ("adapt r --data a --out o --map Flu=ill --map flu=well", "--map gives 'flu' two meanings"),
        ("predict r a --out a.csv --out b.csv", "--out is given twice"),
        ("export r --out m.onnx --rule threshold --rule most_probable", "--rule is given twice"),
        ("doctor --devices 1 --hardware.devices 2", "hardware.devices is given twice"),
    ],
)
def test_two_values_for_one_option_are_refused(command, message):
    outcome = chestlab(*shlex.split(command))
    assert outcome.code == 1
    assert message in outcome.err


def test_lists_are_combined_and_an_equal_value_is_harmless():
    words = """run probe --print-config --seed 3 --seed 3 --data a --data.path a --data.classes a,b --data.classes [c,a]
        --data.where.view PA --data.where.view AP --wandb.tags x --wandb.tags y
        --split.draw '{train: 50}' --split.draw.test 10"""
    config = yaml.safe_load(succeed(*shlex.split(words)))
    assert (config["seed"], config["wandb"]["tags"]) == (3, ["x", "y"])
    assert (config["data"]["classes"], config["data"]["where"]) == (["a", "b", "c"], {"view": "PA,AP"})
    assert config["split"]["draw"] == {"train": 50, "test": 10}
    assert parse_options(["--study.seeds", "0,1", "--study.seeds", "1"]) == {"study.seeds": ["0", "1"]}


def test_sets_and_maps_add_up(tmp_path):
    words = ["--data", tmp_path / "a,b", "--data", tmp_path / "c", "--map", "1.5=x", "--map", "*="]
    data = yaml.safe_load(succeed("run", "probe", "--print-config", *words))["data"]
    assert (data["path"], data["map"]) == ([str(tmp_path / "a,b"), str(tmp_path / "c")], {"1.5": ["x"], "*": []})
    assert parse_options(["--data.unlabeled", "a,b", "--data.unlabeled", "c"]) == {"data.unlabeled": ["a,b", "c"]}


def test_a_key_is_given_once_in_a_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: probe\ndata: {path: a}\ndata: {image_size: 64}")
    assert "line 3: 'data' appears twice" in chestlab("run", tmp_path / "mine.yaml").err


def test_a_keyword_and_a_setting_may_not_disagree_in_python():
    with pytest.raises(ChestlabError, match="seed is given twice, as 1 and as 2"):
        api.run("probe", seed=1, settings={"seed": 2})
