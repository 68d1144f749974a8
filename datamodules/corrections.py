"""A reviewer's corrections to a set's labels, as review.html saves them or a spreadsheet does."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from chestlab.datamodules.findings import NO_FINDING, as_label
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.label_kinds import LabelKind
from chestlab.datamodules.layouts.columns import state_of
from chestlab.datamodules.layouts.numbers import number_label, parse_number
from chestlab.datamodules.layouts.spreadsheet import OVERLONG, heading_key, read_sheets
from chestlab.datamodules.samples import class_key
from chestlab.errors import ChestlabError, bullet_list, did_you_mean, some_of

_MOST_FAULTS = 10
_FORMULA_GUARD = re.compile(r"^'(?='*\s*[=+\-@])")


class Correction(NamedTuple):
    """One row of a file of corrections.

    Attributes:
        line: Its line in the file.
        id: The image's id, as in splits.csv. If it is empty, `path` names the image.
        path: The image's path, as in splits.csv.
        label: The right label, or empty text to keep the present one.
        leave_out: Whether the image is not to be used at all.
        prediction_seen: Whether the reviewer knew a model's answer for it.
    """

    line: int
    id: str
    path: str
    label: str
    leave_out: bool
    prediction_seen: bool


class Corrections:
    """The corrections in a file, matched to the images of a set.

    Args:
        file: The file's name, for messages.
        corrections: Its rows, from `read_corrections`.
        images: The set, with the labels that its data gives.

    Attributes:
        notices: What the corrections change, in words.

    Raises:
        ChestlabError: If a label is not one of the set's, two rows disagree, or no row names an image of the set.
    """

    def __init__(self, file: Path, corrections: Sequence[Correction], images: ImageSet) -> None:
        listed = images.rows.set_index("id")["label"]
        by_path = dict(zip(images.rows["path"].str.removeprefix("./"), listed.index, strict=True))
        self._by_id: dict[str, Correction] = {}
        faults, absent, outputs = [], [], images.classes
        for row in corrections:
            image = row.id or by_path.get(row.path.replace("\\", "/").removeprefix("./"), "")
            if image not in listed.index:
                absent.append(row.path or row.id)
                continue
            try:
                label = _as_in_the_set(row.label, images.table.label_kind, outputs) if row.label else listed[image]
            except ChestlabError as error:
                faults.append(f"line {row.line}: {error}")
                continue
            first = self._by_id.setdefault(image, row._replace(label=label))
            if (first.label, first.leave_out) != (label, row.leave_out):
                faults.append(f"line {row.line}: it contradicts line {first.line}, which is about the same image.")
        if faults:
            raise ChestlabError(f"{file} has corrections that cannot be used:{bullet_list(faults[:_MOST_FAULTS])}")
        if absent and not self._by_id:
            raise ChestlabError(
                f"{file} names no image of {images.table.name}: it has {some_of(absent, 3)}. "
                "Expected the `id` or `path` that a run's splits.csv gives."
            )
        rows = self.applied_to(images).rows
        self.notices = [
            f"The corrections change {is_relabelled(rows).sum()} labels, and leave out {rows['withdrawn'].sum()}."
        ]
        if absent:
            self.notices.append(f"{len(absent)} corrections name no image of this data: {some_of(absent, 3)}.")
        if lost := set(outputs) - set(images.table.label_kind.outputs(rows["label"][~rows["withdrawn"]])):
            raise ChestlabError(f"{file} leaves no image of {some_of(sorted(lost))}. Drop that class with --map.")

    def applied_to(self, images: ImageSet) -> ImageSet:
        """Return `images` with the right labels, and with the split `unused` for those that are left out.

        The rows gain `listed_label`, which the data itself gives, `withdrawn` and `prediction_seen`.
        """
        rows = images.rows
        own = pd.DataFrame(self._by_id.values(), list(self._by_id), Correction._fields).reindex(rows["id"])
        own = own.set_axis(rows.index)
        withdrawn = own["leave_out"].eq(True)
        return images.assign(
            listed_label=rows["label"],
            label=rows["label"].mask(own["label"].notna(), own["label"]),
            withdrawn=withdrawn,
            prediction_seen=own["prediction_seen"].eq(True),
            split=rows["split"].mask(withdrawn, "unused"),
        )


def with_correction_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with the columns that `Corrections.applied_to` adds, whether or not any were applied."""
    if "listed_label" in rows:
        return rows
    return rows.assign(listed_label=rows["label"], withdrawn=False, prediction_seen=False)


def is_relabelled(rows: pd.DataFrame) -> pd.Series:
    """Return whether a correction gave each of `rows` another label. Those that it left out do not count."""
    rows = with_correction_columns(rows)
    return (rows["label"] != rows["listed_label"]) & ~rows["withdrawn"]


def read_corrections(file: Path) -> list[Correction]:
    """Read a CSV or xlsx `file` with the column `id` or `path`, and `label` or `leave_out`.

    Raises:
        ChestlabError: If it is missing, lacks those columns, or has a row that cannot be read.
    """
    if not file.is_file():
        raise ChestlabError(f"{file} is not a file. --corrections takes the CSV file that review.html saves.")

    def rate(cells: list[str]) -> int:
        keys = set(map(heading_key, cells))
        return bool(keys & {"id", "path"} and keys & {"label", "leaveout"})

    sheet = max(read_sheets(file, rate), key=lambda one: (one.fit, not one.hidden))
    if not sheet.fit:
        found = some_of(sheet.header, 15) or "nothing"
        raise ChestlabError(f"{file} needs the columns 'id' or 'path', and 'label' or 'leave_out'. Found: {found}.")
    if sheet.overlong:
        raise ChestlabError(f"{file}, line {sheet.overlong[0][0]}: {OVERLONG}.")

    def rows() -> Iterator[Correction]:
        for line, cells in sheet.rows:
            own = {key: _FORMULA_GUARD.sub("", cells[place]) for key, place in sheet.positions.items()}
            leave_out, seen = (state_of(own.get(key, "")) for key in ("leaveout", "predictionseen"))
            if not {leave_out, seen} <= {"present", "absent", "blank"}:
                raise ChestlabError(f"{file}, line {line}: leave_out and prediction_seen take true or false.")
            names = (own.get(key, "") for key in ("id", "path", "label"))
            # Unless the file says otherwise, the reviewer is taken to have seen the prediction.
            yield Correction(line, *names, leave_out == "present", seen != "absent")  # type: ignore[call-arg,arg-type]

    return list(rows())


def _as_in_the_set(text: str, kind: LabelKind, outputs: list[str]) -> str:
    """Return a typed label in the spelling of the set."""
    if kind.are_numbers:
        if (value := parse_number(text)) is None:
            raise ChestlabError(f"'{text}' is not a number, or could be more than one.")
        return number_label(value)

    def known(name: str) -> str:
        if (found := {class_key(one): one for one in outputs}.get(class_key(name))) is None:
            raise ChestlabError(f"'{name}' is not one of {some_of(outputs, 20)}.{did_you_mean(name, outputs)}")
        return found

    if kind.are_classes:
        return known(text)
    names = {name.strip() for name in text.split("|") if name.strip() and class_key(name) != class_key(NO_FINDING)}
    unknown = {name for name in names if name.endswith("?")}
    return as_label({known(name) for name in names - unknown}, {known(name[:-1]) for name in unknown})
