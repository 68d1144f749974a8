"""Folders with a table beside them."""

import pytest

from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.layouts.class_folders import NoClassFoldersError
from chestlab.errors import ChestlabError
from tests.support.named_files import column, said, save_csv, touch


def download(root, folders, header, cells):
    """24 images dealt to `folders` in turn, and a table with `cells(number)` for each."""
    touch(root, [f"{folders[number % len(folders)]}/f{number}.png" for number in range(24)])
    save_csv(root / "table.csv", [header.split(","), *([f"f{number}.png", *cells(number)] for number in range(24))])
    return root


@pytest.mark.parametrize(
    ("folders", "header"),
    [
        (["images_001/images", "images_002/images"], "Image Index,Finding Labels"),
        ([f"train/patient{number}/study1" for number in range(8)], "Path,Edema"),
        (["north", "south"], "file,diagnosis"),
        (["films"], "file,diagnosis"),
        ([str(1000 + number) for number in range(24)], "file,label"),
        (["x/AB12", "x/CD34", "x/EF56"], "file,Target"),
    ],
)
def test_a_downloads_folders_are_no_classes(tmp_path, folders, header):
    download(tmp_path / "wrapper", folders, header, lambda number: [number // 12])
    for given in (tmp_path, tmp_path / "wrapper"):
        with pytest.raises(ChestlabError, match=r"not seem to be classes.*table\.csv"):
            find_samples(given)


def test_naming_the_folders_makes_them_classes(tmp_path):
    download(tmp_path, ["north", "south"], "file,label", lambda number: [number // 12])
    assert len(find_samples(tmp_path, classes=["north", "south"]).samples) == 24
    with pytest.raises(ChestlabError, match=r"table\.csv"):
        find_samples(tmp_path, classes=["0", "1"])


@pytest.mark.parametrize(
    ("header", "cells", "notice"),
    [
        ("file,label", lambda number: [["Flu", "Well"][number % 2]], ""),
        ("file,x,y", lambda number: [number, number], ""),
        ("file,label", lambda number: [number % 2], "other labels in table.csv"),
        ("file,label", lambda number: [["flu a", "well", "flu b", "well"][number % 4]], "other labels"),
        ("file,category,ill", lambda number: [number // 12, number % 2], "other labels"),
        ("file,MRN", lambda number: [number // 4], "patient ids in table.csv"),
    ],
)
def test_class_folders_stay_beside_a_table_that_does_not_contradict_them(tmp_path, header, cells, notice):
    download(tmp_path, ["flu", "well"], header, cells)
    (tmp_path / "broken.xlsx").write_bytes(b"PK\0\1")
    table = find_samples(tmp_path)
    assert column(table, "label") == ["flu"] * 12 + ["well"] * 12
    assert notice in said(table) if notice else not table.notices


@pytest.mark.parametrize("folder", ["patient{}", "sub-0{}/ct", "batch_{}", "subset{}"])
def test_patients_and_batches_are_no_classes_even_without_a_table(tmp_path, folder):
    with pytest.raises(NoClassFoldersError, match="no class folders"):
        find_samples(touch(tmp_path, [f"{folder.format(number)}/1.png" for number in range(3)]))
