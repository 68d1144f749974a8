"""From a manifest's rows to a sample for each file, and what becomes of the rows that cannot be used."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

from chestlab.datamodules.layouts.entries import Entries, Entry
from chestlab.datamodules.layouts.file_finder import FileFinder, MissingFileError
from chestlab.datamodules.layouts.labels import count_rows
from chestlab.datamodules.layouts.lists import split_of_list
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.layouts.vocabulary import mostly
from chestlab.datamodules.samples import Sample, natural_order, split_name
from chestlab.datamodules.skipped import BadRowsError, Skipped
from chestlab.errors import ChestlabError, bullet_list, some_of

_UNUSED = {"unused", "exclude", "excluded", "ignore", "skip"}
_VOLUMES = (".nii", ".nii.gz", ".mhd", ".mha", ".nrrd")
_STUDY = re.compile(r"(study|exam|accession|case)(instance)?(id|no|number|uid)?")

Files = list[tuple[Entry, list[str]]]


class RowFinder:
    """Finds the files that the rows in `entries` name, beneath the folder of `manifest`."""

    def __init__(self, manifest: Path, entries: Entries) -> None:
        self._entries, self._own_split = entries, split_of_list(manifest.name)
        self._by_patient = all(roles.of["path"] == roles.of.get("patient") for roles in entries.roles.values())
        headings = (sheet.header[roles.of["path"]] for sheet, roles in entries.roles.items())
        by_study = all(_STUDY.fullmatch(heading_key(heading)) for heading in headings)
        self._finder = FileFinder(manifest.parent, by_id=self._by_patient or by_study)

    def narrow_to_studies(self) -> list[str]:
        """If rows name only a patient and a study, and the paths show studies, point each row at its study's files.

        Returns:
            A list with the key of the column of studies if that was used, or else an empty one.
        """
        rows, has = self._entries.rows, self._finder.has
        for key in filter(_STUDY.fullmatch, self._entries.unused_headings if self._by_patient else []):
            paths = [f"{row.path}/{row.cell(key)}" for row in rows]
            if not any(map(has, paths)):
                paths = [row.cell(key) for row in rows]
                if any(has(row.path) for row in rows) or not any(map(has, paths)):
                    continue
            for row, path in zip(rows, paths, strict=True):
                row.path, row.scan_id = path if row.cell(key) else "", row.cell(key)
            return [key]
        return []

    def files_of(self, rows: list[Entry], notices: list[str]) -> Files:
        """Return each of `rows` with its files. A row without any is recorded as bad.

        If the manifest also lists volumes and none of them is here, those rows are only left out, with a sentence in
        `notices`.
        """
        files, entries = [], self._entries
        absent_volumes: list[tuple[Entry, str]] = []
        for row in rows:
            try:
                files.append((row, self._find(row)))
            except ChestlabError as error:
                is_volume = isinstance(error, MissingFileError) and row.path.lower().endswith(_VOLUMES)
                (absent_volumes if is_volume else entries.bad).append((row, str(error)))
        # A set's volumes are often a separate download. But if some of them are here, the absent ones are an error.
        if len(absent_volumes) >= len(files) or any(paths[0].lower().endswith(_VOLUMES) for _, paths in files):
            entries.bad.extend(absent_volumes)
        elif absent_volumes:
            entries.left_out.extend(absent_volumes)
            notices.append(f"Volumes are listed, but none is here: left out {count_rows(len(absent_volumes))}.")
        return files

    def ids_of_shared_files(self) -> list[list[str]]:
        """Return the patient ids of each file that has several. Rows that are not used count too."""
        by_name, by_file = defaultdict(list), defaultdict(list)
        for row in self._entries.rows:
            if row.patient:
                by_name[PurePosixPath(row.path.replace("\\", "/")).stem.casefold()].append(row)
        suspects = [row for alike in by_name.values() if len({one.patient for one in alike}) > 1 for row in alike]
        for row in suspects:
            with suppress(ChestlabError):
                for path in self._find(row):
                    by_file[path].append(row.patient)
        return [ids for ids in by_file.values() if len(set(ids)) > 1]

    def _find(self, row: Entry) -> list[str]:
        return self._finder.find(row.path, [row.folder, row.patient, row.split or self._own_split])


def samples_of(entries: Entries, files: Files, labelled: bool) -> list[Sample]:
    """Return one sample for each of `files`, merging the rows that name the same file.

    Rows are recorded in `entries` as bad if their split is unknown, or if they disagree on a file's site, its split or,
    when `labelled`, its label.
    """
    rows_of: dict[str, list[tuple[Entry, Sample]]] = defaultdict(list)
    for row, paths in files:
        split = split_name(row.split)
        if row.split and not split and row.split.casefold() not in _UNUSED:
            advice = "--data.columns.split names another column, or none"
            entries.bad.append((row, f"the split '{row.split}' is not train, val or test ({advice})"))
            continue
        # Several files from one row are a series, and so one patient's.
        patient = row.patient or (row.path if len(paths) > 1 else "")
        for path in paths:
            rows_of[path].append((row, Sample(path, row.label, patient, row.source, split, row.scan_id)))
    must_agree = ("label", "source", "split") if labelled else ("source", "split")
    samples, sheets = [], _sheets_as_sources(files)
    for path, listed in rows_of.items():
        rows, versions = zip(*listed, strict=True)
        if differing := [f"{name}s" for name in must_agree if len({getattr(one, name) for one in versions} - {""}) > 1]:
            reason = f"the lines {some_of(map(entries.place, rows))} give {path} different {' and '.join(differing)}"
            if len(entries.roles) > 1:
                reason += " (--data.where.sheet chooses sheets)"
            entries.bad.extend((row, reason) for row in rows)
        else:
            merged = Sample._make(next(filter(None, values), values[0]) for values in zip(*versions, strict=True))
            samples.append(merged._replace(source=merged.source or sheets.get(path, "")))
    return sorted(samples, key=lambda sample: natural_order(sample.path))


def refuse_bad_rows(manifest: Path, entries: Entries, advice: str = "") -> None:
    """Refuse `manifest` if its `entries` have bad rows.

    Raises:
        BadRowsError: With a list of those rows, followed by `advice`.
    """
    if entries.bad:
        listed = bullet_list(f"line {entries.place(row)}: {reason}" for row, reason in _in_order(entries.bad))
        raise BadRowsError(f"{manifest} has rows that cannot be used:{listed}\n{advice}".rstrip())


def skipped_rows(manifest: Path, entries: Entries, files: Files) -> tuple[list[Skipped], dict[str, Skipped]]:
    """Return the `skipped` and the `skippable` of the `SampleTable` for `manifest`, from its `entries` and `files`."""

    def entry(row: Entry, path: str, reason: str = "") -> Skipped:
        return Skipped(str(manifest), entries.place(row), path, row.label, reason)

    skipped = [entry(row, row.path, reason) for row, reason in _in_order(entries.bad + entries.left_out)]
    return skipped, {path: entry(row, path) for row, paths in reversed(files) for path in paths}


def _in_order(problems: list[tuple[Entry, str]]) -> list[tuple[Entry, str]]:
    """Each row once, with its first reason."""
    by_line = {(row.sheet.name, row.line): (row, reason) for row, reason in reversed(problems)}
    return [by_line[line] for line in sorted(by_line)]


def _sheets_as_sources(files: Files) -> dict[str, str]:
    """Each file's sheet, if the sheets divide the files among them. One that repeats all the others is no source."""
    sheets = defaultdict(set)
    for row, paths in files:
        sheets[row.sheet.name].update(paths)
    count = len(set().union(*sheets.values()))
    parts = [name for name, paths in sheets.items() if len(paths) < count]
    sources = {path: name for name in sorted(parts, key=lambda name: -len(sheets[name])) for path in sheets[name]}
    return sources if len(sources) == count and not mostly(map(split_of_list, parts)) else {}
