import pytest
from optuna.distributions import FloatDistribution, IntDistribution

from chestlab.errors import ChestlabError
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.nesting import nest
from chestlab.experiments.tuning.search import load_search


def load(recipe="probe", space=None, **settings):
    return load_search(recipe, nest(settings) | {"tune": {"space": space}})


@pytest.mark.parametrize("recipe", sorted({*shipped("recipe")} - {"lungs", "pretrain"}))
def test_each_recipe_of_a_classifier_has_a_space_that_fits_it(recipe):
    search = load(recipe)
    assert len(search.space) >= 3
    assert None not in search.default_values.values()


def test_the_built_in_space_follows_the_users_recipe_and_options(tmp_path):
    (tmp_path / "ours.yaml").write_text("extends: tsrnet\nstages: {head: null}")
    search = load(str(tmp_path / "ours.yaml"), **{"stages.finetune.optimizer.lr": 1e-3})
    assert list(search.space) == ["stages.finetune.augment.min_crop_area"]
    assert "stages.head.number_alpha" in load("robust", **{"data.target": "number"}).space


def test_the_setting_and_not_the_spelling_of_a_range_makes_it_whole():
    space = {"stages.head.copies": {"min": 0, "max": 3}, "stages.head.augment.blur": {"min": 0, "max": 1}}
    distributions = [one.distribution for one in load(space=space).space.values()]
    assert distributions == [IntDistribution(0, 3), FloatDistribution(0, 1)]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "is empty"),
        ({"seed": [0, 1]}, "seed cannot be searched"),
        ({"split.test": [0.1, 0.3]}, "split.test cannot be searched"),
        ({"data": [{"classes": ["a", "b"]}]}, "data cannot be searched"),
        ({"stages.head.alhpa": [1]}, "Did you mean 'alpha'"),
        ({"stages.head.alpha": [1, -1]}, "the value -1"),
        ({"stages.head.alpha": 3}, "stages.head.alpha has neither"),
        ({"stages": {"head": {"alpha": [1, 2]}}}, "each dotted key"),
        ({"stages.head.alpha": {"min": 2, "max": 1}}, "min must be below max"),
        ({"stages.head.copies": {"min": 0, "max": 2, "log": True}}, "above 0"),
        ({"stages.head.alpha": {"min": 1, "max": float("inf")}}, "no infinite number"),
    ],
)
def test_a_faulty_space_is_refused_before_any_data_is_read(space, message):
    with pytest.raises(ChestlabError, match=message):
        load(space=space)


def test_a_recipe_without_a_classifier_and_a_split_of_ones_own_are_refused():
    with pytest.raises(ChestlabError, match="segmenter alone"):
        load("lungs")
    with pytest.raises(ChestlabError, match=r"takes no split\.nested"):
        load(**{"split.nested": True})
