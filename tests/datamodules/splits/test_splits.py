import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from chestlab.datamodules import Preprocessing, SplitSettings
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.splits.assigning import assign_by_name, assign_shuffled
from chestlab.datamodules.splits.splitting import make_split
from chestlab.errors import ChestlabError
from chestlab.storage import fingerprint
from tests.support.files import picture, write_pictures


def load(path):
    return load_images(find_samples(path), Preprocessing(image_size=32))


def sides(split, by):
    rows = split.images.rows
    return rows[rows["split"] != "unused"].groupby(by)["split"].nunique()


def placed(names, labels, seed, shares=(0.6, 0.2, 0.2)):
    return assign_by_name(pd.Series(names), pd.Series(labels), list(shares), np.random.default_rng(seed))


@pytest.mark.parametrize("method", [assign_shuffled, assign_by_name])
@given(st.lists(st.integers(1, 30), min_size=6, max_size=40), st.integers(0, 100))
def test_units_stay_whole_and_every_part_gets_every_class(method, sizes, seed):
    units = pd.Series(np.repeat(np.arange(len(sizes)), sizes))
    parts = pd.Series(method(units.astype(str), units % 2, [0.6, 0.2, 0.2], np.random.default_rng(seed)))
    assert parts.groupby(units).nunique().max() == 1
    assert parts.groupby(units % 2).nunique().tolist() == [3, 3]


@given(st.integers(60, 300), st.integers(1, 300), st.integers(0, 1000), st.booleans())
def test_a_group_keeps_its_side_as_the_set_grows_in_any_order(per_class, added, seed, numbered):
    numbers = np.arange(2 * per_class + added)
    names = np.array([f"p{number}" if numbered else f"img-{fingerprint(int(number))}" for number in numbers])
    before = placed(names[: 2 * per_class], numbers[: 2 * per_class] % 2, seed)
    order = np.random.default_rng(seed).permutation(numbers)
    after = placed(names[order], order % 2, seed)[np.argsort(order)]
    assert after[: 2 * per_class].tolist() == before.tolist()


@given(st.integers(10, 60), st.integers(0, 1000))
def test_in_a_small_set_that_grows_by_a_fifth_no_training_group_becomes_a_test_group(per_class, seed):
    names = [f"img-{fingerprint(number)}" for number in range(per_class + per_class // 5)]
    before, after = (placed(part, ["a"] * len(part), seed) for part in (names[:per_class], names))
    assert not ((before == 0) & (after[:per_class] == 2)).any()


@given(st.integers(5, 200), st.integers(0, 1000))
def test_numbered_patients_fall_close_to_the_shares(count, seed):
    sizes = np.bincount(placed([f"case {number}" for number in range(count)], ["a"] * count, seed))
    np.testing.assert_allclose(sizes, np.array([0.6, 0.2, 0.2]) * count, atol=3)


def test_a_class_that_only_occurs_beside_others_still_reaches_every_part():
    names = [f"p{number // 2}" for number in range(60)]
    labels = ["rare" if number < 6 and number % 2 else "common" for number in range(60)]
    assert all(pd.crosstab(placed(names, labels, seed), np.array(labels)).to_numpy().all() for seed in range(10))


@pytest.mark.parametrize("settings", [{}, {"folds": 5}, {"nested": True}])
def test_adding_20_images_to_160_moves_none(tmp_path, settings):
    def sides_by_path():
        return make_split(load(tmp_path), SplitSettings(**settings), 0).images.rows.set_index("path")["split"]

    write_pictures(tmp_path, [f"{'ab'[i % 2]}/{i + 20}.png" for i in range(160)])
    before = sides_by_path()
    write_pictures(tmp_path, [f"{'ab'[i % 2]}/{i}.png" for i in range(20)], first_seed=500)
    assert sides_by_path()[before.index].tolist() == before.tolist()


def test_a_tiny_given_validation_set_is_pointed_out(tmp_path):
    counts = {"train": 4, "val": 1, "test": 2}
    write_pictures(tmp_path, [f"{part}/{c}/{i}.png" for part, n in counts.items() for c in "ab" for i in range(n)])
    assert "validation set is tiny, with 1 images" in " ".join(make_split(load(tmp_path), SplitSettings(), 0).notices)


def test_patients_stay_on_one_side_by_default_and_not_in_a_random_split(ct):
    images = load(ct)
    grouped, random = (make_split(images, SplitSettings(kind=kind), 0) for kind in ("grouped", "random"))
    assert (grouped.kept_together, sides(grouped, "patient").max()) == ("patients", 1)
    patients = grouped.images.rows.groupby(["label", "split"])["patient"].nunique()["covid"].to_dict()
    assert patients == pytest.approx({"train": 9, "val": 3, "test": 3}, abs=1)
    assert (random.kept_together, sides(random, "patient").max() > 1) == ("nothing", True)
    assert "papers' protocol" in random.description
    with pytest.raises(ChestlabError, match="more than one split"):
        replace(random, kept_together="patients")


def test_the_seed_decides_the_split(ct):
    images = load(ct)
    first, again, other = (make_split(images, SplitSettings(), seed).images.fingerprint("split") for seed in (0, 0, 1))
    assert first == again != other
    assert make_split(images, SplitSettings(seed=0), 1).images.fingerprint("split") == first


def test_altered_copies_stay_with_their_original_even_under_another_label(tmp_path):
    write_pictures(tmp_path, [f"{'ab'[i % 2]}/{i}.png" for i in range(40)])
    original = Image.open(tmp_path / "a/0.png")
    original.resize((200, 150)).save(tmp_path / "a/copy-large.png")
    original.save(tmp_path / "b/copy.jpg", quality=50)
    ImageEnhance.Brightness(original).enhance(1.25).save(tmp_path / "a/copy-bright.png")
    split = make_split(load(tmp_path), SplitSettings(), 0)
    rows = split.images.rows
    assert split.kept_together == "duplicates only"
    assert rows[rows["path"].str.contains("copy|a/0")]["group"].nunique() == 1
    assert rows["group"].nunique() == 40


def test_numbered_slices_are_cut_where_the_patient_changes(tmp_path):
    lengths, patients = [31, 44, 38, 52, 35, 40], {}
    for label, prefix in [("COVID", "Covid"), ("non-COVID", "Non-Covid")]:
        (tmp_path / label).mkdir()
        for number, patient in enumerate(np.repeat(np.arange(6), lengths) + 10 * len(label), 1):
            mixed = 0.55 * picture(patient) + 0.45 * picture(1000 * len(label) + number)
            Image.fromarray(mixed.astype(np.uint8)).save(tmp_path / label / f"{prefix} ({number}).png")
            patients[f"{label}/{prefix} ({number}).png"] = patient
    split = make_split(load(tmp_path), SplitSettings(), 0)
    assert split.kept_together == "inferred patients"
    assert sides(split, split.images.rows["path"].map(patients)).max() == 1


def test_a_leaking_given_split_keeps_its_test_set_and_loses_the_training_copies(tmp_path):
    names = [f"{part}/{label}/{part}{label}{i}/1.png" for part in ("train", "test") for label in "ab" for i in range(6)]
    write_pictures(tmp_path, [*names, "train/a/testa0/2.png"])
    shutil.copy(tmp_path / "test/b/testb1/1.png", tmp_path / "train/a/traina1/copy.png")
    split = make_split(load(tmp_path), SplitSettings(), 0)
    assert split.part("test").rows["path"].tolist() == names[12:]
    unused = ["train/a/testa0/2.png", "train/a/traina1/1.png", "train/a/traina1/copy.png"]
    assert split.part("unused").rows["path"].tolist() == unused
    assert "The given split leaks" in " ".join(split.notices)
    assert split.part("val").rows["path"].str.startswith("train").all()


def test_a_fixed_draw_has_its_exact_sizes(xray):
    split = make_split(load(xray), SplitSettings(draw={"train": 10, "test": 4}), 0)
    counts = pd.crosstab(split.images.rows["label"], split.images.rows["split"])
    assert counts.drop_duplicates().to_dict("records") == [{"train": 8, "val": 2, "test": 4, "unused": 6}]
    with pytest.raises(ChestlabError, match="needs 600 images per class"):
        make_split(load(xray), SplitSettings(draw={"train": 500, "test": 100}), 0)


def test_folds_test_every_image_once(ct):
    images = load(ct)
    tested = [make_split(images, SplitSettings(folds=4, fold=fold), 0).part("test").rows["id"] for fold in range(4)]
    assert sorted(pd.concat(tested)) == sorted(images.rows["id"])


def test_three_folds_are_the_same_in_a_study_as_in_a_run_and_train_on_over_half(ct):
    alone, member = (make_split(load(ct), SplitSettings(folds=3, member=one), 0) for one in (False, True))
    assert alone.images.rows["split"].tolist() == member.images.rows["split"].tolist()
    assert len(alone.part("train")) > len(alone.images) / 2


def test_too_few_patients_are_refused(tmp_path):
    write_pictures(tmp_path, [f"{label}/{label}{i % 2}/{i}.png" for label in "ab" for i in range(8)])
    with pytest.raises(ChestlabError, match="8 images form only 2 independent groups"):
        make_split(load(tmp_path), SplitSettings(), 0)


@pytest.mark.parametrize("settings", [{}, {"folds": 3, "fold": 2}, {"kind": "random"}])
@pytest.mark.parametrize("seed", range(3))
def test_a_nested_split_leaves_out_exactly_the_real_test_set(ct, settings, seed):
    images = load(ct)
    real = make_split(images, SplitSettings(kind=settings.get("kind", "grouped")), seed)
    nested = make_split(images, SplitSettings(nested=True, **settings), seed)
    assert nested.part("unused").rows["id"].tolist() == real.part("test").rows["id"].tolist()
    assert "without the real test set" in nested.description


def test_a_nested_split_leaves_out_a_given_test_set(tmp_path):
    names = [f"{part}/{label}/{part}{label}{i}/1.png" for part in ("train", "test") for label in "ab" for i in range(6)]
    split = make_split(load(write_pictures(tmp_path, names)), SplitSettings(nested=True), 0)
    assert split.part("unused").rows["path"].tolist() == names[12:]


def test_a_nested_split_divides_what_a_draw_trains_and_validates_on(ct):
    draw = {"train": 20, "test": 6}
    real, nested = (make_split(load(ct), SplitSettings(kind="random", draw=draw, nested=one), 0) for one in (0, 1))
    assert set(nested.part("train", "val", "test").rows["id"]) == set(real.part("train", "val").rows["id"])
