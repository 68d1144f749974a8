"""Reading a folder or a manifest into a sample table. The layout is recognised from the files."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from chestlab.datamodules.layouts.class_folders import UNLABELLED, read_class_folders, read_unlabelled
from chestlab.datamodules.layouts.columns import Columns
from chestlab.datamodules.layouts.files import list_images, why_packed
from chestlab.datamodules.layouts.label_files import check_class_folders
from chestlab.datamodules.layouts.label_map import LabelMap, with_mapped_labels
from chestlab.datamodules.layouts.manifest import read_manifest
from chestlab.datamodules.layouts.numbers import with_number_labels
from chestlab.datamodules.layouts.patients import NO_PATTERN, with_patients_by_pattern
from chestlab.datamodules.layouts.public_sets import as_nlm_tuberculosis, as_radiography, as_sarscov2_ct, read_covid_ct
from chestlab.datamodules.layouts.selection import Selection, choose_classes
from chestlab.datamodules.layouts.vocabulary import is_placeholder
from chestlab.datamodules.readers import looks_like_image
from chestlab.datamodules.samples import Sample, SampleTable, class_key
from chestlab.datamodules.skipped import Skipped
from chestlab.errors import ChestlabError, some_of

__all__ = ["Columns", "Selection", "choose_classes", "find_samples"]

_EXPECTED = "Expected a folder of images, or a CSV or xlsx manifest."


def find_samples(
    location: str | PathLike[str],
    *,
    labelled: bool = True,
    columns: Columns | None = None,
    classes: Sequence[str] | None = None,
    where: Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
    **other_settings: Any,
) -> SampleTable:
    """List the images of a folder or a manifest, with their labels and patients. No image is decoded.

    Args:
        location: The folder or the manifest.
        labelled: Whether labels are needed.
        columns: A manifest's headings, where they are not the usual ones.
        classes: The classes to use; by default all.
        where: For a column of the manifest, the values whose rows are kept, with commas between them.
        patient_pattern: A regular expression for the patient id in a path, or `none`. By default ids are inferred.
        **other_settings: The other fields of `Selection`.

    Raises:
        ChestlabError: If the data cannot be read, or has rows that cannot be used while `skip_bad` is off.
    """
    path = Path(location)
    selection = Selection(
        classes=None if classes is None else list(classes),
        columns=columns or Columns(),
        where=dict(where or {}),
        patient_pattern=patient_pattern or None,
        **other_settings,
    )
    if not path.exists():
        raise ChestlabError(f"{path} does not exist. {_EXPECTED}")
    table = (_read_folder if path.is_dir() else _read_file)(path, selection, labelled)
    if labelled and selection.map and path.is_dir():  # a manifest's rows are mapped as they are read
        table = with_mapped_labels(table, selection.map, selection.findings)
    if labelled and selection.target == "number" and path.is_dir():
        table = with_number_labels(table)
    table = replace(table, patient_ids=selection.patient_ids)
    if patient_pattern and patient_pattern.casefold() != NO_PATTERN:
        table = with_patients_by_pattern(table, patient_pattern)
    if table.numbered_by_patient and all(sample.patient for sample in table.samples):
        table = replace(table, numbered_by_patient=False)
    return table if classes is None else choose_classes(table, classes)


def _read_file(path: Path, selection: Selection, labelled: bool) -> SampleTable:
    if not path.is_file() or looks_like_image(path):
        raise ChestlabError(f"{path} is {'an image' if path.is_file() else 'no ordinary file'}. {_EXPECTED}")
    if advice := why_packed(path):
        raise ChestlabError(f"{path} is not a manifest. {advice}")
    return read_manifest(path, selection, labelled)


def _read_folder(root: Path, selection: Selection, labelled: bool) -> SampleTable:
    if selection.where:
        raise ChestlabError(f"--data.where filters a manifest's rows, but {root} is a folder. Give the manifest.")
    notices: list[str] = []
    paths = list_images(root, notices)
    table = _read_layout(root, paths, selection, labelled, notices)
    listed = len(table.samples)
    table = replace(table, listed=listed, excluded={"in no class, such as masks": len(paths) - listed})
    if not selection.skip_bad:
        return table
    entries = {one.path: Skipped(str(root), "", one.path, one.label) for one in table.samples}
    unlabelled = [Skipped(str(root), "", path, "", "the image has no class") for path in paths if path not in entries]
    return replace(table, skipped=unlabelled, skippable=entries)


def _read_layout(root: Path, paths: list[str], selection: Selection, labelled: bool, notices: list[str]) -> SampleTable:
    infer_ids = selection.patient_pattern is None
    if not labelled:
        with suppress(ChestlabError):  # unlabelled images are usable even if the set's lists cannot be read
            if covid_ct := read_covid_ct(root, paths, []):
                patients = {sample.path: sample.patient for sample in covid_ct.samples}
                return SampleTable(root, UNLABELLED, [Sample(p, patient=patients.get(p, "")) for p in paths], notices)
        return read_unlabelled(root, paths, notices, infer_ids)
    if covid_ct := read_covid_ct(root, paths, notices):
        return covid_ct
    table = read_class_folders(root, paths, list(notices), infer_ids)
    if public_set := as_sarscov2_ct(table) or as_radiography(table) or as_nlm_tuberculosis(table, paths, notices):
        return public_set
    folders = set(map(class_key, {sample.label for sample in table.samples}))
    if selection.classes and folders >= set(map(class_key, selection.classes)):
        return table
    label_map = LabelMap(selection.map)
    if folders and all(map(label_map.names, folders)):
        return table
    return _without_unsorted(replace(table, notices=table.notices + check_class_folders(table, paths)), label_map)


def _without_unsorted(table: SampleTable, label_map: LabelMap) -> SampleTable:
    """Leave out folders with a name such as `todo`, unless the map names them or there are no others."""
    labels = {sample.label for sample in table.samples}
    unsorted = {label for label in labels if is_placeholder(label) and not label_map.names(label)}
    if not unsorted or unsorted == labels:
        return table
    notice = f"Left out as no class, unless --data.classes names it: {some_of(sorted(unsorted))}."
    samples = [sample for sample in table.samples if sample.label not in unsorted]
    return replace(table, samples=samples, notices=[*table.notices, notice])
