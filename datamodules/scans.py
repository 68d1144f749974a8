"""Treating a scan as one sample: a volume, a DICOM series, or a patient's folder of slices."""

import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts.vocabulary import mostly
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.patients.inferred import infer_patients
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.readers.decoded_image import MAX_SLICES
from chestlab.datamodules.readers.volume import is_volume
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import ChestlabError, some_of
from chestlab.storage import fingerprint

Level = Literal["auto", "image", "scan"]

_FEWEST_SLICES = 4  # a typical scan must have this many for `auto` to choose the level `scan`
_FILES_TRIED = 15


def load_at_level(
    table: SampleTable, preprocessing: Preprocessing, level: Level, cache: Path | None = None
) -> ImageSet:
    """Decode a table as single images or as whole scans.

    Args:
        table: The files and their labels.
        preprocessing: How to turn each file into square 8-bit images.
        level: What a row of the result is. `auto` chooses scans if the files are volumes or CT series, and each has one
            label.
        cache: The cache folder, or None for the default.

    Raises:
        ChestlabError: As `load_images` does, and at the level `scan` as `as_scans` does.
    """
    if level == "image" or (level == "auto" and not _may_be_scans(table)):
        return load_images(table, preprocessing, cache)
    slices = load_images(table, with_all_slices(preprocessing), cache)
    if level == "scan":
        return as_scans(slices)
    series = slices.rows.groupby("series")
    if (slices.rows["series"] != "").all() and series.size().median() >= _FEWEST_SLICES:
        with suppress(ChestlabError):  # the slices have labels of their own, so they stay single images
            return as_scans(slices)
    return load_images(table, preprocessing, cache)


def with_all_slices(preprocessing: Preprocessing) -> Preprocessing:
    """Return `preprocessing` changed to take up to `MAX_SLICES` slices of each volume."""
    return preprocessing.model_copy(update={"slices_per_scan": MAX_SLICES})


def as_scans(slices: ImageSet) -> ImageSet:
    """Group `slices` into a set with a row for each scan. A scan's fields are those of its middle slice.

    Raises:
        ChestlabError: If nothing says which images form a scan, or if the slices of one scan have different labels.
    """
    rows, notices = slices.rows, list(slices.notices)
    if slices.table.numbered_by_patient:
        rows = rows.assign(patient=infer_patients(slices, notices))
    folder = rows["file"].map(posixpath.dirname)
    patient = (rows["patient"].map(patient_key) + " " + rows["scan_id"].map(patient_key)).str.strip()
    is_loose = (rows["series"] == "") & (patient == "")
    for table, own in slices.each_set():
        if is_loose[own].any() and folder[own].nunique() <= 3 * len(slices.where(own).classes):
            raise ChestlabError(
                f"--level scan needs to know which images of {table.root} form a scan. Put each scan in a folder "
                "of its own, or give patient ids with --data.columns.patient or --data.patient_pattern."
            )
    # A volume file is always a scan of its own, even if its folder holds a duplicate or another of its series.
    key = rows["file"].where(rows["slice"] >= 0, folder + "\0" + rows["series"].mask(rows["series"] == "", patient))
    scan = pd.factorize(key)[0]
    rows = rows.iloc[np.argsort(scan, kind="stable")].reset_index(drop=True)
    each = rows.groupby(np.sort(scan))
    if (mixed := each["label"].nunique() > 1).any():
        raise ChestlabError(
            f"The slices of one scan have different labels: {some_of(each['file'].first()[mixed], 3)}. "
            "Give each scan one label, or classify slices with --level image."
        )
    count = each.size().to_numpy()
    first = count.cumsum() - count
    scans = rows.iloc[first + count // 2].reset_index(drop=True).assign(first=first, count=count)
    content = pd.Series(
        ["img-" + fingerprint(sorted(ids.str.replace(r"-\d+$", "", regex=True))) for _, ids in each["id"]]
    )
    place = scans["file"].where((scans["slice"] >= 0) | (count == 1), scans["file"].map(posixpath.dirname))
    name = scans["scan_id"].mask(scans["scan_id"] == "", scans["patient"])
    name = name.mask(scans["series"] != "", scans["series"].str[:8])
    scans = scans.assign(id=_numbered(content), path=place.mask(place.duplicated(keep=False), place + "#" + name))
    return replace(slices, rows=scans, notices=notices, slices=replace(slices, rows=rows))


def _numbered(ids: pd.Series) -> pd.Series:
    repeat = ids.groupby(ids).cumcount()
    return ids.mask(repeat > 0, ids + "-" + (repeat + 1).astype(str))


def _may_be_scans(table: SampleTable) -> bool:
    tried = table.samples[:: max(1, len(table.samples) // _FILES_TRIED)]
    return mostly(is_volume(file) or _is_ct_dicom(file) for file in (table.root / sample.path for sample in tried))


def _is_ct_dicom(file: Path) -> bool:
    if file.suffix.lower() in (".png", ".jpg", ".jpeg") or not file.is_file():
        return False
    import pydicom

    try:
        return bool(pydicom.dcmread(file, force=True, specific_tags=["Modality"]).get("Modality") == "CT")
    except Exception:  # the reader says what is wrong with it
        return False
