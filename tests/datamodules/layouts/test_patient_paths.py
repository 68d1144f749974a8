"""Patient ids in the names of folders and files."""

import pytest

from chestlab.datamodules import ImageDataModule, Preprocessing
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.scans import load_at_level
from chestlab.errors import ChestlabError
from tests.support.files import write_pictures
from tests.support.named_files import column, groups, manifest, said, save_csv, touch

NAMES = [first + second for first in ("al", "bo", "ki", "lu", "ro", "ti") for second in ("na", "sa", "vin", "mo")]


def paths_by_patient(template):
    """24 patients in two classes, with two images each, which lie in different months and places."""
    return {
        template.format(
            c=["flu", "well"][p % 2],
            p=p + 1,
            i=i,
            n=2 * p + i,
            letter="ab"[i],
            site=p // 3,
            within=p % 3 + 1,
            name=NAMES[p],
            hex=f"{(p + 1) * 2654435761 % 16**8:08x}",
            m=1 + (p // 2 + i) % 3,
            month=["January", "March", "May"][(p // 2 + i) % 3],
            town=["Oslo", "Bergen", "Bodø"][(p // 2 + i) % 3],
            own_town=[["Oslo", "Bergen"], ["Lund", "Malmö"]][p % 2][p // 2 % 2],
            view=["PA", "Lateral"][i],
        ): p
        for p in range(24)
        for i in range(2)
    }


PATIENTS = [
    "{c}/person{p}_virus_{n}.jpeg",
    "{c}/IM-{p:04}-000{i}.jpeg",
    "{c}/NORMAL2-IM-{p:04}-000{i}.jpeg",
    "{c}/{name}_png.rf.{hex}{i}.jpg",
    "{c}/sub-{p:02}_ses-{i}_ct.nii.gz",
    "{c}/sub-{p:02}/ses-{i}/anat/ct.nii.gz",
    "{c}/{p:08}_00{i}.png",
    "{c}/p10/p100000{p:02}/s5{n}/{hex}.jpg",
    "{c}/patient{p}/SR_{i}/IM00001.tif",
    "{c}/{c}_{p}_{i}.png",
    "{c}/A{p}-{view}.png",
    "{c}/{hex}_{i}.png",
    "{c}/{name}_{i}.png",
    "{c}/2021-0{m}-11_K{p}.png",
    "{c}/slice{i}_vol{p}.png",
    "{c}/case_2020_{p}_{i}.png",
    "{c}/Patient_{p}_day{i}/1.png",
    "{c}/{name}/{i}.png",
    "{c}/{name}/{view}/1.png",
    "{c}/{name}/{n}/1.png",
    "{c}/{name}/case{i}.png",
    "{c}/{name}/IM-0001-000{i}.dcm",
    "{c}/20{p:02}/{i}.png",
    "{c}/{p:03}/2020-0{m}-01/1.png",
    "{c}/2020-0{m}/{p:03}/{i}.png",
    "{c}/2020-0{m}/{name}/{i}.png",
    "{c}/{month}/K{p}/{i}.png",
    "{c}/{month} 2021/K{p}_{i}.png",
    "{c}/202{m}/{p}/{i}.png",
    "{c}/2020/0{m}/K{p}/{i}.png",
    "{c}/20200{m}1{i}/K{p}/{i}.png",
    "{c}/0{m}/K{p}/{i}.png",
    "{c}/Hospital {m}/batch_{i}/{name}/1.png",
    "{c}/{town}/K{p}/{i}.png",
    "{c}/{own_town}/K{p}/{i}.png",
    "{c}/{own_town}/person{p}_{i}.png",
    "{c}/{view}/{name}/1.png",
    "{c}/visit{i}/K{p}/1.png",
    "patient{p}/{c}/{i}.png",
    "{p:04}/{c}/{i}.png",
    "case2021/{c}/K{p}_{i}.png",
    "{c}/K{p:03}S{i}.png",
    "{c}/img{i}_p{p}.png",
    "site {m}/{c}/K{p}/{i}.png",
    "{c}/train_{p}/train_{p}_{letter}/train_{p}_{letter}_1.nii.gz",
    "{c}/train_{p}/train_{p}_{i}/ct.nii.gz",
    "{c}/train_{p}_{letter}/train_{p}_{letter}_1.nii.gz",
    "{c}/train_{p}_{letter}_1.nii.gz",
    "{c}/K{p}{letter}_1.nii.gz",
    "{c}/K{p}{letter}.png",
    "{c}/K{p}_scan{i}/1.png",
    "{c}/{name}_visit{i}/1.png",
    "{c}/{p:03}_{i}/1.png",
    "{c}/K{p}_2020-0{m}-1{i}/1.png",
    "{c}/K{p}/case{n}.png",
    "{c}/batch_{site}/batch_{site}_{p:03}/{i}.png",
    "{c}/10{site}-{within:03}/{i}.png",
    "{c}/{own_town}_{p}/{i}.png",
    "{c}/1.2.840.113564.17.20200317.{p}_{i}.png",
]


@pytest.mark.parametrize("template", PATIENTS)
@pytest.mark.parametrize("given", ["class folders", "unlabelled", "manifest"])
def test_a_patients_images_and_no_others_share_an_id(tmp_path, template, given):
    expected = paths_by_patient(template)
    if given == "manifest":
        table = find_samples(
            manifest(tmp_path, "path,label", [[k, ["flu", "well"][p % 2]] for k, p in expected.items()])
        )
    else:
        table = find_samples(touch(tmp_path, expected), labelled=given != "unlabelled")
    assert groups((s.path, s.patient) for s in table.samples) == groups((k, str(p)) for k, p in expected.items())


@pytest.mark.parametrize(
    "template",
    [
        "{c}/IMG_{n:04}.jpg",
        "{c}/{c}_{n}.png",
        "{c}/COVID-19 ({n}).png",
        "{c}/h1n1_{n}.png",
        "{c}/IMG_2020030{m}_1010{n:02}.jpg",
        "{c}/batch{m}_{n}.png",
        "{c}/{m}_{n}.png",
        "{c}/{town}_{n}.png",
        "{c}/IM-0001-{n:04}.png",
        "{c}/1.2.840.{m}.{n}.dcm",
        "{c}/CR.1.2.840.113564.17228{site}.2020031{m}0908{n:02}828260.1003000225002.png",
        "{c}/1_2_840_113564_{site}_{n}.png",
        "{c}/{hex}{n}.png",
        "{c}/{month}/{n}.png",
        "{c}/2020-0{m}/{n}.png",
        "{c}/202{m}/{n}.png",
        "{c}/{town}/{n}.png",
        "{c}/{view}/{n}.png",
        "{c}/scanner_{m}/{n}.png",
    ],
)
def test_names_that_show_no_patient(tmp_path, template):
    assert set(column(find_samples(touch(tmp_path, paths_by_patient(template))), "patient")) == {""}


def test_a_dated_folder_that_may_be_one_scan_is_kept_together(tmp_path):
    table = find_samples(touch(tmp_path, paths_by_patient("{c}/2020-03-{p:02}/series1/{i}.png")))
    assert len(set(column(table, "patient"))) == 24
    assert "may be one scan" in said(table)


def test_what_was_inferred_is_said_without_showing_an_id(tmp_path):
    table = find_samples(touch(tmp_path, paths_by_patient("{c}/{month}/MRN77{p}_{i}.png")))
    assert "January, March, May" in said(table)
    assert "from file names: 24 ids" in said(table)
    assert "77" not in said(table)


@pytest.mark.parametrize(
    ("name", "patient"),
    [("person12_virus_3.png", "person12"), ("00000005_001.png", "00000005"), ("x-1_jpg.rf.0a1b.jpg", "x-1")],
)
def test_a_marked_id_needs_no_other_file(tmp_path, name, patient):
    assert column(find_samples(touch(tmp_path, [name]), labelled=False), "patient") == [patient]


@pytest.mark.parametrize(
    ("template", "numbers", "patients"),
    [
        ("{c}/Patient ({p})/{c}.png", {"a": range(1, 5), "b": range(1, 5)}, 8),
        ("{c}/patient_{p}/1.png", {"a": range(1, 5), "b": range(1, 5), "c": range(1, 5)}, 12),
        ("{c}/{p}/1.png", {"a": range(1, 5), "b": range(1, 7)}, 10),
        ("{c}/{p}/1.png", {"a": range(1, 5), "b": range(4, 9)}, 8),
        ("{c}/{p}/1.png", {"before": range(1, 5), "after": range(1, 5)}, 4),
        ("{c}/{p}/{c}.png", {"slices1": range(1, 5), "slices2x": range(1, 7)}, 6),
    ],
)
def test_an_id_under_two_classes_is_one_patient_unless_numbers_restart(tmp_path, template, numbers, patients):
    touch(tmp_path, [template.format(c=label, p=p) for label in numbers for p in numbers[label]])
    for labelled in (True, False):
        assert len(set(column(find_samples(tmp_path, labelled=labelled), "patient"))) == patients


def test_a_manifests_patient_keeps_one_id_under_two_labels(tmp_path):
    rows = [[f"patient{p}/study{i}/1.png", i] for p in range(1, 5) for i in range(3)]
    assert len(set(column(find_samples(manifest(tmp_path, "path,label", rows)), "patient"))) == 4


def test_a_manifests_class_folders_are_no_patients(tmp_path):
    rows = [[f"grade{n % 6}/{n}.png", n % 6] for n in range(24)]
    assert set(column(find_samples(manifest(tmp_path, "path,label", rows)), "patient")) == {""}


def test_paths_complete_a_manifests_ids_and_outrank_its_cases(tmp_path):
    rows = [["person1_1.png", "a", "x"], ["person1_2.png", "a", ""], ["person2_1.png", "b", ""]]
    assert column(find_samples(manifest(tmp_path, "path,label,MRN", rows)), "patient") == ["x", "x", "person2"]
    rows = [[path, label, f"c{number}"] for number, (path, label, _) in enumerate(rows)]
    table = find_samples(manifest(tmp_path, "path,label,case_id", rows))
    assert column(table, "patient") == ["person1", "person1", "person2"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [(r"_(\d)", ["7", "8"]), (r"^(\w)/.*_(\d)", ["a/7", "b/8"]), (r"x_7", ["x_7", ""]), ("none", ["", ""])],
)
def test_a_pattern_decides(tmp_path, pattern, expected):
    touch(tmp_path, ["a/p1/x_7.png", "b/p2/x_8.png"])
    assert column(ImageDataModule(tmp_path, patient_pattern=pattern).table, "patient") == expected


@pytest.mark.parametrize(("pattern", "message"), [("(", "not a regular expression"), ("z", "matches no path.*a/1")])
def test_a_pattern_that_cannot_work_is_refused(tmp_path, pattern, message):
    with pytest.raises(ChestlabError, match=message):
        find_samples(touch(tmp_path, ["a/1.png", "b/1.png"]), patient_pattern=pattern)


def test_ct_rates_scans_belong_to_their_patients(tmp_path):
    scans = [(f"{part}_{p}", scan) for part in ("train", "valid") for p in range(1, 9) for scan in "abc"[: 1 + p % 3]]
    touch(tmp_path, [f"{who[:5]}/{who}/{who}_{scan}/{who}_{scan}_1.nii.gz" for who, scan in scans])
    rows = [[f"{who}_{scan}_1.nii.gz", number % 2] for number, (who, scan) in enumerate(scans)]
    table = find_samples(save_csv(tmp_path / "labels.csv", [["VolumeName", "label"], *rows]))
    assert column(table, "patient") == [who for who, _ in scans]


@pytest.mark.parametrize(
    ("header", "cells", "patients"),
    [
        ("patient", "{p}{letter}", 8),
        ("patient", "K{p}_visit{i}", 8),
        ("scan_id", "{p}_{i}", 8),
        ("series_id,study_id", "{n},{p}", 8),
        ("patient_id,mrn", "{n},{p}", 8),
        ("patient", "{p}_{i}", 16),  # a trial's site, and its patient
        ("patient", "{p}{sex}", 16),
        ("patient,site", "{p}{letter},{letter}", 16),
        ("patient,study_id", "{n},{p}", 16),
        ("scan_id,study_id", "{n},trial{i}", 16),
    ],
)
def test_of_nested_ids_in_columns_the_wider_is_the_patient(tmp_path, header, cells, patients):
    ids = [cells.format(p=n // 2 + 1, i=n % 2 + 1, n=n, letter="ab"[n % 2], sex="MF"[n % 2]) for n in range(16)]
    rows = [[f"{n}.png", n // 4 % 2, *ids[n // 2].split(",")] for n in range(32)]
    assert len(set(column(find_samples(manifest(tmp_path, f"path,label,{header}", rows)), "patient"))) == patients


@pytest.mark.parametrize("header", ["", "patient", "series_id,study_id"])
def test_a_patients_scans_in_one_folder_stay_two_scans(tmp_path, header):
    slices = [(patient, scan, number) for patient in range(1, 7) for scan in "ab" for number in range(2)]
    names = [f"{p}{scan}_{n}.png" if not header else f"x{row}.png" for row, (p, scan, n) in enumerate(slices)]
    rows = [[name, p % 2, f"{p}{scan}", p] for name, (p, scan, _) in zip(names, slices, strict=True)]
    headings = ["path", "label", *filter(None, header.split(","))]
    path = save_csv(write_pictures(tmp_path, names) / "m.csv", [headings, *(row[: len(headings)] for row in rows)])
    scans = load_at_level(find_samples(path), Preprocessing(image_size=32), "scan")
    assert (len(scans), scans.rows["path"].nunique(), scans.rows["patient"].nunique()) == (12, 12, 6)
