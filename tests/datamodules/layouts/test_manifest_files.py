"""A manifest as a file: its encoding, its sheets, or its lack of a header."""

import random
from zipfile import ZipFile

import pytest
from openpyxl import Workbook

from chestlab.datamodules import Columns
from chestlab.datamodules.layouts import find_samples, spreadsheet
from chestlab.datamodules.samples import Sample
from chestlab.errors import ChestlabError
from tests.support.files import write_pictures
from tests.support.named_files import column, said, touch, workbook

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
        ("path,label\n1,a\n1,b\n", "the lines 2, 3 give scans/1.png different labels"),
        ("path,label,split\n1,a,tset\n", "line 2: the split 'tset'"),
        ("path,label\n1,a,b\n", "line 2: the row has more cells"),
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


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        *((["肺炎", "正常"], encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")),
        (["Lungenödem", "unauffällig"], "cp1252"),
        (["épanchement", "opacité"], "cp1252"),
    ],
)
@pytest.mark.parametrize("plain_rows_before", [0, 8000])
def test_labels_come_out_as_written(scans, labels, encoding, plain_rows_before):
    plain = "scans/0.png,plain,nothing to remark on in this picture\n" * plain_rows_before
    text = f"path,label,note\n{plain}scans/1.png,{labels[0]},\nscans/2.png,{labels[1]},\n"
    (touch(scans, ["scans/0.png"]) / "m.csv").write_bytes(text.encode(encoding))
    assert column(find_samples(scans / "m.csv"), "label")[-2:] == labels


@pytest.mark.parametrize("name", ["m.csv", "m.xlsx"])
@pytest.mark.parametrize(
    "content", [random.Random(0).randbytes(5000), bytes(500), b"PK\3\4broken", PLAIN.encode("utf-16")[:-1], b""]
)
def test_a_file_that_is_no_table_is_refused_by_name(scans, name, content):
    (scans / name).write_bytes(content)
    with pytest.raises(ChestlabError, match=name):
        find_samples(scans / name)


def test_a_workbook_with_broken_xml_is_refused(scans):
    workbook(a=[["path", "label"], ["1", "a"]]).save(scans / "good.xlsx")
    with ZipFile(scans / "good.xlsx") as good, ZipFile(scans / "m.xlsx", "w") as broken:
        for name in good.namelist():
            broken.writestr(name, good.read(name)[: -40 if "sheet1" in name else None])
    with pytest.raises(ChestlabError, match="cannot be read as a CSV or xlsx"):
        find_samples(scans / "m.xlsx")


def read_book(root, book, **options):
    touch(root, [f"{number}.png" for number in range(1, 7)])
    book.save(root / "m.xlsx")
    return find_samples(root / "m.xlsx", **options)


def test_merged_cells_hold_for_each_of_their_rows(tmp_path):
    rows = [["Our scans"], ["file", "label", "MRN"], [1, "a", 70], [2], [3], [4, "b", 71], [5, "b"], [6, "b"]]
    book = workbook(scans=rows)
    for cells in ("A1:C1", "B3:B5", "C3:C5", "C6:C7"):
        book["scans"].merge_cells(cells)
    table = read_book(tmp_path, book)
    assert [s.label + s.patient for s in table.samples] == ["a70", "a70", "a70", "b71", "b71", "b"]


NORTH = [["file", "label", "patient"], [1, "a", "p"], [2, "b", "q"]]
SOUTH = [["MRN", "Diagnosis", "Image"], ["r", "A", 3]]


def test_each_sites_sheet_is_read_once_and_hidden_ones_are_not(tmp_path):
    everything = [["file", "label"], [1, "a"], [2, "b"], [3, "a"]]
    book = workbook(All=everything, North=NORTH, South=SOUTH, Old=[["file", "label"], [1, "b"]], Notes=[["Hello"]])
    book["Old"].sheet_state = "hidden"
    table = read_book(tmp_path, book)
    assert [s[1:4] for s in table.samples] == [("A", "p", "North"), ("b", "q", "North"), ("A", "r", "South")]
    assert "Old (hidden), Notes" in said(table)
    assert column(read_book(tmp_path, book, where={"sheet": "south"}), "path") == ["3.png"]


def test_sheets_named_after_splits_give_the_split(tmp_path):
    table = read_book(tmp_path, workbook(Training=NORTH, Test=SOUTH))
    assert [(s.split, s.source) for s in table.samples] == [("train", ""), ("train", ""), ("test", "")]


def test_sheets_that_contradict_each_other_are_refused(tmp_path):
    with pytest.raises(ChestlabError, match=r"2 of First, 2 of Second give 1.png different labels.*where.sheet"):
        read_book(tmp_path, workbook(First=NORTH, Second=[["file", "label"], [1, "b"]]))


def test_lists_without_a_header_bring_their_siblings(tmp_path):
    touch(tmp_path, ["train/a.png", "train/b.png", "test/a.png"])
    (tmp_path / "train_v9.txt").write_text("7 a.png positive north\nCOVID 8 b.png negative south\n")
    (tmp_path / "test_v9.txt").write_text("9 a.png negative north\n")
    (tmp_path / "test_v8.txt").write_text("9 gone.png negative north\n")
    assert find_samples(tmp_path / "train_v9.txt").samples == [
        Sample("test/a.png", "negative", "9", "north", "test"),
        Sample("train/a.png", "positive", "7", "north", "train"),
        Sample("train/b.png", "negative", "COVID 8", "south", "train"),
    ]
    assert column(find_samples(tmp_path / "test_v9.txt"), "path") == ["test/a.png"]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("1.png 0\n2.png 1\n", ["0", "1"]),
        ("1.png,flu\n2.png,No Finding\n", ["flu", "No Finding"]),
        ("1.png flu\n2.png No Finding\n", ["flu", "No Finding"]),
        ("flu\tscans/1.png\nwell\tscans/2.png\n", ["flu", "well"]),
        ("1.png 2 10 20 300 400\n2.png 0 11 21 301 401\n", ["2", "0"]),
        ("1.png image\n2.png scan\n", ["image", "scan"]),
    ],
)
def test_the_label_in_a_list_without_a_header(scans, text, labels):
    (scans / "list.txt").write_text(text)
    assert column(find_samples(scans / "list.txt"), "label") == labels


def test_a_list_with_a_column_for_each_finding_needs_the_labels_number(scans):
    (scans / "list.txt").write_text("1.png 1 0 1\n2.png 1 1 0\n")
    with pytest.raises(ChestlabError, match=r"--data.columns.label"):
        find_samples(scans / "list.txt")
    assert column(find_samples(scans / "list.txt", columns=Columns(label="3")), "label") == ["0", "1"]
