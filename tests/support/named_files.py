"""Files of which only the names matter, as layouts are read before any picture is decoded."""

import csv
from collections import defaultdict

from openpyxl import Workbook


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def save_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def manifest(root, header, rows):
    """A CSV file whose first column names files that exist."""
    touch(root, [row[0] for row in rows])
    return save_csv(root / "m.csv", [header.split(","), *rows])


def workbook(**sheets):
    book = Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def groups(paths_and_ids):
    """The sets of paths that share an id."""
    found = defaultdict(set)
    for path, patient in paths_and_ids:
        found[patient or path].add(path)
    return sorted(map(sorted, found.values()))


def column(table, field):
    return [getattr(sample, field) for sample in table.samples]


def said(table):
    return " ".join(table.notices)
