"""Several findings for an image, in the three ways that tables give them."""

import numpy as np
import pandas as pd
import pytest

from chestlab.datamodules.findings import rarest_findings, truth_of
from chestlab.datamodules.layouts import find_samples
from chestlab.errors import ChestlabError
from tests.support.files import write_pictures

TRUTH = [[1, 1], [1, 1], [1, 1], [1, 0], [0, 1], [0, 0]]


@pytest.fixture
def read(tmp_path):
    write_pictures(tmp_path, [f"{name}.png" for name in "abcdef"])

    def read(text, **options):
        (tmp_path / "list.csv").write_text(text.replace(" / ", "\n"))
        table = find_samples(tmp_path / "list.csv", **options)
        return table.findings, truth_of(pd.Series([one.label for one in table.samples]), table.findings).tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        "file,label / a,Edema|Mass / b,Mass|Edema / c,Edema | mass / d,Edema / e,Mass / f,No Finding",
        'file,label / a,"Edema, Mass" / b,Mass+Edema / c,Edema;Mass / d,Edema / e,Mass / f,normal',
        """file,label / a,"['Edema', 'Mass']" / b,"[Mass,Edema]" / c,"[Edema,Mass]" / d,['Edema'] / e,[Mass] / f,[]""",
        "file,label / a,Edema / a,Mass / b,Mass / b,Edema / c,Edema / c,Mass / c,Mass / d,Edema / e,Mass / f,none",
        "Path,Sex,No Finding,Edema,Mass / a,1,,1.0,1.0 / b,0,,1,1 / c,1,,1,1 / d,1,,1.0,0.0 / e,0,,,1.0 / f,0,1.0,,",
    ],
    ids=["bars", "commas", "lists", "rows", "columns"],
)
def test_each_way_of_writing_findings_reads_the_same(read, text):
    assert read(text) == (["Edema", "Mass"], TRUTH)


@pytest.mark.parametrize(
    ("options", "row"),
    [({}, [-1, 0]), ({"uncertain": "present"}, [1, 0]), ({"uncertain": "absent", "unmentioned": "unknown"}, [0, -1])],
)
def test_uncertain_and_blank_values_follow_the_policy(read, options, row):
    assert read("Path,Edema,Mass / a,-1.0, / b,1.0,0 / c,0,1.0", **options)[1][0] == row


def test_a_typing_error_is_named_and_loses_no_finding(read):
    text = "Path,Edema,Mass,Hernia / a,1,1,0 / b,\u22121,1,1 / c,0,0,{}"
    assert read(text.format(0)) == (["Edema", "Hernia", "Mass"], [[1, 0, 1], [-1, 1, 1], [0, 0, 0]])
    with pytest.raises(ChestlabError, match="line 4: Hernia is 'o'"):
        read(text.format("o"))


def test_one_image_listed_with_two_classes_is_still_a_mistake(read):
    with pytest.raises(ChestlabError, match=r"give a\.png different labels"):
        read("file,label / a,covid / a,normal / b,covid / c,normal")


def test_naming_findings_keeps_every_image_and_naming_a_healthy_class_does_not(read):
    text = "file,label / a,Edema|Mass / b,Hernia / c,Edema / d,Mass / e,No Finding"
    assert read(text, classes=["mass", "edema"]) == (["Edema", "Mass"], [[1, 1], [0, 0], [1, 0], [0, 1], [0, 0]])
    assert read(text, classes=["Edema", "No Finding"])[0] == []


def test_a_split_is_balanced_by_the_rarest_finding_that_is_not_tiny():
    labels = pd.Series(np.repeat(["Common", "Common|Rare", "Common|Tiny", "No Finding"], [50, 12, 2, 30]))
    assert rarest_findings(labels, ["Common", "Rare", "Tiny"]).value_counts().to_dict() == {
        "Common": 52,
        "No Finding": 30,
        "Rare": 12,
    }
