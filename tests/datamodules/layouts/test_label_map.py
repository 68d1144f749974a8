"""`data.map`."""

import pytest

from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.layouts.label_map import LabelMap
from chestlab.errors import ChestlabError

FINDINGS = ["Effusion", "Mass", "Pneumonia"]
LABELS = ["No Finding", "Mass", "Mass|Pneumonia", "Effusion|Mass", "Mass?", "Pneumonia|Mass?"]


@pytest.mark.parametrize(
    ("mapping", "expected", "findings"),
    [
        ({"No Finding": ["healthy"], "*": ["ill"]}, ["healthy", "ill", "ill", "ill", None, "ill"], []),
        ({"pneumonia": ["p"], "*": ["rest"]}, ["rest", "rest", "p", "rest", "rest", "p"], []),
        ({"No Finding": ["h"], "Pneumonia": ["p"], "*": []}, ["h", None, "p", None, None, "p"], []),
        ({"No Finding": ["h"], "Pneumonia": ["p"], "Mass": ["m"]}, ["h", "m", None, "m", None, None], []),
        (
            {"Mass": ["x"], "Effusion": ["x"]},
            ["No Finding", "x", "Pneumonia|x", "x", "x?", "Pneumonia|x?"],
            ["Pneumonia", "x"],
        ),
    ],
)
def test_a_map_of_findings(mapping, expected, findings):
    new = LabelMap(mapping).apply(LABELS, FINDINGS, None)
    assert ([new.labels[label] for label in LABELS], new.findings) == (expected, findings)


def test_a_map_of_classes_swaps_merges_and_gives_undecided_images_no_class():
    new = LabelMap({"a": ["b"], "B": ["a"], "c": [], "*": ["a"]}).apply(["a", "b", "c", "d", "todo", ""], [], None)
    assert new.labels == {"a": "b", "b": "a", "c": None, "d": "a", "todo": "todo", "": ""}


@pytest.mark.parametrize(
    "mapping", [{"a": ["b", "c"]}, {"a": ["b"], "A": ["c"]}, {"*": []}, {"a": ["healthy"], "*": ["ill"]}]
)
def test_a_map_that_cannot_be_meant_is_refused(mapping):
    with pytest.raises(ChestlabError, match="The map"):
        LabelMap(mapping).apply(["a", "normal"], [], None)


def test_a_row_that_the_map_leaves_out_needs_no_file(tmp_path):
    rows = {
        "1.png": "COVID-19",
        "2.png": '"COVID-19, ARDS"',
        "3.png": "No Finding",
        "4.png": "ARDS",
        "gone.png": "SARS",
    }
    for name in list(rows)[:-1]:
        (tmp_path / name).write_bytes(b"x")
    (tmp_path / "m.csv").write_text("path,label\n" + "".join(f"{name},{label}\n" for name, label in rows.items()))
    table = find_samples(tmp_path / "m.csv", map={"covid-19": "ill", "No Finding": "healthy", "*": None})
    assert [(one.path, one.label) for one in table.samples] == [
        ("1.png", "ill"),
        ("2.png", "ill"),
        ("3.png", "healthy"),
    ]
    assert not table.findings
