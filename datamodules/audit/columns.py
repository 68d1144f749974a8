"""Baselines that guess a label from the table alone: from an image's site and view, and the patient's sex and age.

A network can read each of these from the pixels. If one of them predicts the label, it can score without the disease.
"""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge

from chestlab.datamodules.attributes import SITE, attributes_of, column_of, subgroups, subgroups_of
from chestlab.datamodules.audit.shortcuts import Baseline
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.layouts.vocabulary import mostly, view_kind

TOGETHER = "table"  # the key of the baseline that has all the columns

_OF_PATIENT = "(patients?|subject|pat|pt)?"
# Patterns for a `heading_key`.
_HEADINGS = {
    "view": r"(image|xray|cxr)?(view|projection)(position|pos|code|type)?|appa|paap|projektion",
    "sex": rf"{_OF_PATIENT}(sex|gender|sexe|sexo|geschlecht)(atbirth|mf)?|(is)?(fe)?male|性别",
    "age": rf"{_OF_PATIENT}(age|alter|edad|âge)(at[a-z]+|(in)?(y|yrs?|years|months|days)|group|band|range)?|年龄",
}


class TableColumns:
    """The site, view, sex and age of a set's images, as far as its table has them and they vary.

    Attributes:
        headings: The heading of each such column, by the keys `site`, `view`, `sex` and `age`.
        values: A column for each of those keys and a row for each image's id. Ages are in bands.

    Args:
        images: The set.
    """

    def __init__(self, images: ImageSet) -> None:
        found = {SITE: (SITE, sites)} if (sites := subgroups_of(images, []).get(SITE)) is not None else {}
        for key, heading in _find_headings(attributes_of(images)).items():
            values = subgroups(column_of(images, heading, "The baseline"))
            if (values.value_counts() > 0).sum() > 1:
                found[key] = heading, values
        self.headings = {key: heading for key, (heading, _) in found.items()}
        self.values = pd.DataFrame({key: values for key, (_, values) in found.items()}, pd.Index(images.rows["id"]))

    def baselines(self, folds: list[tuple[ImageSet, ImageSet]]) -> dict[str, Baseline]:
        """Return a baseline for each column by its key, and one for all together if there are several.

        `folds` are the pairs of a training and a test set. A column is left out if a test set has none of the values
        that its training set has, as with a site that is left out.
        """

        def is_known(key: str, train: ImageSet, test: ImageSet) -> bool:
            known, asked = (self._of(images)[key] for images in (train, test))
            return known.nunique() > 1 and bool(asked.isin(known.unique()).any())

        keys = [key for key in self.headings if all(is_known(key, *fold) for fold in folds)]
        each: dict[str, Baseline] = {key: partial(self._by_column, key) for key in keys}
        return each | {TOGETHER: partial(self._by_all, keys)} if len(keys) > 1 else each

    def _of(self, images: ImageSet) -> pd.DataFrame:
        return self.values.loc[images.rows["id"]].reset_index(drop=True)

    def _by_column(self, key: str, train: ImageSet, test: ImageSet) -> np.ndarray:
        """Guess the class that has the largest share of its images at that value, or that value's median number."""
        known, asked = (self._of(images)[key].astype(object) for images in (train, test))
        labels = train.rows["label"]
        if train.table.label_kind.are_numbers:
            numbers = labels.astype(float)
            return asked.map(numbers.groupby(known).median()).fillna(numbers.median()).to_numpy()
        counts = labels.groupby([known, labels]).size().unstack(fill_value=0)
        shares = counts / counts.sum()
        return asked.map(shares.idxmax(axis=1)).fillna(shares.columns[0]).to_numpy(str)

    def _by_all(self, keys: list[str], train: ImageSet, test: ImageSet) -> np.ndarray:
        known, asked = (pd.get_dummies(self._of(images)[keys]).to_numpy(float) for images in (train, test))
        if train.table.label_kind.are_numbers:
            return Ridge().fit(known, train.rows["label"].to_numpy(float)).predict(asked)
        names, numbers = np.unique(train.rows["label"].to_numpy(str), return_inverse=True)
        if len(names) == 1:
            return names.repeat(len(test))
        return names[LogisticRegression(class_weight="balanced", max_iter=1000).fit(known, numbers).predict(asked)]


def column_title(key: str, headings: Mapping[str, str]) -> str:
    """Return what a sentence calls the baseline `key`, such as "the column 'View'". `headings` are its columns'."""
    if key == TOGETHER:
        *others, last = headings
        return f"the table's {', '.join(others)} and {last}"
    return "the site" if key == SITE else f"the column '{headings[key]}'"


def _find_headings(attributes: pd.DataFrame) -> dict[str, str]:
    found = {}
    for key, pattern in _HEADINGS.items():
        named = [heading for heading in attributes if re.fullmatch(pattern, heading_key(heading))]
        if key == "view":  # views have well-known names, so their column is found under any heading
            named += [heading for heading, cells in attributes.items() if heading != SITE and _holds_views(cells)]
        if named:
            found[key] = named[0]
    return found


def _holds_views(cells: pd.Series) -> bool:
    commonest = cells[cells != ""].value_counts().index[:5]
    return len(commonest) > 1 and mostly(view_kind(one) in ("frontal", "lateral") and len(one) > 1 for one in commonest)
