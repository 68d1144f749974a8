"""Tables as they are published: rows that cannot be used, shared files, several readers, and a row for each study."""

import pickle
import random
import shutil

import pytest

from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.layouts.unused_columns import notices_when_using
from chestlab.datamodules.patients.sites import are_among, patients_of
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.snapshot import Snapshot
from chestlab.errors import ChestlabError, DataChangedError
from tests.support.files import write_pictures
from tests.support.named_files import column, groups, manifest, said, save_csv, touch

SMALL = Preprocessing(image_size=32)


def labels(table):
    return {sample.path: sample.label for sample in table.samples}


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([["gone.png", "a", "", "PA"]], "'gone.png' was not found"),
        ([["", "a", "", "PA"]], "no file is named"),
        ([["3.png", "a", "", "PA"], ["3.png", "b", "", "PA"]], "give 3.png different labels"),
        ([["3.png", "a", "train", "PA"], ["3.png", "a", "test", "PA"]], "give 3.png different splits"),
        ([["3.png", "a", "tset", "PA"]], "the split 'tset' is not"),
        ([["3.png", "a", "", "PA", "a remark"]], "more cells than the header"),
    ],
)
def test_a_bad_row_is_refused_with_the_setting_that_leaves_it_out(tmp_path, rows, reason):
    touch(tmp_path, ["1.png", "2.png", "3.png"])
    good = [["path", "label", "split", "view"], ["1.png", "a", "train", "PA"], ["2.png", "b", "test", "PA"]]
    path = save_csv(tmp_path / "m.csv", good + rows)
    with pytest.raises(ChestlabError, match=f"(?s)line 4: .*{reason}.*--data.skip_bad true"):
        find_samples(path)
    table = find_samples(path, skip_bad=True)
    assert labels(table) == {"1.png": "a", "2.png": "b"}
    assert [(one.line, one.path, reason in one.reason) for one in table.skipped] == [
        (str(line), row[0], True) for line, row in enumerate(rows, 4)
    ]


@pytest.mark.parametrize("options", [{"where": {"view": "PA"}}, {"classes": ["a", "b"]}, {"map": {"c": []}}])
def test_a_row_that_is_not_asked_for_blocks_nothing(tmp_path, options):
    rows = [["1.png", "a", "PA"], ["2.png", "b", "PA"], ["2.png", "c", "L"], ["gone.png", "c", "L"]]
    path = manifest(tmp_path, "path,label,view", rows)
    (tmp_path / "gone.png").unlink()
    assert labels(find_samples(path, **options)) == {"1.png": "a", "2.png": "b"}


def test_a_table_without_one_good_row_is_refused_even_so(tmp_path):
    path = save_csv(tmp_path / "m.csv", [["path", "label"], ["1.png", "a"], ["2.png", "b"]])
    with pytest.raises(ChestlabError, match=r"--data.columns.path HEADING\.$"):
        find_samples(path, skip_bad=True)


def test_a_typing_error_in_a_finding_matters_only_if_the_finding_is_used(tmp_path):
    rows = [["1.png", 1, 1, 0], ["2.png", 0, 1, 1], ["3.png", 1, 0, "o"]]
    path = manifest(tmp_path, "path,Edema,Mass,Hernia", rows)
    assert column(find_samples(path, classes=["Edema", "Mass"]), "label") == ["Edema|Mass", "Mass", "Edema"]
    assert [one.path for one in find_samples(path, skip_bad=True).skipped] == ["3.png"]


def test_rows_without_one_class_are_listed(tmp_path):
    rows = [[f"{number}.png", label] for number, label in enumerate(["a", "", "todo", "b"])]
    skipped = find_samples(manifest(tmp_path, "path,label", rows), skip_bad=True).skipped
    assert [(one.line, one.reason) for one in skipped] == [("3", "the row has no label"), ("4", "'todo' is no class")]


@pytest.mark.parametrize("both", ["COVID-19, ARDS", "COVID-19; ARDS", "COVID-19 + ARDS"])
def test_a_few_labels_with_two_findings_do_not_make_a_set_of_findings(tmp_path, both):
    written = ["COVID-19", "ARDS", "SARS"] * 10 + [both]
    path = manifest(tmp_path, "path,finding", [[f"{number}.png", label] for number, label in enumerate(written)])
    with pytest.raises(ChestlabError, match=r"1 row with several findings.*--data.skip_bad true.*--data.findings true"):
        find_samples(path)
    table = find_samples(path, skip_bad=True)
    assert (table.findings, len(table.samples), [one.label for one in table.skipped]) == ([], 30, [both])
    assert find_samples(path, classes=["COVID-19", "SARS"]).findings == []
    assert find_samples(path, findings=True).findings == ["ARDS", "SARS", "covid"]


def test_unreadable_files_and_copies_under_two_labels_are_left_out_of_a_folder(tmp_path):
    touch(write_pictures(tmp_path, ["a/1.png", "a/2.png", "b/3.png"]), ["b/text.png"])
    shutil.copy(tmp_path / "a/2.png", tmp_path / "b/2.png")
    with pytest.raises(ChestlabError, match=r"(?s)b/text.png is not an image.*--data.skip_bad true"):
        load_images(find_samples(tmp_path), SMALL)
    images = load_images(find_samples(tmp_path, skip_bad=True), SMALL)
    assert images.rows["path"].tolist() == ["a/1.png", "b/3.png"]
    assert [(one.path, "different labels" in one.reason) for one in images.skipped] == [
        ("a/2.png", True),
        ("b/2.png", True),
        ("b/text.png", False),
    ]


def test_a_worker_skips_the_files_that_were_skipped_at_the_start(tmp_path):
    data = touch(write_pictures(tmp_path / "data", ["a/1.png", "b/2.png"]), ["b/3.png"])

    def read(snapshot):
        table = snapshot.table("data", lambda: find_samples(data, skip_bad=True), None, masks=False)
        return snapshot.images(table, SMALL, "image", None).rows["path"].tolist()

    read(snapshot := Snapshot())
    sent = pickle.dumps(snapshot)
    assert read(pickle.loads(sent)) == ["a/1.png", "b/2.png"]
    write_pictures(data, ["b/3.png"], first_seed=9)
    with pytest.raises(DataChangedError, match=r"3\.png"):
        read(pickle.loads(sent))


def test_a_joined_patient_is_known_in_another_set_by_either_id(tmp_path):
    write_pictures(tmp_path, ["1.png", "2.png", "3.png"])

    def rows_of(*rows):
        return load_images(
            find_samples(save_csv(tmp_path / "m.csv", [["path", "label", "patient"], *rows])), SMALL
        ).rows

    joined, later = rows_of(["1.png", "a", 285], ["1.png", "a", 339]), rows_of(["2.png", "a", 339], ["3.png", "a", 7])
    assert are_among(later, patients_of(joined)).tolist() == [True, False]
    assert are_among(joined, patients_of(later)).tolist() == [True]


def test_images_outside_the_class_folders_are_listed(tmp_path):
    touch(tmp_path, ["a/1.png", "b/2.png", "3.png", "todo/4.png"])
    assert [one.path for one in find_samples(tmp_path, skip_bad=True).skipped] == ["3.png", "todo/4.png"]


@pytest.mark.parametrize("seed", range(5))
def test_patients_who_share_a_file_are_one_in_any_order_even_through_a_filtered_row(tmp_path, seed):
    rows = [[f"{name}.png", "a", patient, "PA"] for name, patient in zip("abcde", [1, 2, 3, 4, 5], strict=True)]
    rows += [["a.png", "a", "002", "PA"], ["f.png", "b", 2, "L"], ["f.png", "b", 3, "L"]]
    random.Random(seed).shuffle(rows)
    table = find_samples(manifest(tmp_path, "path,label,patient,view", rows), where={"view": "PA"})
    assert groups((one.path, one.patient) for one in table.samples) == [
        ["a.png", "b.png", "c.png"],
        ["d.png"],
        ["e.png"],
    ]
    assert "Ids that share a file are one patient: 1 = " in said(table)


def test_files_of_one_name_in_each_patients_folder_stay_apart(tmp_path):
    touch(tmp_path, [f"{patient}/pa.png" for patient in "ABCDEF"] + [f"{patient}/ap.png" for patient in "ABCDEF"])
    touch(tmp_path, [f"{patient}/l.png" for patient in "ABCDEF"])
    rows = [[name, "xy"[ord(one) % 2], one] for one in "ABCDEF" for name in ("pa.png", "ap.png", "l.png")]
    table = find_samples(save_csv(tmp_path / "m.csv", [["file", "label", "patient"], *rows]))
    assert (table.findings, len(set(column(table, "patient"))), labels(table)["B/pa.png"]) == ([], 6, "x")


def read_readers(tmp_path, said_by_readers, **options):
    rows = [
        [path, label, reader]
        for path, by_reader in said_by_readers.items()
        for reader, own in enumerate(by_reader.split())
        for label in own.split("+")
    ]
    return find_samples(manifest(tmp_path, "image,class_name,rad_id", rows), **options)


def test_the_majority_of_readers_decides_the_class(tmp_path):
    votes = {"1.png": "normal Mass Mass", "2.png": "normal Edema normal", "3.png": "Edema"}
    table = read_readers(tmp_path, votes)
    assert (column(table, "label"), table.findings) == (["Mass", "normal", "Edema"], [])
    assert "majority" in said(table) and "not used" not in said(table)
    # Dropping the majority's label drops the image, and does not hand it to the minority.
    assert labels(read_readers(tmp_path, votes, map={"Mass": []})) == {"2.png": "normal", "3.png": "Edema"}
    with pytest.raises(ChestlabError, match=r"(?s)readers of 4.png have no majority.*--data.skip_bad"):
        read_readers(tmp_path, votes | {"4.png": "normal Mass"})


def test_the_majority_of_readers_decides_each_finding(tmp_path):
    votes = {"1.png": "A+B A+B A", "2.png": "A+B A none", "3.png": "A+B B", "4.png": "A+A+A none none"}
    assert column(read_readers(tmp_path, votes), "label") == ["A|B", "A", "B|A?", "No Finding"]
    assert column(read_readers(tmp_path, votes, majority=False, findings=True), "label") == ["A|B"] * 3 + ["A"]


@pytest.mark.parametrize("folder", ["files/p10/p{}/s{}", "patient00{}/study{}", "{}/{}", "studies/{1}"])
def test_a_row_for_each_study_labels_that_studys_files(tmp_path, folder):
    studies = [(71, 501, "a"), (71, 502, "b"), (72, 503, "a")]
    paths = {f"{folder.format(*study)}/{view}.jpg": study[2] for study in studies for view in ("pa", "lat")}
    touch(tmp_path, [*paths, f"{folder.format(72, 504)}/unlisted.jpg"])
    table = find_samples(save_csv(tmp_path / "m.csv", [["subject_id", "study_id", "label"], *studies]))
    assert labels(table) == paths
    assert column(table, "patient") == ["71"] * 4 + ["72"] * 2


def test_a_study_that_is_not_there_does_not_take_its_patients_other_files(tmp_path):
    touch(tmp_path, ["p71/s501/1.jpg", "p72/s503/1.jpg"])
    rows = [["subject_id", "study_id", "label"], [71, 501, "a"], [71, 502, "b"], [72, 503, "b"]]
    table = find_samples(save_csv(tmp_path / "m.csv", rows), skip_bad=True)
    assert (column(table, "label"), [one.line for one in table.skipped]) == (["a", "b"], ["3"])


def test_montgomery_and_shenzhen_are_read_as_downloaded_unless_sorted_into_classes(tmp_path):
    touch(tmp_path / "MontgomerySet", ["CXR_png/MCUCXR_0001_0.png", "CXR_png/MCUCXR_0104_1.png"])
    touch(tmp_path / "MontgomerySet", ["ManualMask/leftMask/MCUCXR_0001_0.png", "ClinicalReadings/MCUCXR_0001_0.txt"])
    touch(tmp_path / "ChinaSet_AllFiles", ["CXR_png/CHNCXR_0001_0.png", "CXR_png/CHNCXR_0327_1.png"])
    for name in ("MontgomerySet", "ChinaSet_AllFiles", "ChinaSet_AllFiles/CXR_png"):
        assert column(find_samples(tmp_path / name), "label") == ["normal", "tuberculosis"]
    both = find_samples(tmp_path)
    assert column(both, "source") == ["shenzhen", "shenzhen", "montgomery", "montgomery"]
    assert len(set(column(both, "patient"))) == 4
    touch(tmp_path / "own", ["male/CHNCXR_0001_0.png", "female/CHNCXR_0002_0.png"])
    assert column(find_samples(tmp_path / "own"), "label") == ["female", "male"]


def test_only_columns_that_nothing_uses_are_called_unused(tmp_path):
    path = manifest(tmp_path, "path,label,Sex,Left mask,wore_mask", [["1.png", "a", "F", "l.png", "yes"]])
    table = find_samples(path)
    assert notices_when_using(table, ["sex", None])[0].startswith("Columns not used: wore_mask. ")
    assert notices_when_using(table, ["sex", "Wore mask"]) == []


def test_labels_that_differ_do_not_matter_to_an_unlabelled_set(tmp_path):
    path = manifest(tmp_path, "path,label", [["1.png", "a"], ["1.png", "b"]])
    assert column(find_samples(path, labelled=False), "path") == ["1.png"]
