"""What a manifest's columns and cells mean."""

import re

import pytest

from chestlab.datamodules import Columns, ImageDataModule
from chestlab.datamodules.layouts import Selection, find_samples
from chestlab.datamodules.samples import class_names
from chestlab.errors import ChestlabError
from tests.support.named_files import column, manifest, said, save_csv, touch


def with_column(root, heading, values):
    rows = [[f"{number}.png", "ab"[number % 2], value] for number, value in enumerate(values)]
    return manifest(root, f"path,label,{heading}", rows)


def with_labels(root, labels):
    return manifest(root, "path,label", [[f"{number}.png", label] for number, label in enumerate(labels)])


@pytest.mark.parametrize(
    "heading",
    [
        "MRN",
        "pid",
        "Patient Number",
        "case_id",
        "Patient #",
        "PT_ID",
        "Participant",
        "anon_patient_id",
        "Medical Record No.",
        "id",
        "Case",
    ],
)
def test_headings_of_patient_ids(tmp_path, heading):
    ids = ["007", "007", "8", "9"]
    assert column(find_samples(with_column(tmp_path, heading, ids)), "patient") == ids


@pytest.mark.parametrize(
    ("heading", "values"), [("Patient Age", "5566"), ("PT", "5566"), ("id", "1234"), ("case", "ynyn"), ("fold", "0101")]
)
def test_other_columns_are_listed_as_unused(tmp_path, heading, values):
    table = find_samples(with_column(tmp_path, heading, values))
    assert {(s.patient, s.split) for s in table.samples} == {("", "")}
    assert f"Columns not used: {heading}." in said(table)


def test_an_emptied_column_of_ids_gives_way_to_another(tmp_path):
    path = manifest(tmp_path, "path,label,Patient,MRN", [["1.png", "a", "", "7"]])
    assert column(find_samples(path), "patient") == ["7"]


def test_ids_written_once_for_each_patient_are_carried_down(tmp_path):
    assert "".join(column(find_samples(with_column(tmp_path, "MRN", [*"1", "", "2", "", "", "3", ""])), "patient")) == (
        "1122233"
    )
    some = ["1", "2", "3", "", "", "unknown"]
    assert column(find_samples(with_column(tmp_path, "MRN", some)), "patient") == ["1", "2", "3", "", "", ""]


@pytest.mark.parametrize(
    ("heading", "values", "expected"),
    [
        ("partition", ["Training", "validate", "hold-out"], ["train", "val", "test"]),
        ("usage", ["train", "test", ""], ["train", "test", ""]),
        ("split", ["", "test", "unused"], ["train", "test", ""]),
        ("is_test", ["0", "1", "FALSE"], ["train", "test", "train"]),
    ],
)
def test_ways_to_give_a_split(tmp_path, heading, values, expected):
    assert column(find_samples(with_column(tmp_path, heading, values)), "split") == expected


def test_a_split_column_can_be_switched_off(tmp_path):
    path = with_column(tmp_path, "partition", "012")
    with pytest.raises(ChestlabError, match=r"--data.columns.split"):
        find_samples(path)
    assert column(find_samples(path, columns=Columns(split="none")), "split") == [""] * 3


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({"train_val_list.txt": "0.png\n1.png", "test_list.txt": "2.png"}, ["train", "train", "test"]),
        ({"test.txt": "1\r\n"}, ["train", "test", "train"]),
        ({"train_patients.txt": "p\nq", "val_patients.txt": "R"}, ["train", "train", "val"]),
        ({"train.txt": "0\n1", "test_1.txt": "2", "test_2.txt": "1"}, ["", "", ""]),
        ({"test_notes.txt": "Nothing about files"}, ["", "", ""]),
    ],
)
def test_lists_beside_a_manifest_give_its_split(tmp_path, lists, expected):
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    assert column(find_samples(with_column(tmp_path, "patient", "pqr")), "split") == expected


@pytest.mark.parametrize(
    ("labels", "expected", "notice"),
    [
        (["1.0", "0.0", "-1.0", "1"], ["1", "0", "1"], "1 row marked as uncertain"),
        (["-1", "1.0", "-1.0"], ["-1", "1", "-1"], ""),
        (["+", "-", "\u2212", ""], ["+", "-", "-"], "without a label"),
        (["a", "-", "b"], ["a", "b"], "without a label"),
        (["a", "TODO", "tbd", "Not labelled", "b"], ["a", "b"], "3 rows marked as TODO"),
        (["No_Finding", "no-finding", "No Finding"], ["No Finding"] * 3, ""),
        (["Pneumonia, viral", "Pneumonia/Viral/Flu", "Pneumonia"], None, ""),
    ],
)
def test_which_labels_are_classes(tmp_path, labels, expected, notice):
    table = find_samples(with_labels(tmp_path, labels))
    assert column(table, "label") == (expected or labels)
    assert notice in said(table) if notice else not table.notices


def test_signs_and_numbers_keep_classes_apart():
    labels = ["1.5", "15", "1-5", "CT-1", "CT+1", "+", "-", "HER2-", "HER2", "grade -1", "grade 1"]
    assert class_names(labels) == {label: label for label in labels}


def test_spellings_of_one_label_are_one_class():
    spellings = ["\u00d6dem", "\u00f6dem", "O\u0308dem", "\u00d6dem.", "\u00d6\uff44em", "\u00d6dem\0"]
    names = class_names([*spellings, "COVID-19.", "1.5", "15"])
    assert len({names[one] for one in spellings}) == 1
    assert [names[one] for one in ("COVID-19.", "1.5", "15")] == ["covid", "1.5", "15"]


@pytest.mark.parametrize("both", ["Effusion|Mass", "Effusion; Mass", "Mass, Effusion", "['Effusion', 'Mass']"])
def test_several_findings_are_refused_as_classes_with_advice_that_works(tmp_path, both):
    path = with_labels(tmp_path, ["Effusion", both, "Mass"])
    with pytest.raises(ChestlabError, match="several findings") as error:
        find_samples(path, findings=False)
    table = find_samples(
        path, findings=False, classes=re.search(r'--data.classes "(.+)"', str(error.value))[1].split(",")
    )
    assert column(table, "path") == ["0.png", "2.png"]
    assert "1 row with several findings" in said(table)


def test_free_text_is_not_taken_for_classes(tmp_path):
    with pytest.raises(ChestlabError, match=r"no classes.*--data.columns.label"):
        find_samples(with_labels(tmp_path, [f"opacity {number} 20" for number in range(30)]))


def test_a_column_for_each_class(tmp_path):
    touch(tmp_path, ["train/s1/x/1.dcm", "train/s2/y/2.dcm", "train/s2/y/3.dcm"])
    rows = [["id", "portable", "Typical", "Negative"], ["s1_study", 1, 1, 0], ["s2_study", 1, "0.0", "1.0"]]
    assert column(find_samples(save_csv(tmp_path / "m.csv", rows)), "label") == ["Typical", "Negative", "Negative"]


def test_columns_for_the_sexes_are_no_labels(tmp_path):
    with pytest.raises(ChestlabError, match=r"needs a label column.*--data.columns.label"):
        find_samples(manifest(tmp_path, "path,male,female", [["1.png", 0, 1], ["2.png", 1, 0]]))


@pytest.mark.parametrize("role", Columns.model_fields)
def test_a_named_column_that_is_missing_names_its_setting(tmp_path, role):
    with pytest.raises(ChestlabError, match=f"(?s)(?=.*--data.columns.{role}).*Found: path, label"):
        find_samples(with_labels(tmp_path, "ab"), columns=Columns(**{role: "Other"}))


def test_mixed_views_get_a_notice_whose_filter_works(tmp_path):
    path = with_column(tmp_path, "View Position", ["PA", "AP Supine", "LL", "Axial", "PA"])
    heading, values = re.search(r'--data.where.(\w+) "(.+)"', said(find_samples(path))).groups()
    table = ImageDataModule(path, where={heading: values}).table
    assert column(table, "path") == ["0.png", "1.png", "4.png"]
    assert "mix" not in said(table)


@pytest.mark.parametrize(
    ("where", "expected"),
    [({"VIEW": "pa, ap_supine"}, "01"), ({"view": ["PA", "L"], "label": "A"}, "02"), ({"View Position": "a, b"}, "3")],
)
def test_filters_match_loosely(tmp_path, where, expected):
    path = with_column(tmp_path, "View Position", ["PA", "AP Supine", "L", "a, b"])
    assert column(find_samples(path, **dict(Selection(where=where))), "path") == [f"{n}.png" for n in expected]


@pytest.mark.parametrize(
    ("where", "message"), [({"age": "3"}, "no column 'age'.*path, label, view"), ({"view": "AP"}, "no row.*PA, L")]
)
def test_a_filter_that_does_not_fit_lists_what_there_is(tmp_path, where, message):
    with pytest.raises(ChestlabError, match=message):
        find_samples(with_column(tmp_path, "view", ["PA", "L"]), where=where)


def read_paths(root, *written, **options):
    touch(root, ["x/p1/1.png", "x/p2/1.png", "x/p2/2.png", "x/p3/3.png"])
    rows = [["path", "label"], *([path, "ab"[number % 2]] for number, path in enumerate(written))]
    return find_samples(save_csv(root / "m.csv", rows), **options)


@pytest.mark.parametrize(
    "written", [r"C:\Users\me\P2\2.png", "/mnt/else/2.png", r"\\nas\scans\2.png", "Top/x/p2/2.png", "s3://b/p2/2.png"]
)
def test_a_path_from_elsewhere_is_found_by_its_tail(tmp_path, written):
    assert column(read_paths(tmp_path, written), "path") == ["x/p2/2.png"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["C:/else/1.png"], "could be x/p1/1.png, x/p2/1.png"),
        (["C:/x/p1/2.png"], "was not found"),
        (["x/p9/2.png"], "was not found"),
        (["C:/a/2.png", "C:/b/2.png"], "both fit only"),
        (["x/p1/1.png", "x/p2/2.png", "gone.png"], "was not found"),
    ],
)
def test_a_tail_is_not_matched_to_another_images_file(tmp_path, written, message):
    with pytest.raises(ChestlabError, match=message):
        read_paths(tmp_path, *written)


def test_a_row_for_each_patient_names_that_patients_folder(tmp_path):
    touch(tmp_path, ["ct/1/1.png", "ct/1/2.png", "ct/2/3.png", "ct/2/4.png"])
    table = find_samples(save_csv(tmp_path / "m.csv", [["MRN", "label"], [1, "a"], [2, "b"]]))
    assert [s.patient + s.label for s in table.samples] == ["1a", "1a", "2b", "2b"]


def test_rows_that_are_not_wanted_or_not_downloaded_need_no_file(tmp_path):
    table = read_paths(tmp_path, "2.png", "gone.png", "3.png", "gone.png", "scan.nii.gz", classes=["a"])
    assert column(table, "path") == ["x/p2/2.png", "x/p3/3.png"]
    assert "Volumes are listed, but none is here" in said(table)
