"""Running every check on a set."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from chestlab.datamodules.audit.columns import TableColumns
from chestlab.datamodules.audit.overlap import Overlap, overlaps_of
from chestlab.datamodules.audit.problems import list_problems
from chestlab.datamodules.audit.shortcuts import border, cross_validate, file_properties, make_folds, thumbnail_lookup
from chestlab.datamodules.duplicates.kept import kept_duplicate_sets, kept_matches
from chestlab.datamodules.duplicates.search import duplicates_within
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.site_classes import site_gives_away
from chestlab.datamodules.splits.groups import find_groups
from chestlab.storage import FORMAT


@dataclass(frozen=True)
class Audit:
    """The result of an audit, with the row numbers that its report needs to show examples."""

    content: dict[str, Any]  # audit.json
    duplicate_rows: list[np.ndarray]  # the rows of each set in content["duplicates"]
    similar_rows: list[np.ndarray]  # likewise for content["similar"]
    matches: np.ndarray  # for each row, its duplicate's row in the second set, or -1
    overlaps: list[Overlap]  # as in content["shared_between_sets"]


def audit_images(images: ImageSet, against: ImageSet | None = None) -> Audit:
    """Check a set for unreadable files, duplicates, leaks between splits, and shortcuts to its labels.

    Args:
        images: The set to check.
        against: A second set in which to look for duplicates of its images.

    Returns:
        The figures, and the problems that they reveal.
    """
    sets = kept_duplicate_sets(images)
    groups = find_groups(images, sets)
    images = images.assign(group=groups.names)
    rows = images.rows
    paths, labels = rows["path"].to_numpy(), rows["label"].to_numpy()

    duplicate_numbers = duplicates_within(sets, images.thumbnails, images.pixels, images.boxes)
    duplicates = _members_of(duplicate_numbers, labels)
    similar = [members for members in _members_of(sets, labels) if len(set(duplicate_numbers[members])) > 1]
    matches = kept_matches(images.thumbnails, against.thumbnails, images.cache) if against else np.full(len(rows), -1)
    other_paths = against.rows["path"].to_numpy() if against else paths
    overlaps = overlaps_of(images, duplicate_numbers, sets)
    given = rows[rows["split"] != ""]
    crossing = given[given.groupby("group")["split"].transform("nunique") > 1]
    sizes = rows["width"].astype(str) + "x" + rows["height"].astype(str)

    content = {
        "format": FORMAT,
        "layout": images.table.layout,
        "synthetic": images.table.synthetic,
        "kept_together": groups.kept_together,
        "counts": {
            "images": len(rows),
            "groups": rows["group"].nunique(),
            "by_class": count(rows["label"]),
            "by_split": _count_by_class(rows, "split"),
            "by_source": _count_by_class(rows, "source"),
            "by_set": count(images.set_names) if images.table.sets else {},
        },
        "sizes": count(sizes),
        "modes": count(rows["format"].astype(str) + " " + rows["mode"].astype(str)),
        "unreadable": list(images.unreadable),
        "unreadable_reasons": images.unreadable,
        "duplicates": [paths[members].tolist() for members in duplicates],
        "similar": [paths[members].tolist() for members in similar],
        "conflicting_labels": [paths[members].tolist() for members in duplicates if _disagree(labels[members])],
        "shared_with_second_set": [[paths[row], other_paths[matches[row]]] for row in np.flatnonzero(matches >= 0)],
        "shared_between_sets": [one.as_json(paths) for one in overlaps],
        "given_split_leaks": [members.tolist() for _, members in crossing.groupby("group")["path"]],
        **_baselines(images.where(labels != "")),
        "notices": images.table.notices + images.notices + groups.notices,
    }
    if against and against.unreadable:
        content["notices"].append(f"{len(against.unreadable)} files of the second set cannot be read; audit it too.")
    problems = list_problems(content, site_gives_away(rows, images.table.label_kind))
    return Audit(content | {"findings": problems}, duplicates, similar, matches, overlaps)


def _disagree(labels: np.ndarray) -> bool:
    """An image without a label contradicts nothing."""
    return len(set(labels) - {""}) > 1


def _members_of(sets: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each set of duplicates that has several. Sets with conflicting labels come first."""
    repeated = np.flatnonzero(np.bincount(sets)[sets] > 1)
    found = [repeated[members] for members in pd.Series(repeated).groupby(sets[repeated]).indices.values()]
    return sorted(found, key=lambda members: (not _disagree(labels[members]), members[0]))


def _baselines(images: ImageSet) -> dict[str, Any]:
    grouped, random = make_folds(images, images.rows["group"]), make_folds(images, images.rows["id"])
    if grouped is None or random is None:
        return {"leakage": None, "shortcuts": None}
    columns = TableColumns(images)
    of_columns = columns.baselines([(images.where(grouped != n), images.where(grouped == n)) for n in set(grouped)])
    return {
        "shortcut_columns": {key: heading for key, heading in columns.headings.items() if key in of_columns},
        "leakage": {
            "random": cross_validate(thumbnail_lookup, images, random),
            "grouped": cross_validate(thumbnail_lookup, images, grouped),
        },
        "shortcuts": {
            "chance": 1 / len(images.classes),
            "border": cross_validate(border, images, grouped),
            "file_properties": cross_validate(file_properties, images, grouped),
            **{key: cross_validate(baseline, images, grouped) for key, baseline in of_columns.items()},
        },
    }


def count(values: pd.Series) -> dict[str, int]:
    """Return how often each of `values` occurs, leaving out empty strings."""
    return values[values != ""].value_counts().to_dict()


def _count_by_class(rows: pd.DataFrame, column: str) -> dict[str, dict[str, int]]:
    """Count the labels in `rows` for each value of `column` that is not empty."""
    return {name: count(labels) for name, labels in rows[rows[column] != ""].groupby(column)["label"]}
