import pytest

from chestlab.datamodules import Preprocessing
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import choose_classes, find_samples
from chestlab.datamodules.layouts.files import walk_images
from chestlab.datamodules.splits.groups import find_groups
from chestlab.errors import ChestlabError
from tests.support.files import chest_volume, picture, write_dicom, write_pictures, write_volume
from tests.support.named_files import column, said, touch, workbook

SMALL = Preprocessing(image_size=32, slices_per_scan=3)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a/1.png", "b/1.PNG"], [("a", "", ""), ("b", "", "")]),
        (["x/y/COVID-19/1.png", "x/y/Non COVID/1.png"], [("covid", "", ""), ("non_covid", "", "")]),
        (["COVID/covid/1.png", "COVID/Normal/1.png"], [("covid", "", ""), ("normal", "", "")]),
        (["a/007/ct/1.png", "b/images/8/1.png"], [("a", "007", ""), ("b", "8", "")]),
        (
            ["Test/flu/1.png", "TRAIN/Flu/1.png", "Valid/b/1.png"],
            [("Flu", "", "test"), ("Flu", "", "train"), ("b", "", "val")],
        ),
        (["a/test/p/1.png", "b/train/q/1.png"], [("a", "p", "test"), ("b", "q", "train")]),
        (["a/a/1.png", "b/b/1.png"], [("a", "", ""), ("b", "", "")]),
        (["p1/COVID/1.png", "p2/Normal/1.png"], [("covid", "p1", ""), ("normal", "p2", "")]),
        (["train/a/1.png", "train/b/1.png"], [("a", "", ""), ("b", "", "")]),
        (["covid/p1/1.png", "covid/p2/1.png"], [("covid", "p1", ""), ("covid", "p2", "")]),
    ],
)
def test_folders_as_people_keep_them(tmp_path, paths, expected):
    write_pictures(tmp_path, paths)
    write_pictures(
        tmp_path, ["__MACOSX/a/._1.png", ".ipynb_checkpoints/1.png", paths[0].rsplit("/", 1)[0] + "/._1.png"]
    )
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    (tmp_path / paths[0]).with_name("Thumbs.db").write_bytes(b"\0")
    table = find_samples(tmp_path)
    assert [(s.label, s.patient, s.split) for s in table.samples] == expected
    assert table.notices == []


def test_what_is_passed_over_is_named(tmp_path):
    write_pictures(tmp_path, ["a/1.png", "a/1_mask.png", "a/masks/1.png", "b/no_extension", "preview.png"])
    (tmp_path / "a/scan.heic").write_bytes(b"....ftypheic")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    table = find_samples(tmp_path)
    assert [sample.path for sample in table.samples] == ["a/1.png", "b/no_extension"]
    for name in ("a/1_mask.png", "a/masks", "a/scan.heic", "preview.png"):
        assert name in " ".join(table.notices)


@pytest.mark.parametrize(
    "names",
    [
        [
            "COVID-19/COVID-19 (1).png",
            "COVID-19/COVID-19(142).png",
            "NORMAL/NORMAL (1).png",
            "Viral Pneumonia/Viral Pneumonia (1).png",
        ],
        [
            "COVID/COVID (1).png",
            "COVID/COVID (2).png",
            "NORMAL/NORMAL (1).png",
            "Viral Pneumonia/Viral Pneumonia (1).png",
        ],
        [
            f"Dataset/{name}/{folder}{name}-{number}.png"
            for name, number in [("COVID", 1), ("COVID", 2), ("Normal", 1), ("Viral Pneumonia", 1), ("Lung_Opacity", 1)]
            for folder in ("images/", "masks/")
        ],
    ],
)
def test_radiography_in_every_version(tmp_path, names):
    table = choose_classes(find_samples(write_pictures(tmp_path, names)), None)
    assert table.layout == "COVID-19 Radiography Database"
    assert [(s.label, s.patient) for s in table.samples] == [
        (c, "") for c in ("covid", "covid", "normal", "viral_pneumonia")
    ]
    assert ("lung_opacity is left out" in " ".join(table.notices)) == (len(names) > 4)


def test_covid_ct_has_its_split_and_patients(tmp_path):
    write_pictures(tmp_path, ["x/CT_COVID/a%0.png", "x/CT_COVID/b.1.png", "x/CT_NonCOVID/1.jpg"])
    (tmp_path / "trainCT_COVID.txt").write_bytes(b"a%0.png\r\n")
    (tmp_path / "testCT_COVID.txt").write_bytes(b"b.1.png")
    (tmp_path / "valCT_NonCOVID.txt").write_bytes(b"1.jpg\n")
    (tmp_path / "NonCOVID-CT-MetaInfo.csv").write_text(",image name,patient id\n0,1.jpg,p0\n")
    rows = [["File name", "Patient ID"], ["a%0.png", "P 1 "], ["b.1", "P 2"], [None, "P 3"]]
    workbook(positive=rows).save(tmp_path / "COVID-CT-MetaInfo.xlsx")
    found = [(s.label, s.patient, s.split) for s in find_samples(tmp_path).samples]
    assert found == [("covid", "P 1", "train"), ("covid", "P 2", "test"), ("non_covid", "p0", "val")]
    assert column(find_samples(tmp_path, labelled=False), "patient") == ["P 1", "P 2", "p0"]


def test_luna16_gives_slices_grouped_by_scan_and_no_masks(tmp_path):
    for seed, name in enumerate(["subset0/1.2.mhd", "subset1/1.3.mhd", "seg-lungs-LUNA16/1.2.mhd"]):
        write_volume(tmp_path / name, chest_volume(seed, lungs=range(5 + seed, 15)))
    images = load_images(find_samples(tmp_path, labelled=False), SMALL)
    assert images.rows["path"].tolist()[2:4] == ["subset0/1.2.mhd#13", "subset1/1.3.mhd#7"]
    assert len(images) == images.rows["id"].nunique() == 6
    assert len(set(find_groups(images).names[:3])) == 1


def test_dicom_series_are_ordered_by_position_and_only_the_patient_id_is_kept(tmp_path):
    for seed, (name, z, patient) in enumerate(
        [("a/1", 5, "007"), ("a/2", -5, "007"), ("a/3", 0, "007"), ("b/1", 0, "8")]
    ):
        tags = {"PatientID": patient, "PatientName": "Secret^Name", "SeriesInstanceUID": f"1.2.{int(patient)}.4242"}
        write_dicom(tmp_path / "data" / name, picture(seed), ImagePositionPatient=[0, 0, z], **tags)
    images = load_images(find_samples(tmp_path / "data"), SMALL, tmp_path / "cache")
    assert images.rows["path"].tolist() == ["a/2", "a/3", "a/1", "b/1"]
    groups = find_groups(images)
    assert (groups.names.tolist(), groups.kept_together) == (["007", "007", "007", "8"], "patients")
    stored = b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*.json"))
    assert b"007" in stored
    assert b"Secret" not in stored
    assert b".4242" not in stored


@pytest.mark.parametrize("name", ["{0}-{1:02}.png", "{0}-{1}.png", "{0} ({1}).png"])
def test_a_users_own_three_classes_are_not_the_radiography_database(tmp_path, name):
    names = [f"{c}/{name.format(c, n)}" for c in ("covid", "normal", "viral_pneumonia") for n in range(1, 12)]
    assert find_samples(touch(tmp_path, names)).layout == "class folders"


@pytest.mark.parametrize("outer_splits", [("train", "val", "test"), ("train", "test")])
@pytest.mark.parametrize("given", ["", "lungs"])
def test_a_second_copy_within_a_download_counts_once(tmp_path, given, outer_splits):
    names = [f"{split}/{label}/{split}{label}.png" for split in ("train", "val", "test") for label in ("ill", "well")]
    touch(tmp_path / "lungs/lungs", names)
    touch(tmp_path / "lungs", [name for name in names if name.startswith(outer_splits)])
    table = find_samples(tmp_path / given)
    assert sorted(f"{s.split}/{s.label}/{s.split}{s.label}.png" for s in table.samples) == sorted(names)
    assert "repeats the folder around it" in said(table)


def test_a_flat_copy_is_left_out_but_a_split_made_of_copies_is_not(tmp_path):
    for folder in ("flat/x", "flat/x/x", "split", "split/train"):
        touch(tmp_path / folder, ["1.png" if "flat" in folder else "a/1.png"])
    assert column(find_samples(tmp_path / "flat", labelled=False), "path") == ["x/1.png"]
    assert column(find_samples(tmp_path / "split"), "split") == ["", "train"]


def test_other_pictures_under_the_same_names_are_no_copy(tmp_path):
    names = ["a/1.png", "b/1.png", "x/a/1.png", "x/b/1.png"]
    assert column(find_samples(touch(tmp_path, names), labelled=False), "path") == names


def test_split_folders_by_longer_names(tmp_path):
    touch(tmp_path, [f"{split}/{label}/1.png" for split in ("test_set", "Training Set") for label in "ab"])
    found = [(s.split, s.label) for s in find_samples(tmp_path).samples]
    assert found == [("test", "a"), ("test", "b"), ("train", "a"), ("train", "b")]


def test_a_folder_of_unsorted_images_is_a_class_only_if_named(tmp_path):
    table = find_samples(touch(tmp_path, ["a/1.png", "b/1.png", "To do/1.png"]))
    assert column(table, "label") == ["a", "b"]
    assert "To do" in said(table)
    assert column(find_samples(tmp_path, classes=["a", "todo"]), "label") == ["a", "To do"]


def test_a_looping_link_is_listed_so_that_it_can_be_reported(tmp_path):
    touch(tmp_path, ["b.png"])
    (tmp_path / "a").symlink_to("a")
    assert [path.name for path in walk_images(tmp_path, [])] == ["a", "b.png"]


@pytest.mark.parametrize(("name", "message"), [("set.npz", "array file.*PNG"), ("set.tar.gz", "Unzip set.tar.gz")])
def test_a_file_of_many_images_gets_advice(tmp_path, name, message):
    touch(tmp_path, [name])
    for given in (tmp_path, tmp_path / name):
        with pytest.raises(ChestlabError, match=message):
            find_samples(given)
