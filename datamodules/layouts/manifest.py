"""A table of the user's own or of a download, with a row per image."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from chestlab.datamodules.findings import NO_FINDING
from chestlab.datamodules.layouts.entries import Entries, Entry, is_blank, read_entries
from chestlab.datamodules.layouts.file_finder import FileFinder, MissingFileError
from chestlab.datamodules.layouts.label_map import LabelMap, Relabelled, keeping_only
from chestlab.datamodules.layouts.labels import count_rows, labelled_rows, matching_classes, name_classes
from chestlab.datamodules.layouts.lists import split_of_list, with_listed_splits
from chestlab.datamodules.layouts.nested_ids import wider_ids
from chestlab.datamodules.layouts.patient_folders import Branch
from chestlab.datamodules.layouts.patients import Place, count_patients, infer_patients
from chestlab.datamodules.layouts.row_filter import filter_rows, mixed_views
from chestlab.datamodules.layouts.selection import Selection
from chestlab.datamodules.layouts.several_findings import has_several_findings, rows_with_findings
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.layouts.vocabulary import mostly
from chestlab.datamodules.patient_ids import patient_key
from chestlab.datamodules.samples import Sample, SampleTable, class_key, natural_order, split_name
from chestlab.errors import ChestlabError, bullet_list, some_of

_UNUSED = {"unused", "exclude", "excluded", "ignore", "skip"}
_VOLUMES = (".nii", ".nii.gz", ".mhd", ".mha", ".nrrd")

Files = list[tuple[Entry, list[str]]]


def read_manifest(manifest: Path, selection: Selection, labelled: bool) -> SampleTable:
    entries = read_entries(manifest, selection.columns, labelled)
    if not entries.rows:
        raise ChestlabError(f"{manifest} lists no {'labelled ' if labelled else ''}images.")
    notices = list(entries.notices)
    name_classes(entries.rows)
    _train_on_the_unmarked(entries.rows, notices)
    rows = filter_rows(manifest, entries, selection.where, notices)
    findings: list[str] = []
    written: list[str] = []
    if labelled and selection.map:
        rows, findings, written = _mapped_rows(manifest, entries, rows, selection, notices)
    elif labelled and has_several_findings(entries, rows, selection):
        rows, findings = rows_with_findings(manifest, entries, rows, selection, notices)
    elif labelled:
        rows = labelled_rows(manifest, entries, rows, selection.classes, notices)
    if not selection.columns.patient and all(row.patient == row.path for row in rows):
        for row in rows:
            row.patient = ""  # ids of files say nothing about patients

    samples, files = _samples(manifest, entries, rows, notices)
    if not selection.columns.split and not any(row.split for row in entries.rows):
        samples = with_listed_splits(manifest, samples, notices)
    by_case = any(roles.by_case for roles in entries.roles.values())
    if not selection.columns.patient:
        samples = _with_wider_ids(samples, by_case, notices)
    if selection.patient_pattern is None:
        samples = _with_patients_from_paths(samples, by_case, notices)
    notices += mixed_views(entries, rows)
    filters = set(map(heading_key, selection.where))
    if unused := [
        heading for key, heading in entries.unused_headings.items() if key not in filters and "mask" not in key
    ]:
        advice = "" if any(s.patient for s in samples) else " If one holds patient ids: --data.columns.patient HEADING"
        notices.append(f"Columns not used: {some_of(unused, 12)}.{advice}")
    sites = tuple(sheet.header[roles.of["source"]] for sheet, roles in entries.roles.items() if "source" in roles.of)
    cells = {heading: _cells_by_file(files, key) for key, heading in entries.unused_headings.items() if heading}
    return SampleTable(
        manifest.parent,
        "manifest",
        samples,
        notices,
        attributes={name: {path: found[-1] for path, found in column.items()} for name, column in cells.items()},
        repeated_cells={
            name: {path: found for path, found in column.items() if len(set(found)) > 1}
            for name, column in cells.items()
        },
        findings=findings,
        site_headings=sites,
        labels_before_map=written,
    )


def _mapped_rows(
    manifest: Path, entries: Entries, rows: list[Entry], selection: Selection, notices: list[str]
) -> tuple[list[Entry], list[str], list[str]]:
    """The rows that `selection.map` and then `selection.classes` keep, their findings, and the labels as written.

    This comes before any file is looked for, so that a row which is left out cannot stop a run.
    """
    written, findings = {row.label for row in entries.rows} - {""}, list[str]()
    as_written = selection.model_copy(update={"classes": None, "findings": selection.findings or None})
    if has_several_findings(entries, rows, as_written):
        said: list[str] = []
        rows, findings = rows_with_findings(manifest, entries, rows, as_written, said)
        written |= {*findings, NO_FINDING}
        notices += [notice for notice in said if findings[0] not in notice]  # the map gives other findings, or none
    new = LabelMap(selection.map).apply([row.label for row in rows], findings, selection.findings)
    notices += new.notices
    rows = _relabelled(rows, new)
    if not new.findings:
        rows = labelled_rows(manifest, entries, rows, selection.classes, notices)
    elif selection.classes:
        chosen = matching_classes(manifest, set(new.findings), selection.classes)
        new = LabelMap(keeping_only(chosen)).apply([row.label for row in rows], new.findings, as_findings=True)
        rows = _relabelled(rows, new)
    return rows, new.findings, sorted(written)


def _relabelled(rows: list[Entry], new: Relabelled) -> list[Entry]:
    return [replace(row, label=label) for row in rows if (label := new.labels[row.label]) is not None]


def _cells_by_file(files: Files, key: str) -> dict[str, list[str]]:
    """The cells that are not blank in one column, from all the rows of each file."""
    cells = defaultdict(list)
    for row, paths in files:
        if not is_blank(row.cell(key)):
            for path in paths:
                cells[path].append(row.cell(key))
    return cells


def _train_on_the_unmarked(rows: list[Entry], notices: list[str]) -> None:
    marked = {split_name(split) for split in {row.split for row in rows}} - {""}
    if marked and "train" not in marked and (unmarked := [row for row in rows if not row.split]):
        notices.append(
            f"Only {' and '.join(sorted(marked))} rows are marked, so the other {len(unmarked)} are for training."
        )
        for row in unmarked:
            row.split = "train"


def _samples(manifest: Path, entries: Entries, rows: list[Entry], notices: list[str]) -> tuple[list[Sample], Files]:
    problems: list[tuple[Entry, str]] = []
    files = _find_files(manifest, entries, rows, problems, notices)
    samples: dict[str, Sample] = {}
    for row, paths in files:
        split = split_name(row.split)
        if row.split and not split and row.split.casefold() not in _UNUSED:
            advice = "--data.columns.split names another column, or none"
            problems.append((row, f"the split '{row.split}' is not train, val or test ({advice})"))
        # Several files from one row are a series, and so one patient's.
        patient = row.patient or (row.path if len(paths) > 1 else "")
        for path in paths:
            sample = Sample(path, row.label, patient, row.source, split, row.scan_id)
            if merged := _merged(samples.get(path, sample), sample):
                samples[path] = merged
            else:
                advice = " (--data.where.sheet chooses sheets)" * (len(entries.roles) > 1)
                problems.append((row, f"{path} is listed earlier with another label, patient, source or split{advice}"))
    if problems:
        problems.sort(key=lambda problem: (problem[0].sheet.name, problem[0].line))
        listed = bullet_list(f"line {entries.place(row)}: {problem}" for row, problem in problems)
        advice = "" if files else "\nIf another column names the files, give it as --data.columns.path HEADING."
        raise ChestlabError(f"{manifest} has rows that cannot be used:{listed}{advice}")
    for path, source in _sheets_as_sources(files).items():
        samples[path] = samples[path]._replace(source=samples[path].source or source)
    return sorted(samples.values(), key=lambda sample: natural_order(sample.path)), files


def _find_files(
    manifest: Path, entries: Entries, rows: list[Entry], problems: list[tuple[Entry, str]], notices: list[str]
) -> Files:
    by_patient = all(roles.of["path"] == roles.of.get("patient") for roles in entries.roles.values())
    finder, files = FileFinder(manifest.parent, by_patient=by_patient), []
    own_split = split_of_list(manifest.name)
    absent_volumes: list[tuple[Entry, str]] = []
    for row in rows:
        try:
            files.append((row, finder.find(row.path, [row.folder, row.patient, row.split or own_split])))
        except ChestlabError as error:
            is_volume = isinstance(error, MissingFileError) and row.path.lower().endswith(_VOLUMES)
            (absent_volumes if is_volume else problems).append((row, str(error)))
    # Beside pictures, volumes are often a separate download. If some are here, the others are missing.
    if len(absent_volumes) >= len(files) or any(paths[0].lower().endswith(_VOLUMES) for _, paths in files):
        problems += absent_volumes
    elif absent_volumes:
        notices.append(f"Volumes are listed, but none is here: left out {count_rows(len(absent_volumes))}.")
    return files


def _merged(first: Sample, second: Sample) -> Sample | None:
    """One sample from two rows for a file; none if they contradict each other."""
    if first == second:
        return first
    if patient_key(first.patient) == patient_key(second.patient):
        second = second._replace(patient=first.patient)
    if any(one and other and one != other for one, other in zip(first, second, strict=True)):
        return None
    return Sample(*(one or other for one, other in zip(first, second, strict=True)))


def _sheets_as_sources(files: Files) -> dict[str, str]:
    """Each file's sheet, if the sheets divide the files among them. One that repeats all the others is no source."""
    sheets = defaultdict(set)
    for row, paths in files:
        sheets[row.sheet.name].update(paths)
    count = len(set().union(*sheets.values()))
    parts = [name for name, paths in sheets.items() if len(paths) < count]
    sources = {path: name for name in sorted(parts, key=lambda name: -len(sheets[name])) for path in sheets[name]}
    return sources if len(sources) == count and not mostly(map(split_of_list, parts)) else {}


def _with_wider_ids(samples: list[Sample], by_case: bool, notices: list[str]) -> list[Sample]:
    """Where a column's ids name scans, such as 7a and 7b, their patient's id replaces them."""
    wider = wider_ids((sample.patient for sample in samples), may_be_scans=by_case)
    widened = [
        one._replace(patient=wider[one.patient], scan_id=one.scan_id or one.patient) if one.patient in wider else one
        for one in samples
    ]
    before, after = (count_patients(sample.patient for sample in some) for some in (samples, widened))
    sites = defaultdict(set)
    for sample, old in zip(widened, samples, strict=True):
        if old.patient in wider:
            sites[sample.patient].add(class_key(sample.source))
    if before == after or mostly(len(found) > 1 for found in sites.values()):  # 11a and 11b, of the sites a and b
        return samples
    notices.append(
        f"Ids that differ only in a scan's letter, number or date are one patient: {before} ids are {after} patients. "
        "To take the ids as they are, name their column with --data.columns.patient."
    )
    return widened


def _with_patients_from_paths(samples: list[Sample], by_case: bool, notices: list[str]) -> list[Sample]:
    """Paths give the ids that the manifest lacks, and replace its cases where a patient has several."""
    if all(sample.patient for sample in samples) and not by_case:
        return samples
    inferred: list[str] = []
    ids, scans = infer_patients([_place(sample) for sample in samples], inferred, within_classes=False)
    samples = [one if one.patient else one._replace(scan_id=scan) for one, scan in zip(samples, scans, strict=True)]
    pairs = list(zip(samples, ids, strict=True))
    known = {(found, patient_key(sample.patient)) for sample, found in pairs if sample.patient}
    if by_case and all(ids) and count_patients(ids) < len({case for _, case in known}) == len(known):
        notices += inferred
        return [sample._replace(patient=found) for sample, found in pairs]
    if any(found and not sample.patient for sample, found in pairs):
        notices += inferred
    written = {found: sample.patient for sample, found in pairs if found and sample.patient}
    return [sample._replace(patient=sample.patient or written.get(found, found)) for sample, found in pairs]


def _place(sample: Sample) -> Place:
    *folders, name = sample.path.split("/")
    # A folder named 1 is more likely patient 1's than class 1's, and the other names on its level will tell.
    label = "" if sample.label.isdigit() else class_key(sample.label)
    inner = tuple(folder for folder in folders if not split_name(folder) and class_key(folder) != label)
    return Place(Branch(sample.label, inner), name)
