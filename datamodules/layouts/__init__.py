"""From a folder or manifest to a sample table. A layout is recognised by its files."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from chestlab.datamodules.layouts.class_folders import read_class_folders
from chestlab.datamodules.layouts.files import list_images
from chestlab.datamodules.layouts.manifest import Columns, read_manifest
from chestlab.datamodules.layouts.patients import with_patients_by_pattern
from chestlab.datamodules.layouts.public_sets import as_radiography, as_sarscov2_ct, luna_scan, read_covid_ct
from chestlab.datamodules.layouts.selection import Selection, choose_classes
from chestlab.datamodules.readers import looks_like_image
from chestlab.datamodules.samples import Sample, SampleTable
from chestlab.errors import ChestlabError

__all__ = ["Columns", "Selection", "choose_classes", "find_samples"]


def find_samples(
    location: str | PathLike[str],
    *,
    labelled: bool = True,
    columns: Columns | None = None,
    classes: Sequence[str] | None = None,
    where: Mapping[str, str] | None = None,
    patient_pattern: str | None = None,
) -> SampleTable:
    table = _read(Path(location), labelled, columns, where or {})
    if patient_pattern:
        table = with_patients_by_pattern(table, patient_pattern)
    return table if classes is None else choose_classes(table, classes)


def _read(path: Path, labelled: bool, columns: Columns | None, where: Mapping[str, str]) -> SampleTable:
    if not path.exists():
        raise ChestlabError(f"{path} does not exist. Expected a folder of images, or a CSV or xlsx manifest.")
    if path.is_file():
        if looks_like_image(path) or path.suffix.lower() == ".zip":
            raise ChestlabError(f"{path} is an image or an archive. Expected a folder, or a CSV or xlsx manifest.")
        return read_manifest(path, columns or Columns(), labelled, where)
    if where:
        raise ChestlabError(f"--data.where filters a manifest's rows, but {path} is a folder.")

    notices: list[str] = []
    paths = list_images(path, notices)
    if not labelled:
        return SampleTable(path, "unlabelled images", [Sample(p, patient=luna_scan(p)) for p in paths], notices)
    if covid_ct := read_covid_ct(path, paths, notices):
        return covid_ct
    table = read_class_folders(path, paths, notices)
    return as_sarscov2_ct(table) or as_radiography(table) or table
