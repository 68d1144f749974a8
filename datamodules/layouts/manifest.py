"""A table of the user's own, with a row per image."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from chestlab.datamodules.layouts.files import walk_images
from chestlab.datamodules.layouts.spreadsheet import read_columns
from chestlab.datamodules.samples import Sample, SampleTable, class_names, natural_order, split_name
from chestlab.errors import ChestlabError, bullet_list, some_of
from chestlab.settings import Settings

_PATIENT_HEADINGS = ["patient", "patient id", "subject", "subject id"]
_HEADINGS = {
    "path": ["path", "file", "filename", "file path", "image", "image path", "image name", "image id", "id"],
    "label": ["label", "class", "finding", "diagnosis", "category"],
    "patient": _PATIENT_HEADINGS,
    "source": ["source", "site", "hospital"],
    "split": ["split", "subset", "set"],
}
_BLANKS = {"na", "n/a", "#n/a", "nan", "null", "-", "--", "\u2013", "\u2014", "?"}


class Columns(Settings):
    """A manifest's headings, where they are not the usual ones."""

    path: str | None = None
    label: str | None = None
    patient: str | None = None
    source: str | None = None
    split: str | None = None


def read_manifest(manifest: Path, columns: Columns, labelled: bool, where: Mapping[str, str]) -> SampleTable:
    named = {key: [heading] for key, heading in columns.model_dump(exclude_none=True).items()}
    named |= {f"where.{heading}": [heading] for heading in where}
    # Some sets name their files after the patient and have no other column for them.
    headings = _HEADINGS | {"path": _HEADINGS["path"] + _PATIENT_HEADINGS} | named
    required = list(dict.fromkeys(["path", *(["label"] if labelled else []), *named]))
    rows = [
        (line, {key: "" if cell.casefold() in _BLANKS else cell for key, cell in row.items()})
        for line, row in read_columns(manifest, headings, required)
    ]
    for heading, values in where.items():
        wanted = {value.strip().casefold() for value in values.split(",")}
        rows = [(line, row) for line, row in rows if row[f"where.{heading}"].casefold() in wanted]
    notices = []
    if labelled and (unlabelled := [str(line) for line, row in rows if not row["label"]]):
        notices.append(f"Left out {len(unlabelled)} rows of the manifest without a label: lines {some_of(unlabelled)}.")
        rows = [(line, row) for line, row in rows if row["label"]]
    if not rows:
        raise ChestlabError(f"{manifest} lists no {'labelled ' if labelled else ''}images.")
    if "patient" not in named and all(row.get("patient") == row["path"] for _, row in rows):
        rows = [(line, row | {"patient": ""}) for line, row in rows]  # ids of files say nothing about patients
    return SampleTable(manifest.parent, "manifest", _samples(manifest, rows), notices)


def _samples(manifest: Path, rows: list[tuple[int, dict[str, str]]]) -> list[Sample]:
    finder = _FileFinder(manifest.parent)
    labels = class_names(_whole_number(row.get("label", "")) for _, row in rows)
    samples: dict[str, Sample] = {}
    problems = []
    for line, row in rows:
        given = row.get("split", "")
        split = "" if given.casefold() == "unused" else split_name(given)
        if given and not split and given.casefold() != "unused":
            problems.append(f"line {line}: the split '{given}' is not train, val or test")
        try:
            files = finder.find(row["path"])
        except ChestlabError as error:
            problems.append(f"line {line}: {error}")
            continue
        # Several files from one row are a series, and so one patient's.
        patient = row.get("patient") or (row["path"] if len(files) > 1 else "")
        for file in files:
            sample = Sample(file, labels[_whole_number(row.get("label", ""))], patient, row.get("source", ""), split)
            if samples.setdefault(file, sample) != sample:
                problems.append(f"line {line}: {file} is listed earlier with another label, patient, source or split")
    if problems:
        raise ChestlabError(f"{manifest} has rows that cannot be used:{bullet_list(problems)}")
    return sorted(samples.values(), key=lambda sample: natural_order(sample.path))


def _whole_number(label: str) -> str:
    return re.sub(r"^(\d+)[.,]0+$", r"\1", label)  # 1.0 is how a column with gaps comes back from pandas


class _FileFinder:
    """Finds what a row names: a path, a series' folder, or a name without its folder or extension."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, written: str) -> list[str]:
        if not written:
            raise ChestlabError("no file is named")
        written = written.replace("\\", "/")
        path = self._root / written
        if path.is_file():
            found = [path]
        elif path.is_dir():
            found = list(walk_images(path, []))
        else:
            found = self._by_ending.get(_folded(written.removeprefix("./")), [])
            if len(found) > 1:
                raise ChestlabError(f"'{written}' could be {some_of(map(self._relative, found), 3)}")
        if not found:
            raise ChestlabError(f"'{written}' was not found beneath {self._root}")
        return [self._relative(path) for path in found]

    def _relative(self, path: Path) -> str:
        return Path(os.path.relpath(path, self._root)).as_posix()

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in walk_images(self._root, []):
            parts = _folded(self._relative(path)).split("/")
            for ending in ("/".join(parts[start:]) for start in range(len(parts))):
                for name in {ending, re.sub(r"(\.nii)?\.\w+$", "", ending)}:
                    index[name].append(path)
        return index


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
