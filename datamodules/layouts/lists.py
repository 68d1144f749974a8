"""Text files without a header: `patient file label source` on each line, or just the files of one split."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from chestlab.datamodules.layouts.columns import Columns
from chestlab.datamodules.layouts.patient_names import bare_name
from chestlab.datamodules.layouts.spreadsheet import DELIMITERS, Row, Sheet, clean
from chestlab.datamodules.layouts.vocabulary import has_digit, mostly, words
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.samples import SPLITS, Sample, split_name
from chestlab.errors import ChestlabError, some_of
from chestlab.text import read_text

_IMAGE_NAME = re.compile(r"[^\t]+\.(png|jpe?g|tiff?|bmp|webp|gif|dcm|dicom|ima|nii|nii\.gz|mh[ad]|nrrd)", re.IGNORECASE)


def read_lists(manifest: Path) -> tuple[list[Sheet], Columns]:
    """Read the text list `manifest`, together with its `siblings`.

    Returns:
        A sheet for each file, with the columns' numbers as headings, and a guess at which column has which role. There
        are no sheets if the file is not a list of images.

    Raises:
        ChestlabError: If the file is not text, or a line with spaces between its cells names no image.
    """
    if not (rows := _rows(manifest)):
        return [], Columns()
    lists = {manifest.name: rows}
    for sibling in siblings(manifest):
        if more := _rows(sibling):
            lists[sibling.name] = more
    width = max(len(found[0][1]) for found in lists.values())
    lists = {name: _padded(found, width) for name, found in lists.items()}
    header = [str(number) for number in range(1, width + 1)]
    return [Sheet(name, header, found, 1) for name, found in lists.items()], _guess_columns(rows)


def siblings(manifest: Path) -> list[Path]:
    """If `manifest` is named like `train_x.txt`, return the files `val_x.txt` and `test_x.txt` beside it."""
    if split_of_list(manifest.name) != "train":
        return []
    others = [path for path in sorted(manifest.parent.iterdir()) if split_of_list(path.name) in ("val", "test")]
    return [path for path in others if _apart_from_split(path.name) == _apart_from_split(manifest.name)]


def split_of_list(name: str) -> str:
    """Return the split that the file `name` mentions, or an empty string.

    `train_val_list.txt` is for training, because the validation set is then taken from it.
    """
    named = {split_name(word) for word in words(name).split()} - {""}
    return "train" if named == {"train", "val"} else named.pop() if len(named) == 1 else ""


def with_listed_splits(manifest: Path, samples: list[Sample], notices: list[str]) -> list[Sample]:
    """Return `samples` with the split that text files beside `manifest` give, by a file or a patient on each line.

    They are unchanged if there are no such files, or these do not give one clear split. `notices` gets a sentence on
    which files were used or ignored.
    """
    files = [path for path in sorted(manifest.parent.glob("[!.]*.txt")) if split_of_list(path.name)]
    lists = {path.name: listed for path in files if path != manifest and any(listed := _listed(path, samples))}
    by_split = {split_of_list(name): listed for name, listed in lists.items()}
    if not by_split.keys() - {"train"}:
        return samples
    splits = [""] * len(samples) if "train" in by_split else ["train"] * len(samples)
    for split in filter(by_split.__contains__, SPLITS):  # a file in two lists stays out of training
        splits = [split if listed else earlier for earlier, listed in zip(splits, by_split[split], strict=True)]
    if len(by_split) < len(lists) or not mostly(splits):
        notices.append(f"{some_of(lists, 3)} give no single split of these images, so they are not used.")
        return samples
    notices.append(f"The split is taken from {some_of(lists)}.")
    return [sample._replace(split=split) for sample, split in zip(samples, splits, strict=True)]


def _listed(path: Path, samples: list[Sample]) -> list[bool]:
    try:
        lines = {clean(line).replace("\\", "/").removeprefix("./") for line in read_text(path).splitlines()} - {""}
    except (ChestlabError, OSError):
        return []  # not a list, whatever its name
    names = {bare_name(line) for line in lines}
    paths = (bare_name(sample.path).split("/") for sample in samples)
    by_file = [any("/".join(parts[start:]) in names for start in range(len(parts))) for parts in paths]
    if any(by_file):
        return by_file
    patients = set(map(patient_key, lines))
    return [bool(sample.patient) and patient_key(sample.patient) in patients for sample in samples]


def _apart_from_split(name: str) -> list[str]:
    return [word for word in words(name).split() if not split_name(word)]


def _rows(path: Path) -> list[Row]:
    lines = [(number, line) for number, line in enumerate(read_text(path).splitlines(), 1) if clean(line)]
    top = lines[0][1] if lines else ""
    fitting = [one for one in DELIMITERS + " " if any(map(_IMAGE_NAME.fullmatch, _cells(top, one)))]
    if not fitting:
        return []
    delimiter = next((one for one in fitting if len(_cells(top, one)) > 1), fitting[0])
    rows = [(number, _cells(line, delimiter)) for number, line in lines]
    rows = _around_the_file(path, rows) if delimiter == " " else rows
    return _padded(rows, max(len(cells) for _, cells in rows))


def _padded(rows: list[Row], width: int) -> list[Row]:
    return [(number, cells + [""] * (width - len(cells))) for number, cells in rows]


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " " and '"' not in line:
        return clean(line).split()
    try:
        return [clean(cell) for cell in next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # a cell too long to be a name
        return [line]


def _around_the_file(path: Path, rows: list[Row]) -> list[Row]:
    """Regroup cells that were split at spaces around the file's name, since an id or a label may hold spaces too."""
    parts = []
    for number, cells in rows:
        place = next((place for place, cell in enumerate(cells) if _IMAGE_NAME.fullmatch(cell)), None)
        if place is None:
            raise ChestlabError(f"{path}, line {number}, names no image file, as the first line does.")
        parts.append((number, " ".join(cells[:place]), cells[place], cells[place + 1 :]))
    endings = defaultdict(set)
    for *_, after in parts:
        endings["".join(after[:1])].add(tuple(after))
    one_label = len({len(after) for *_, after in parts}) > 1 and all(len(found) == 1 for found in endings.values())
    has_before = any(before for _, before, _, _ in parts)
    return [
        (number, ([before, file] if has_before else [file]) + ([" ".join(after)] if one_label else after))
        for number, before, file, after in parts
    ]


def _guess_columns(rows: list[Row]) -> Columns:
    first = rows[0][1]
    path = next(place for place, cell in enumerate(first) if _IMAGE_NAME.fullmatch(cell))
    values = {place: {cells[place] for _, cells in rows} for place in range(len(first)) if place != path}
    found = {"path": path}
    if split := [place for place in values if all(map(split_name, values[place]))]:
        found["split"] = split[0]
    others = [place for place in values if place not in split]
    numbered = [place for place in others[:2] if mostly(map(has_digit, values[place]))]
    if len(others) > 1 and (others[0] < path or numbered):
        patient = others[0] if others[0] < path else max(numbered, key=lambda place: len(values[place]))
        if patient < path or (len(others) <= 3 and len(values[patient]) > 4):
            found["patient"] = patient
            others.remove(patient)
    if others and sum(values[place] <= {"0", "1"} for place in others) < 2:  # several such columns are findings
        found["label"] = others[0]
        if len(others) == 2 and not mostly(value[:1].isdigit() for value in values[others[1]]):
            found["source"] = others[1]
    return Columns(**{role: str(place + 1) for role, place in found.items()})
