"""What the table's own columns predict."""

import numpy as np
import pandas as pd
import pytest

import chestlab
from chestlab.datamodules.audit.columns import TableColumns
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import Columns, find_samples
from chestlab.datamodules.readers import Preprocessing
from tests.support.files import write_pictures

COUNT = 80


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    """Nine in ten of the films from intensive care are AP, and so are one in ten of the others."""
    names, number = [f"{n}.png" for n in range(COUNT)], np.arange(COUNT)
    folder, is_ill = write_pictures(tmp_path_factory.mktemp("ward"), names), number % 2 == 1
    rows = {"file": names, "label": np.where(is_ill, "icu", "ward"), "patient": number, "site": "one"}
    rows |= {"Aufnahme": np.where(is_ill ^ (number % 20 < 2), "AP", "PA"), "Patient's Sex": list("FFMM") * 20}
    rows |= {"Age (years)": 20 + number, "Stage": number % 3, "Days": 100 * is_ill + number % 7}
    pd.DataFrame(rows).to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


def test_columns_are_found_by_heading_or_content_and_only_if_they_vary(ward):
    columns = TableColumns(load_images(find_samples(ward), Preprocessing(image_size=32)))
    assert columns.headings == {"view": "Aufnahme", "sex": "Patient's Sex", "age": "Age (years)"}


def test_a_column_guesses_a_number_and_is_dropped_where_its_values_are_new(ward):
    table = find_samples(ward, columns=Columns(label="Days"), target="number")
    images = load_images(table, Preprocessing(image_size=32))
    columns = TableColumns(images)
    guess = columns.baselines([(images, images)])["view"](images, images)
    assert np.median(np.abs(guess - images.rows["label"].astype(float))) < 4
    is_ap = (columns.values["view"] == "AP").to_numpy()
    assert list(columns.baselines([(images.where(is_ap), images.where(~is_ap))])) == ["sex", "age", "table"]


def test_the_audit_names_the_column_that_gives_the_class_away(ward, tmp_path):
    audit = chestlab.audit(ward, out=tmp_path)
    assert (audit.shortcuts.view, audit.shortcuts.site) == (pytest.approx(0.9), None)
    assert audit.shortcuts.sex < 0.6
    (problem,) = [one.text for one in audit.findings if one.kind == "column"]
    assert "90% of the time from the column 'Aufnahme' alone" in problem
    assert "Aufnahme" in (tmp_path / "audit.html").read_text()
