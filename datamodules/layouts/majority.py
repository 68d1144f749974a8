"""One label for an image that several readers have labelled, each in a row of their own."""

import re
from collections import Counter, defaultdict

from chestlab.datamodules.findings import as_label
from chestlab.datamodules.layouts.entries import Entries, Entry
from chestlab.datamodules.samples import class_key
from chestlab.errors import some_of

_READER = re.compile(r"(rad|radiologist|reader|rater|annotator|labell?er|observer|reviewer|grader)(id|no|name)?")
_NOT_USED = "a label that is not used"

Votes = set[tuple[str, str, str]]  # of one image: a reader, a finding, and `present`, `absent` or `unknown`


def name_readers(entries: Entries, rows: list[Entry], notices: list[str]) -> list[str]:
    """Set the `reader` of each of `rows`, if a column of `entries` shows that some image has several readers.

    Returns:
        A list with that column's key, or an empty one. A sentence on it is appended to `notices`.
    """
    for key in filter(_READER.fullmatch, entries.unused_headings):
        readers = Counter(image for image, _ in {(row.image, class_key(row.cell(key))) for row in rows})
        if shared := sum(count > 1 for count in readers.values()):
            for row in rows:
                row.reader = class_key(row.cell(key))
            notices.append(
                f"{shared} images have several readers in the column {entries.headings[key]}. Each has the labels "
                "that a majority of its readers gave. --data.majority false counts every row."
            )
            return [key]
    return []


def rows_of_majority(entries: Entries, rows: list[Entry]) -> list[Entry]:
    """Return those of `rows` whose class more than half of the image's readers gave.

    The rows of an image without a majority are recorded in `entries` as bad.
    """
    if not any(row.reader for row in rows):
        return rows
    votes: dict[tuple[str, ...], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for row in rows:
        votes[row.image][row.label].add(row.reader)
    # A reader still counts when the map or the choice of classes has dropped their row.
    voted = {(row.image, row.reader) for row in rows}
    for row in entries.rows:
        if row.reader and row.label and (row.image, row.reader) not in voted:
            votes[row.image][_NOT_USED].add(row.reader)
    kept = []
    for row in rows:
        by_label = votes[row.image]
        half = len(set().union(*by_label.values())) / 2
        if len(by_label[row.label]) > half:
            kept.append(row)
        elif max(map(len, by_label.values())) <= half:
            entries.bad.append((row, f"the readers of {row.path} have no majority: {some_of(by_label)}"))
    return kept


def findings_of_majority(votes: Votes, findings: set[str]) -> str:
    """Return an image's label from its readers' `votes` on `findings`.

    A finding is present or absent if more than half of the readers say so, and otherwise unknown.
    """
    half = len({reader for reader, _, _ in votes}) / 2
    seen = Counter(name for _, name, state in votes if state == "present")
    possible = Counter(name for _, name in {(reader, name) for reader, name, state in votes if state != "absent"})
    present = {name for name in findings if seen[name] > half}
    return as_label(present, {name for name in findings - present if possible[name] >= half})
