"""Which of a manifest's columns holds the path, the label, the patient, the source and the split."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from chestlab.datamodules.layouts.nested_ids import hold_few_each
from chestlab.datamodules.layouts.spreadsheet import Sheet, heading_key
from chestlab.datamodules.layouts.vocabulary import is_placeholder, view_kind
from chestlab.datamodules.samples import class_key, split_name
from chestlab.errors import ChestlabError, some_of
from chestlab.settings import Settings

NO_COLUMN = "none"
_ID = "(id|ids|no|nr|num|number|code|key|identifier|uid|hash|ref)"
# `pt` needs an ending such as `id`, because a column PT alone is a blood test.
_PERSON = "(patient|patienten|paciente|paziente|subject|subj|participant|person|individual|pat|pt(?=.))"
_IMAGE = "(image|img|dicom|dcm|scan|study|series|volume|ct|xray|cxr|nifti|png|jpg)"
_PATIENT = [
    *("patient", "patientid", "subject", "subjectid"),
    f"(anon|anonymous|anonymi[sz]ed|deid|deidentified|pseudo|hashed|unique|hospital|study)?{_PERSON}{_ID}?",
    f"{_ID}(of|du|de)?{_PERSON}|(patient|anon)?(mrn|pid){_ID}?|(medicalrecord|nhs|chart){_ID}",
    f"hospital(no|number)|pseudonym|anonid|{_PERSON}name|患者(id|编号)?",
]
# A case or study is one patient's, but a patient may have several.
_CASE = [
    f"case{_ID}|casename",
    f"case|id|(record|encounter|admission|accession|study|exam|scan|series)(instance)?{_ID}",
]
# Patterns for a `heading_key`, the preferred first.
_HEADINGS = {
    "path": [
        *("path", "file", "filename", "filepath", "image", "imagepath", "imagename", "imageid"),
        f"({_IMAGE}|relative|rel|full)?(file)?(path|file|filename)s?|fname|img|images",
        f"{_IMAGE}(name|index)|(img|file|dicom){_ID}|image{_ID}|sopinstanceuid",
        "id",
        *_PATIENT,  # some sets name their files after the patient and have no other column for them
        f"(case|{_IMAGE})(instance)?{_ID}",
    ],
    "label": [
        *("label", "class", "finding", "diagnosis", "category"),
        "(finding|class|image|true|final|diagnosis)?(label|class|finding|diagnosis)(s|name)?",
        "target|groundtruth|classification|pathology|disease|diagnose|diagnoses|dx",
    ],
    "patient": _PATIENT + _CASE,
    "source": ["site", "source", "hospital", "(data)?(source|site|hospital|institution|cent(er|re)|clinic)(name|id)?"],
    "split": ["split", "subset", "set", "(data|dataset|official|traintest|trainvaltest)?(split|partition)(name)?"],
    "folder": ["folder|directory|dir"],
}
_YES, _NO = {"1", "true", "yes", "y", "x"}, {"0", "false", "no", "n", ""}
_STATES = {
    **dict.fromkeys(_YES, "present"),
    **dict.fromkeys(_NO, "absent"),
    **dict.fromkeys(["-1", "?"], "uncertain"),
    **dict.fromkeys(["", "nan", "na", "n/a", "-"], "blank"),
}
_FULL_HEADER = 2


class Columns(Settings):
    """A manifest's headings, where they are not the usual ones. `none` says that it has no such column."""

    path: str | None = Field(default=None, description="The heading of a manifest's files")
    label: str | None = Field(default=None, description="The heading of a manifest's labels")
    patient: str | None = Field(default=None, description="The heading of a manifest's patient ids")
    source: str | None = Field(default=None, description="The heading of a manifest's sites")
    split: str | None = Field(default=None, description="The heading of a manifest's split")

    @property
    def named(self) -> dict[str, str]:
        """The headings that were given, by role."""
        return self.model_dump(exclude_none=True)


class Roles(NamedTuple):
    """What the columns of a sheet hold, by their positions. `of` maps a role, such as `path`, to its column."""

    of: dict[str, int]
    one_hot: list[int]  # a column for each class, where there is no label column
    findings: list[int]  # a column for each finding, if a row may tick several
    split_flags: dict[int, str]  # yes-or-no columns such as `is_test`, with the split that each marks
    by_case: bool  # the patient column names cases or studies


def is_ticked(cell: str) -> bool:
    """Return whether `cell` says yes, as `1`, `true` and `x` do."""
    return class_key(cell) in _YES


def state_of(cell: str) -> str:
    """Return `present`, `absent`, `uncertain` or `blank` for a finding's `cell`, or an empty string for other text."""
    return _STATES.get(class_key(cell.replace("\u2212", "-").replace("\u2013", "-")), "")


def rate_header(cells: list[str], columns: Columns) -> int:
    """Rate `cells` as a header: 0 without a path column, 1 with one, and 2 with a label column too.

    `columns` holds the headings that the user named.
    """
    found = _by_heading([heading_key(cell) for cell in cells], columns)
    return 0 if "path" not in found else _FULL_HEADER if "label" in found else 1


def find_roles(manifest: Path, sheet: Sheet, columns: Columns, labelled: bool) -> Roles:
    """Decide what each column of a sheet holds.

    Args:
        manifest: The file, for messages.
        sheet: One of its sheets, which must have a path column.
        columns: The headings that the user named.
        labelled: Whether labels are needed.

    Raises:
        ChestlabError: If a named column is missing, a needed heading occurs twice, or labels are needed and no column
            holds them.
    """
    keys = [heading_key(heading) for heading in sheet.header]
    found = _by_heading(keys, columns)
    if "patient" in found and not columns.patient and not sheet.values(found["patient"]):
        keys[found["patient"]] = ""  # this column was emptied to anonymise the table, so look for another
        found = _by_heading(keys, columns) | {"path": found["path"]}
    for role, heading in columns.named.items():
        if role not in found and heading_key(heading) != NO_COLUMN:
            raise ChestlabError(f"{manifest} has no column '{heading}' for --data.columns.{role}. {_found(sheet)}")
    for role, position in found.items():
        if keys.count(keys[position]) > 1 and role != "folder":
            raise ChestlabError(
                f"{manifest} has two columns named '{sheet.header[position]}'. "
                f"Rename or remove one, or name another with --data.columns.{role}."
            )
    by_case = "patient" in found and not columns.patient and _first(keys, _PATIENT) is None
    if "patient" in found and not columns.patient:
        widest = _widest_ids(sheet, keys, found, _CASE if by_case else _PATIENT)
        if widest != found["patient"]:
            found |= {"patient": widest, "scan_id": found["patient"]}
    if by_case and not _names_cases(sheet, found):
        del found["patient"]
    free = [position for position, key in enumerate(keys) if key and position not in found.values()]
    flags = {}
    if "split" not in found and not columns.split:
        flags = {position: split for position in free if (split := _flagged_split(sheet, position))}
        if by_content := [position for position in free if _holds_splits(sheet, position)]:
            found["split"], flags = by_content[0], {}
    free = [] if "label" in found else [position for position in free if position not in flags]
    one_hot, findings = _one_hot(sheet, free), _finding_columns(sheet, free)
    if one_hot and not any("uncertain" in map(state_of, sheet.values(position)) for position in findings):
        findings = []
    if labelled and "label" not in found and not one_hot and not findings:
        raise missing_column(manifest, sheet, "label")
    return Roles(found, [] if findings else one_hot, findings, flags, by_case)


def missing_column(manifest: Path, sheet: Sheet, role: str) -> ChestlabError:
    """Return the error which says that `sheet` of `manifest` has no column for `role`."""
    usual = " or ".join(_HEADINGS[role][:3])
    return ChestlabError(
        f"{manifest} needs a {role} column ({usual}). {_found(sheet)} Name it with --data.columns.{role} HEADING."
    )


def _found(sheet: Sheet) -> str:
    return f"Found: {some_of(filter(None, sheet.header), 25) or 'nothing'}."


def _by_heading(keys: list[str], columns: Columns) -> dict[str, int]:
    named = {role: heading_key(heading) for role, heading in columns.named.items()}
    found = {role: keys.index(key) for role, key in named.items() if key in keys}
    for role, patterns in _HEADINGS.items():
        # The patient column may also name the files. No other column has two roles.
        taken = [position for other, position in found.items() if {role, other} != {"path", "patient"}]
        position = _first(["" if position in taken else key for position, key in enumerate(keys)], patterns)
        if role not in named and position is not None:
            found[role] = position
    return found


def _first(keys: list[str], patterns: list[str]) -> int | None:
    return next((place for pattern in patterns for place, key in enumerate(keys) if re.fullmatch(pattern, key)), None)


def _widest_ids(sheet: Sheet, keys: list[str], found: dict[str, int], patterns: list[str]) -> int:
    """Return the id column whose values group those of the similar columns, as studies group series."""
    widest = found["patient"]
    for position, key in enumerate(keys):
        if position not in found.values() and any(re.fullmatch(pattern, key) for pattern in patterns):
            pairs = {(cells[widest], cells[position]) for _, cells in sheet.rows if cells[widest]}
            sizes = Counter(wide for _, wide in pairs)
            is_nested = len(sizes) < len(pairs) == len(dict(pairs))
            if (
                is_nested
                and not any(not wide or is_placeholder(wide) for wide in sizes)
                and hold_few_each(sizes.values())
            ):
                widest = position
    return widest


def _names_cases(sheet: Sheet, found: dict[str, int]) -> bool:
    """Return whether the column holds case ids. A column `id` may just count rows, and `case` may say yes or no."""
    position = found["patient"]
    if re.fullmatch(_CASE[0], heading_key(sheet.header[position])):
        return True
    cases = sheet.values(position)
    pairs = {(cells[position], cells[found["path"]]) for _, cells in sheet.rows if cells[position]}
    return 2 < len(cases) < len(pairs)


def _holds_splits(sheet: Sheet, position: int) -> bool:
    values = sheet.values(position)
    return bool(values) and all(map(split_name, values))


def _flagged_split(sheet: Sheet, position: int) -> str:
    flag = re.fullmatch(r"(?:is|in)(\w+)|(\w+set|holdout|heldout)", heading_key(sheet.header[position]))
    return split_name(flag[1] or flag[2]) if flag and _is_yes_or_no(sheet, position) else ""


def _is_yes_or_no(sheet: Sheet, position: int) -> bool:
    return all(class_key(value) in _YES | _NO for value in sheet.values(position))


def _may_be_labels(sheet: Sheet, free: list[int]) -> list[int]:
    def is_other(heading: str) -> bool:
        return bool(
            heading_key(heading) in ("male", "female", "m", "f", "sex", "gender")
            or view_kind(heading)
            or split_name(heading)
        )

    return [position for position in free if not is_other(sheet.header[position])]


def _finding_columns(sheet: Sheet, free: list[int]) -> list[int]:
    """Yes-or-no columns, which may also say -1, if at least two are ever ticked.

    A few other values do not hide a column, so that they are named and the finding is not lost.
    """

    def is_one(position: int) -> bool:
        states = Counter(state_of(cells[position]) for _, cells in sheet.rows)
        return not states[""] or (states["present"] > 0 and states[""] <= max(1, len(sheet.rows) // 100))

    columns = list(filter(is_one, _may_be_labels(sheet, free)))
    return columns if sum(any(map(is_ticked, sheet.values(position))) for position in columns) > 1 else []


def _one_hot(sheet: Sheet, free: list[int]) -> list[int]:
    """Return the longest run of yes-or-no columns of which a row ticks just one. A few rows may tick none."""
    candidates = [position for position in _may_be_labels(sheet, free) if _is_yes_or_no(sheet, position)]
    ticks = Counter(tuple(is_ticked(cells[position]) for position in candidates) for _, cells in sheet.rows)
    for length in range(len(candidates), 1, -1):
        for start in range(len(candidates) - length + 1):
            run = slice(start, start + length)
            if all(sum(row[run]) <= 1 for row in ticks):
                ticked = {row[run] for row in ticks if any(row[run])}
                unticked = sum(count for row, count in ticks.items() if not any(row[run]))
                if len(ticked) > 1 and 10 * unticked <= len(sheet.rows):
                    return candidates[run]
    return []
