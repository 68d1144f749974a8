"""Reading a manifest, which is a table with a row for each image, into a sample table."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from chestlab.datamodules.findings import NO_FINDING
from chestlab.datamodules.layouts.entries import Entries, Entry, is_blank, read_entries
from chestlab.datamodules.layouts.joined_patients import with_joined_patients
from chestlab.datamodules.layouts.label_map import LabelMap, Relabelled, keeping_only
from chestlab.datamodules.layouts.labels import labelled_rows, matching_classes, name_classes
from chestlab.datamodules.layouts.lists import with_listed_splits
from chestlab.datamodules.layouts.majority import name_readers, rows_of_majority
from chestlab.datamodules.layouts.nested_ids import wider_ids
from chestlab.datamodules.layouts.numbers import name_of_number, refuse_numbers_as_classes, rows_with_numbers
from chestlab.datamodules.layouts.patient_folders import Branch
from chestlab.datamodules.layouts.patients import Place, count_patients, infer_patients
from chestlab.datamodules.layouts.row_files import Files, RowFinder, refuse_bad_rows, samples_of, skipped_rows
from chestlab.datamodules.layouts.row_filter import filter_rows, mixed_views
from chestlab.datamodules.layouts.selection import Selection
from chestlab.datamodules.layouts.several_findings import has_several_findings, rows_with_findings
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.layouts.unused_columns import unused_notice
from chestlab.datamodules.layouts.vocabulary import mostly
from chestlab.datamodules.masks.kinds import names_masks
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.samples import WITHOUT_LABEL, Sample, SampleTable, class_key, split_name
from chestlab.datamodules.skipped import SKIP_ADVICE, skipped_notices
from chestlab.errors import ChestlabError

_OTHER_COLUMN = "If another column names the files, give it as --data.columns.path HEADING."


def read_manifest(manifest: Path, selection: Selection, labelled: bool) -> SampleTable:
    """Read a manifest's labels, patients, sites and split, and find the files that it names.

    Args:
        manifest: A CSV or xlsx file, or a text list.
        selection: Which rows and columns to use.
        labelled: Whether labels are needed.

    Raises:
        ChestlabError: If the file cannot be read, or has no usable images or labels.
        BadRowsError: If some rows cannot be used, unless `selection.skip_bad` is set.
    """
    entries = read_entries(manifest, selection.columns, labelled)
    if not entries.rows:
        refuse_bad_rows(manifest, entries)
        raise ChestlabError(f"{manifest} lists no {'labelled ' if labelled else ''}images.")
    notices = list(entries.notices)
    number = name_of_number(entries) if labelled and selection.target == "number" else ""
    if not number:
        name_classes(entries.rows)
    _train_on_the_unmarked(entries.rows, notices)
    rows, malformed = filter_rows(manifest, entries, selection.where, notices), len(entries.bad)
    filtered_out = _count_images(entries.rows) - _count_images(rows) if selection.where else 0
    finder, used = RowFinder(manifest, entries), list(map(heading_key, selection.where))
    if not selection.columns.path:
        used += finder.narrow_to_studies()
    if labelled and selection.majority:
        used += name_readers(entries, rows, [] if number else notices)
    before_labels = _count_images(rows)
    findings: list[str] = []
    written: list[str] = []
    if number:
        if selection.map:
            written = sorted({row.label for row in entries.rows} - {""})
            new = LabelMap(selection.map).apply([row.label for row in rows], [], as_findings=False)
            rows, notices = _relabelled(rows, new), notices + new.notices
        rows = rows_with_numbers(manifest, entries, rows, notices)
    elif labelled and selection.map:
        rows, findings, written = _mapped_rows(manifest, entries, rows, selection, notices)
    elif labelled and has_several_findings(entries, rows, selection):
        rows, findings = rows_with_findings(manifest, entries, rows, selection, notices)
    elif labelled:
        rows = _rows_with_classes(manifest, entries, rows, selection, notices)
    rows = rows_of_majority(entries, rows)
    labelled_images = _count_images(rows)
    if not selection.columns.patient and all(row.patient == row.path for row in rows):
        for row in [*rows, *entries.rows]:
            row.patient = ""  # the column only names files, and says nothing about patients

    files = finder.files_of(rows, notices)
    samples = as_listed = samples_of(entries, files, labelled)
    if not samples:
        refuse_bad_rows(manifest, entries, "" if files or not rows else _OTHER_COLUMN)
    if not selection.skip_bad:
        refuse_bad_rows(manifest, entries, SKIP_ADVICE)
    if not selection.columns.split and not any(row.split for row in entries.rows):
        samples = with_listed_splits(manifest, samples, notices)
    by_case = any(roles.by_case for roles in entries.roles.values())
    if not selection.columns.patient:
        samples = _with_wider_ids(samples, by_case, notices)
    if selection.patient_pattern is None:
        samples = _with_patients_from_paths(samples, by_case, bool(number), notices)
    if shared := finder.ids_of_shared_files():
        wider = {patient_key(old.patient): new.patient for old, new in zip(as_listed, samples, strict=True)}
        shared = [[wider.get(patient_key(one), one) for one in ids] for ids in shared]
        samples = with_joined_patients(samples, shared, notices)
    skipped, skippable = skipped_rows(manifest, entries, files) if selection.skip_bad else ([], {})
    notices += skipped_notices(skipped, "row") + mixed_views(entries, rows)
    if unused := [name for key, name in entries.unused_headings.items() if key not in used and not names_masks(key)]:
        advice = "" if any(s.patient for s in samples) else " If one holds patient ids: --data.columns.patient HEADING"
        notices.append(unused_notice(unused) + advice)
    sites = tuple(sheet.header[roles.of["source"]] for sheet, roles in entries.roles.items() if "source" in roles.of)
    cells = {heading: _cells_by_file(files, key) for key, heading in entries.unused_headings.items() if heading}
    kept = {sample.path for sample in samples}
    usable = _count_images(row for row, paths in files if not kept.isdisjoint(paths))
    excluded = {
        "outside the chosen rows of the table": filtered_out,
        WITHOUT_LABEL: before_labels - labelled_images,
        "with a missing file or a faulty row": labelled_images - usable + malformed,
    }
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
        number=number,
        site_headings=sites,
        unused_columns=tuple(unused),
        labels_before_map=written,
        excluded=excluded,
        listed=len(samples),
        skipped=skipped,
        skippable=skippable,
    )


def _count_images(rows: Iterable[Entry]) -> int:
    return len({(row.folder, row.path, row.patient) for row in rows})


def _rows_with_classes(
    manifest: Path, entries: Entries, rows: list[Entry], selection: Selection, notices: list[str]
) -> list[Entry]:
    if not selection.target and not selection.classes:
        refuse_numbers_as_classes(manifest, entries, rows)
    return labelled_rows(manifest, entries, rows, selection.classes, notices, selection.skip_bad)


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
        # Drop the notice that lists the findings, as the map changes them.
        notices += [notice for notice in said if findings[0] not in notice]
    new = LabelMap(selection.map).apply([row.label for row in rows], findings, selection.findings)
    notices += new.notices
    rows = _relabelled(rows, new)
    if not new.findings:
        rows = _rows_with_classes(manifest, entries, rows, selection, notices)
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
    # The letters may name sites, as in 11a and 11b.
    if before == after or mostly(len(found) > 1 for found in sites.values()):
        return samples
    notices.append(
        f"Ids that differ only in a scan's letter, number or date are one patient: {before} ids are {after} patients. "
        "To take the ids as they are, name their column with --data.columns.patient."
    )
    return widened


def _with_patients_from_paths(
    samples: list[Sample], by_case: bool, are_numbers: bool, notices: list[str]
) -> list[Sample]:
    """Infer missing patient ids from the paths. These also replace case ids if a patient has several cases."""
    if all(sample.patient for sample in samples) and not by_case:
        return samples
    inferred: list[str] = []
    # Ids are told from classes by outnumbering them. A measurement has too many values for that, so it is ignored.
    is_measured = are_numbers and not mostly(sample.label in sample.path.split("/") for sample in samples)
    places = [_place(sample._replace(label="") if is_measured else sample) for sample in samples]
    ids, scans = infer_patients(places, inferred, within_classes=False)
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
