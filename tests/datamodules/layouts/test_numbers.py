"""Reading a number for each image."""

import pandas as pd
import pytest

from chestlab.datamodules.label_kinds import NumberLabels
from chestlab.datamodules.layouts import Columns, Selection, find_samples
from chestlab.datamodules.layouts.numbers import parse_number
from chestlab.datamodules.sets import find_sets
from chestlab.errors import ChestlabError, Concern

SCORE = {"columns": Columns(label="Score")}
NUMBER = SCORE | {"target": "number"}


def manifest(folder, scores, paths=None, **columns):
    paths = paths or [f"{number}.png" for number in range(len(scores))]
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    pd.DataFrame({"File": paths, "Score": scores, **columns}).to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


def labels(table):
    return [sample.label for sample in table.samples]


@pytest.mark.parametrize(
    ("cell", "value"),
    [("-15", -15), ("\u22120.5", -0.5), (".5", 0.5), ("2,5", 2.5), ("0,125", 0.125), ("1.000", 1), ("1e-3", 0.001)]
    + [("058Y", 58), ("58y", 58), ("006M", 0.5), ("+3", 3)]
    + [(cell, None) for cell in ("", "mild", "90+", "1,250", "1.2.3", "inf", "1e99", "3 cm", "5M", "1_0")],
)
def test_a_cell_is_a_number_only_if_it_has_one_reading(cell, value):
    assert parse_number(cell) == value


def test_numbers_get_one_spelling_and_blanks_are_left_out(tmp_path):
    table = find_samples(manifest(tmp_path, ["-1", "0", "1.0", "", "n/a", "unknown", "058Y", "-0.0", "2,50"]), **NUMBER)
    assert (labels(table), table.label_kind) == (["-1", "0", "1", "58", "0", "2.5"], NumberLabels("Score"))
    assert "Left out 3 of the manifest's rows, which have no Score: lines 5, 6, 7." in table.notices


def test_other_cells_settle_what_a_comma_means(tmp_path):
    assert labels(find_samples(manifest(tmp_path, ["1,250", "0,5"]), **NUMBER)) == ["1.25", "0.5"]
    with pytest.raises(ChestlabError, match=r"could be 1250 or 1\.250"):
        find_samples(manifest(tmp_path, ["1,250", "980", "990"]), **NUMBER)


def test_text_is_refused_by_its_line_unless_it_is_mapped_or_skipped(tmp_path):
    path = manifest(tmp_path, ["1", "2", "90+", "3"])
    with pytest.raises(ChestlabError, match=r"line 4: Score is '90\+', which is not a number"):
        find_samples(path, **NUMBER)
    assert labels(find_samples(path, **NUMBER, map={"90+": 90})) == ["1", "2", "90", "3"]
    assert [row.label for row in find_samples(path, **NUMBER, skip_bad=True).skipped] == ["90+"]
    with pytest.raises(ChestlabError, match=r"the column 'Score' .* holds text such as mild, severe"):
        find_samples(manifest(tmp_path, ["mild", "severe", "1"]), **NUMBER, skip_bad=True)


def test_many_numbers_are_no_classes_unless_the_user_says_so(tmp_path):
    path = manifest(tmp_path, [f"{number % 12:03}Y" for number in range(48)])
    with pytest.raises(ChestlabError, match=r"'Score' .* 12 different numbers, from 0 to 11.* --data.target number"):
        find_samples(path, **SCORE)
    assert len(set(labels(find_samples(path, **SCORE, target="classes")))) == 12
    assert len(set(labels(find_samples(manifest(tmp_path, [0, 1, 2, 3] * 9), **SCORE)))) == 4


def test_readers_are_averaged(tmp_path):
    path = manifest(tmp_path, [1, 2, 7, ""], ["a.png", "a.png", "b.png", "b.png"], Reader=list("xyxy"))
    assert labels(find_samples(path, **NUMBER)) == ["1.5", "7"]


def test_a_code_for_unknown_is_pointed_out_and_can_be_left_out(tmp_path):
    path = manifest(tmp_path, [-999, *range(20, 60)])
    (concern,) = (one for one in find_samples(path, **NUMBER).notices if isinstance(one, Concern))
    assert "--map='-999='" in concern
    assert labels(find_samples(path, **NUMBER, map={"-999": None})) == list(map(str, range(20, 60)))


def test_patients_are_found_in_paths_though_each_has_a_value_of_their_own(tmp_path):
    paths = [f"AB{100 + number // 2}/{'pa' if number % 2 else 'ap'}.png" for number in range(40)]
    table = find_samples(manifest(tmp_path, [number / 3 for number in range(40)], paths), **NUMBER)
    assert len({sample.patient for sample in table.samples} - {""}) == 20


def test_folders_may_be_named_by_their_number_and_join_a_manifest(tmp_path):
    for path in ("graded/0/a.png", "graded/1.5/b.png", "named/mild/a.png", "named/2/b.png"):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch()
    table = find_sets([manifest(tmp_path / "listed", [-3, 3]), tmp_path / "graded"], Selection(**NUMBER))
    assert (labels(table), table.number) == (["-3", "3", "0", "1.5"], "Score")
    with pytest.raises(ChestlabError, match="has the labels mild"):
        find_samples(tmp_path / "named", target="number")


def test_ranges_hold_about_equally_many_and_never_divide_a_value():
    ranges = NumberLabels("age").strata(pd.Series(map(str, range(-100, 100))))
    assert (ranges.nunique(), ranges[0], ranges.value_counts().max()) == (5, "-100 to -62", 41)
    assert NumberLabels("grade").strata(pd.Series(["0"] * 90 + ["1", "2"] * 5)).unique().tolist() == ["0", "1 to 2"]
