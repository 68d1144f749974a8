"""Reading a reviewer's corrections, and applying them to a set."""

import pandas as pd
import pytest

from chestlab.datamodules.corrections import Corrections, read_corrections
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import Columns, find_samples
from chestlab.datamodules.readers import Preprocessing
from chestlab.errors import ChestlabError
from tests.support.files import write_pictures

KINDS = {"class": {}, "findings": {"findings": True}, "number": {"target": "number"}}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    names = ["a.png", "b.png", "c.png", "=d.png"]
    folder = write_pictures(tmp_path_factory.mktemp("corrected"), names)
    labels = {"class": ["Well", "=Ill"] * 2, "findings": ["Mass|Edema", "No Finding", "Mass", "Edema"]}
    pd.DataFrame({"file": names, **labels, "number": [1, 2, 3, 4]}).to_csv(folder / "list.csv", index=False)
    tables = {
        kind: find_samples(folder / "list.csv", columns=Columns(label=kind), **one) for kind, one in KINDS.items()
    }
    return {kind: load_images(table, Preprocessing(image_size=32)) for kind, table in tables.items()}


def corrected(images, text, tmp_path):
    file = tmp_path / "corrections.csv"
    file.write_text(text)
    corrections = Corrections(file, read_corrections(file), images)
    return corrections.applied_to(images).rows.set_index("path"), corrections.notices


@pytest.mark.parametrize(
    ("kind", "typed", "label"),
    [
        ("class", "'=ill", "=Ill"),
        ("findings", "mass? | EDEMA", "Edema|Mass?"),
        ("findings", "no finding", "No Finding"),
        ("number", "2,50", "2.5"),
    ],
)
def test_a_typed_label_takes_the_sets_own_spelling(sets, tmp_path, kind, typed, label):
    rows, _ = corrected(sets[kind], f"My review\n\nPath;Label\n./a.png;{typed}\n", tmp_path)
    assert rows.loc["a.png", "label"] == label
    assert (rows["label"] != rows["listed_label"]).sum() == 1


def test_an_id_wins_over_a_path_and_a_prediction_counts_as_seen_unless_the_file_denies_it(sets, tmp_path):
    ids = sets["class"].rows.set_index("path")["id"]
    text = f"id,path,label,leave_out,prediction_seen\n{ids['b.png']},moved.png,Well,FALSE,no\n"
    text += ",c.png,,yes,\n,gone.png,Well\n"
    rows, notices = corrected(sets["class"], text, tmp_path)
    assert rows.loc["b.png", ["label", "split", "prediction_seen"]].tolist() == ["Well", "", False]
    assert rows.loc["c.png", ["label", "split", "prediction_seen"]].tolist() == ["Well", "unused", True]
    assert "gone.png" in notices[1]


@pytest.mark.parametrize(
    ("kind", "text", "error"),
    [
        ("class", "path,label\na.png,Wel\n", "line 2: 'Wel' is not one of =Ill, Well. Did you mean 'Well'"),
        ("class", "path,label\na.png,Well\na.png,=Ill\n", "line 3: it contradicts line 2"),
        ("class", "path,label\nz.png,Well\n", "names no image"),
        ("class", "path,leave_out\na.png,maybe\n", "line 2: leave_out"),
        ("class", "path,leave_out\na.png,x\nc.png,x\n", "leaves no image of Well"),
        ("class", "file,verdict\na.png,Well\n", "needs the columns"),
        ("number", 'path,label\na.png,"1,250"\n', "could be more than one"),
    ],
)
def test_what_cannot_be_applied_is_refused_with_its_line(sets, tmp_path, kind, text, error):
    with pytest.raises(ChestlabError, match=error):
        corrected(sets[kind], text, tmp_path)
