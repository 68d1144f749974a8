"""Several sets as one."""

import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from chestlab.datamodules.audit.checks import audit_images
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.label_kinds import ClassLabels
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.loading.balance import BalancedSampler, equalising_weights
from chestlab.datamodules.masks.finding import find_masks
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.sets import describe_sets, find_sets, find_sets_to_audit, find_sets_to_train_on, places_of
from chestlab.datamodules.site_classes import site_gives_away
from chestlab.datamodules.splits.settings import SplitSettings
from chestlab.datamodules.splits.splitting import make_split
from chestlab.errors import ChestlabError
from chestlab.ownership import check_outside_data
from chestlab.storage import fingerprint

SMALL = Preprocessing(image_size=32)


def draw(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(int(fingerprint(file.parts[-3:]), 16))
    Image.fromarray(random.integers(0, 255, (12, 12), np.uint8)).resize((48, 48), Image.Resampling.BICUBIC).save(file)


def manifest(folder, labels, **columns):
    """Patients count from 1, unless `columns` has others."""
    paths = [f"images/{'abcdefghij'[n // 10]}{'klmnopqrst'[n % 10]}.png" for n in range(len(labels))]
    for path in paths:
        draw(folder / path)
    table = {"path": paths, "label": labels, "patient": range(1, len(labels) + 1)} | columns
    pd.DataFrame(table).to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def sets_file(folder, **sets):
    (folder / "sets.yaml").write_text(yaml.safe_dump({"sets": sets}, sort_keys=False))
    return folder / "sets.yaml"


@pytest.fixture
def two(tmp_path):
    return [manifest(tmp_path / name, ["normal", "covid"] * 10) for name in ("east", "west")]


def test_a_set_is_a_site_unless_it_has_its_own_and_paths_lead_to_the_files(tmp_path, two):
    manifest(tmp_path / "both", ["a", "b", "a"], hospital=["north", "south", ""])
    own = {"path": "both/labels.csv", "map": {"a": "Normal", "b": "COVID-19"}}
    table = find_sets(sets_file(tmp_path, first="east/labels.csv", second=own))
    assert {one.source for one in table.samples} == {"first", "north", "south", "second"}
    assert {one.label for one in table.samples} == {"normal", "covid"}
    assert table.samples[0].path == "east/images/ak.png"
    assert find_sets(two).samples[-1].path == str(tmp_path / "west/images/bt.png")


def test_sets_are_named_by_what_tells_them_apart(tmp_path):
    paths = ["a/metadata.csv", "b/ward.csv", "c/ward.csv", "d/images.csv", "d/labels.csv"]
    names = list(describe_sets([tmp_path / path for path in paths]))
    assert names == ["a", "b-ward", "c-ward", "d-images", "d-labels"]


@pytest.mark.parametrize(("patient_ids", "patients"), [("auto", 40), ("shared", 20)])
def test_patient_ids_belong_to_their_set_unless_the_user_says_otherwise(two, patient_ids, patients):
    images = load_images(find_sets(two, Selection(patient_ids=patient_ids)), SMALL)
    assert make_split(images, SplitSettings(), 0).images.rows["group"].nunique() == patients


def test_sets_that_are_cut_from_one_manifest_keep_its_patients(tmp_path):
    manifest(tmp_path / "x", ["normal", "covid"] * 2, view=["PA", "PA", "AP", "AP"], patient=[1, 2, 1, 2])
    file = sets_file(tmp_path, **{view: {"path": "x/labels.csv", "where": {"view": view}} for view in ("PA", "AP")})
    assert load_images(find_sets(file), SMALL).rows["patient"].nunique() == 2
    with pytest.raises(ChestlabError, match="both list"):
        find_sets(sets_file(tmp_path, a="x/labels.csv", b="x/labels.csv"))


def test_ids_that_are_too_alike_for_chance_are_a_concern(tmp_path, two):
    assert not any("ids in common" in notice for notice in find_sets(two).notices)
    ids = [f"MRN{n * 7919}" for n in range(1, 21)]
    sets = [manifest(tmp_path / name, ["normal", "covid"] * 10, patient=ids) for name in "ab"]
    assert any("20 patient ids in common" in notice for notice in find_sets(sets).notices)


def test_no_duplicate_of_a_site_that_is_left_out_is_trained_on_and_the_audit_counts_them(tmp_path, two):
    for name in ("ak.png", "al.png"):
        shutil.copy(tmp_path / "east/images" / name, tmp_path / "west/images" / name)
    rows = make_split(load_images(find_sets(two), SMALL), SplitSettings(leave_out="site"), 0).images.rows
    assert [path[-18:] for path in rows["path"][rows["split"] == "unused"]] == [
        "west/images/ak.png",
        "west/images/al.png",
    ]

    draw(tmp_path / "loose/other.png")
    shutil.copy(tmp_path / "west/images/bt.png", tmp_path / "loose/copy.png")
    audit = audit_images(load_images(find_sets_to_audit([*two, tmp_path / "loose"], Selection()), SMALL)).content
    shared = [(one["sets"], one["duplicates"]) for one in audit["shared_between_sets"]]
    assert shared == [(["east", "west"], [2, 2]), (["west", "loose"], [1, 1])]
    assert not audit["conflicting_labels"]


def test_what_a_set_does_not_label_is_unknown(tmp_path):
    first = manifest(tmp_path / "a", ["Mass|Edema", "No Finding", "Mass", "Edema|Mass"])
    second = manifest(tmp_path / "b", ["normal", "MASS", "tuberculosis"])
    table = find_sets([first, second])
    assert table.findings == ["Edema", "Mass", "tuberculosis"]
    labels = [one.label for one in table.samples]
    assert labels[:2] == ["Edema|Mass|tuberculosis?", "tuberculosis?"]
    assert labels[4:] == ["Edema?", "Mass|Edema?", "tuberculosis|Edema?"]
    assert find_sets([first, second], Selection(classes=["Mass", "Edema"])).samples[-1].label == "Edema?"

    as_classes = Selection(map={"No Finding": "healthy", "normal": "healthy", "*": "ill"})
    labels = [one.label for one in find_sets([first, second], as_classes).samples]
    assert labels == ["ill", "healthy", "ill", "ill", "healthy", "ill", "ill"]
    with pytest.raises(ChestlabError, match="do not say which findings"):
        find_sets([first, manifest(tmp_path / "c", ["ill", "healthy"])])


def test_a_finding_that_only_the_site_left_out_labels_is_a_concern(tmp_path, two):
    table = find_sets([two[0], manifest(tmp_path / "nih", ["Mass|covid", "No Finding", "Mass", "covid"] * 3)])
    split = make_split(load_images(table, SMALL), SplitSettings(leave_out="site", fold=1, member=True), 0)
    assert any("no training image is known to have Mass" in notice for notice in split.notices)


def test_sets_with_one_finding_between_them_can_be_scored_but_not_trained_on(two):
    assert find_sets(two, Selection(findings=True)).findings == ["covid"]
    with pytest.raises(ChestlabError, match="Only one finding"):
        find_sets_to_train_on(two, Selection(findings=True))


@pytest.mark.parametrize("theirs", [["covid", "non_covid"], ["covid", "healthy"]])
def test_classes_that_may_be_the_same_are_refused_until_the_user_decides(tmp_path, two, theirs):
    sets = [two[0], manifest(tmp_path / "other", theirs)]
    with pytest.raises(ChestlabError, match="may be the same kind of image"):
        find_sets_to_train_on(sets, Selection())
    for selection, count in [(Selection(map={theirs[1]: "normal"}), 2), (Selection(classes=[*theirs, "normal"]), 3)]:
        assert len({one.label for one in find_sets_to_train_on(sets, selection).samples}) == count


def test_a_misspelt_map_is_refused_and_labels_outside_a_whole_map_are_left_out(tmp_path, two):
    with pytest.raises(ChestlabError, match="Did you mean 'normal'"):
        find_sets(two, Selection(map={"nromal": "healthy"}))
    manifest(tmp_path / "x", ["well", "sars2", "lipoid"])
    own = {"path": "x/labels.csv", "map": {"well": "normal", "sars2": "covid"}}
    table = find_sets(sets_file(tmp_path, east="east/labels.csv", x=own))
    assert {one.label for one in table.samples} == {"normal", "covid"}
    assert any("lipoid" in notice for notice in table.notices)


@pytest.mark.parametrize("settings", [SplitSettings(), SplitSettings(folds=3, member=True)])
def test_a_set_without_a_split_is_divided_beside_one_that_keeps_its_own(tmp_path, two, settings):
    given = manifest(tmp_path / "given", ["normal", "covid"] * 10, split=["train"] * 16 + ["test"] * 4)
    rows = make_split(load_images(find_sets([two[0], given]), SMALL), settings, 0).images.rows
    assert set(rows["split"][:20]) == set(rows["split"][20:]) == {"train", "val", "test"}
    assert (rows["split"][20:] == "test").tolist() == [False] * 16 + [True] * 4


def test_each_set_has_its_own_masks(tmp_path, two):
    draw(tmp_path / "east/masks/ak.png")
    draw(tmp_path / "north/drawn/1.png")
    named = manifest(tmp_path / "north", ["normal", "covid"], mask=["drawn/1.png", ""])
    masks = find_masks(find_sets([*two, named]))
    assert [one.files for one in masks.values()] == [
        (tmp_path / "east/masks/ak.png",),
        (tmp_path / "north/drawn/1.png",),
    ]


def test_nothing_is_written_inside_any_of_the_sets(tmp_path, two):
    draw(tmp_path / "folders/covid/a.png")
    file = sets_file(tmp_path, a="east/labels.csv", b="folders")
    table = find_sets(file)
    places = places_of(file, [one.path for one in table.samples])
    check_outside_data(tmp_path / "runs", places)
    for inside in (tmp_path / "east/images/x", tmp_path / "folders/x"):
        with pytest.raises(ChestlabError, match="inside the data"):
            check_outside_data(inside, places)
        with pytest.raises(ChestlabError, match="inside the data"):
            load_images(table, SMALL, inside)


@pytest.mark.parametrize(
    ("sites", "labels", "gives_away"),
    [
        ("a" * 50 + "b" * 50, "x" * 45 + "y" * 50 + "x" * 5, True),
        ("a" * 50 + "b" * 50, "xy" * 50, False),
        ([f"s{n // 2}" for n in range(100)], "xy" * 50, False),
    ],
)
def test_whether_the_site_gives_the_class_away(sites, labels, gives_away):
    assert (
        bool(site_gives_away(pd.DataFrame({"source": list(sites), "label": list(labels)}), ClassLabels())) == gives_away
    )


def test_balanced_sites_share_each_class_equally_in_sampling_and_in_weights():
    classes, sites = pd.Series(list("x" * 100 + "y" * 20)), pd.Series(list("a" * 90 + "b" * 10 + "a" * 20))
    drawn = list(BalancedSampler(classes, sites, num_replicas=1, rank=0))
    assert (classes + sites)[drawn].value_counts().to_dict() == {"ya": 60, "xa": 30, "xb": 30}
    weights = pd.Series(equalising_weights(classes, sites)).groupby(classes + sites).sum()
    assert weights.to_dict() == pytest.approx({"xa": 10, "xb": 10, "ya": 20})
