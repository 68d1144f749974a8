import pytest
from openpyxl import Workbook

from chestlab.datamodules import Columns, Preprocessing
from chestlab.datamodules.groups import find_groups
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import choose_classes, find_samples, spreadsheet
from chestlab.datamodules.samples import Sample, class_names
from chestlab.errors import ChestlabError
from tests.files import chest_volume, picture, write_dicom, write_pictures, write_volume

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
    save_sheet(
        tmp_path / "COVID-CT-MetaInfo.xlsx",
        [["File name", "Patient ID"], ["a%0.png", "P 1 "], ["b.1", "P 2"], [None, "P 3"]],
    )
    found = [(s.label, s.patient, s.split) for s in find_samples(tmp_path).samples]
    assert found == [("covid", "P 1", "train"), ("covid", "P 2", "test"), ("non_covid", "p0", "val")]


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


def save_sheet(path, rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


CLEAN = [
    Sample("scans/1.png", "covid", "007", "Zürich", "train"),
    Sample("scans/2.png", "normal", "7", "Genève", "test"),
]
PLAIN = "path,label,patient,source,split\nscans/1.png,covid,007,Zürich,train\nscans/2.png,normal,7,Genève,test\n"


@pytest.fixture
def scans(tmp_path):
    return write_pictures(tmp_path, ["scans/1.png", "scans/2.png"])


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.encode(),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r").encode(),
        ("sep=;\r\nOur scans;;\r\n\r\n" + PLAIN.replace(",", ";").replace("\n", ";\r\n;;\r\n")).encode(),
        PLAIN.replace(",", " , ").replace("/", "\\").encode(),
        PLAIN.replace("scans/", "")
        .replace(".png", "")
        .replace("path,label,patient", "File Name,CLASS,Patient_ID")
        .encode(),
        PLAIN.replace("covid", "COVID-19").replace("train", "Training").replace("007", '="007"').encode(),
        (PLAIN + PLAIN).encode(),
    ],
)
def test_a_manifest_as_spreadsheets_save_it_reads_like_a_clean_one(scans, content):
    (scans / "m.csv").write_bytes(content)
    assert find_samples(scans / "m.csv").samples == CLEAN


def test_xlsx_with_a_cover_sheet_named_columns_and_formatted_ids(scans):
    book = Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    for row in [
        ["Bild", "Befund", "patient", "source", "split"],
        [1, "covid", 7, "Zürich", "train"],
        [2.0, "normal", 7, "Genève", "test"],
    ]:
        sheet.append(row)
    sheet["C2"].number_format = "000"
    book.save(scans / "m.xlsx")
    assert find_samples(scans / "m.xlsx", columns=Columns(path="Bild", label="Befund")).samples == CLEAN


def test_rows_without_a_label_are_left_out_with_a_notice(scans):
    (scans / "m.csv").write_text("path,label\n1,covid\n2,N/A\n3,\n")
    table = find_samples(scans / "m.csv")
    assert table.samples == [Sample("scans/1.png", "covid")]
    assert "2 rows of the manifest without a label: lines 3, 4" in table.notices[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("picture,label\n1,a\n", "needs a path column.*Found: picture, label"),
        ("path,label\n8,a\n1,a\n9,b\n", r"(?s)line 2: '8' was not found.*line 4: '9'"),
        ("path,label\n1,a\n1,b\n", "line 3: scans/1.png is listed earlier"),
        ("path,label,split\n1,a,tset\n", "line 2: the split 'tset'"),
        ("path,label\n1,a,b\n", "line 2, has more cells"),
        ("path,label,Label\n1,a,b\n", "two columns named"),
        ("path,label\n", "lists no labelled images"),
    ],
)
def test_a_faulty_manifest_gets_its_cause_named(scans, content, message):
    (scans / "m.csv").write_text(content)
    with pytest.raises(ChestlabError, match=message):
        find_samples(scans / "m.csv")


def test_a_manifest_past_the_row_limit_is_refused(scans):
    (scans / "m.csv").write_text("path,label\n" + "1,a\n" * (spreadsheet.MAX_ROWS + 100))
    with pytest.raises(ChestlabError, match="more than 1,000,000 rows"):
        find_samples(scans / "m.csv")


def test_spellings_of_one_label_are_one_class():
    spellings = ["\u00d6dem", "\u00f6dem", "O\u0308dem", "\u00d6dem.", "\u00d6\uff44em", "\u00d6dem\0"]
    names = class_names([*spellings, "COVID-19.", "1.5", "15"])
    assert len({names[one] for one in spellings}) == 1
    assert [names[one] for one in ("COVID-19.", "1.5", "15")] == ["covid", "1.5", "15"]
