"""Finding the groups of images that must stay together in one split."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from chestlab.datamodules.duplicates.kept import kept_duplicate_sets
from chestlab.datamodules.duplicates.search import duplicates_within, join
from chestlab.datamodules.image_set import KEY_SLICES, ImageSet
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.patients.inferred import are_numbered, infer_patients, join_lookalikes
from chestlab.errors import Concern, some_of

KeptTogether = Literal["patients", "inferred patients", "duplicates only", "nothing"]


class Groups(NamedTuple):
    """The group of each row, what the groups are known to keep together, and notices for the user."""

    names: np.ndarray  # one per row
    kept_together: KeptTogether
    notices: list[str]


def find_groups(images: ImageSet, duplicates: np.ndarray | None = None) -> Groups:
    """Group the rows that share a patient or a scan, or are duplicates, directly or through other rows.

    Args:
        images: The images or scans.
        duplicates: The result of `duplicate_sets` for the images, if it is already known.
    """
    if images.slices is not None:
        slices, owner = images.single_images(None if images.table.numbered_by_patient else KEY_SLICES)
        groups = find_groups(slices)
        return groups._replace(names=groups.names[np.unique(owner, return_index=True)[1]])
    rows = images.rows
    sets = kept_duplicate_sets(images) if duplicates is None else duplicates
    # Findings change between a patient's films, which can look alike.
    notices = _two_labels(images, sets) if images.table.label_kind.are_classes else []
    patient = rows["patient"].mask(rows["patient"] == "", rows["header_patient"])
    scan = ("scan-" + rows["series"]).where(rows["series"] != "", "")
    known = (patient != "") | (rows["slice"] >= 0) | (scan.duplicated(keep=False) & (scan != ""))
    kept_together: KeptTogether = "patients" if known.all() else "duplicates only"
    if images.table.numbered_by_patient:
        numbered = are_numbered(images)
        patient, known = patient.mask(numbered, infer_patients(images, notices)), known | numbered
        kept_together = "inferred patients" if known.all() else "duplicates only"
        sets = join_lookalikes(sets, images.thumbnails, numbered)
    if len(rows) and (patient == "").all():
        advice = "--data.columns.patient names a manifest's column, and --data.patient_pattern finds ids in paths."
        risk = f"A patient with several {'scans' if known.any() else 'images'} can be in several splits"
        notices.append(Concern(f"No patient ids were found. {risk}, which inflates every figure. {advice}"))
    elif not known.all():
        where = f" They are in {some_of(images.set_names[~known].unique())}." if images.table.sets else ""
        notices.append(
            Concern(f"{(~known).sum()} of {len(rows)} images have no patient id, so their patients can leak.{where}")
        )

    positions = pd.Series(np.arange(len(rows)))
    for key in (patient.map(patient_key), rows["header_patient"].map(patient_key), scan):
        has_key = (key != "").to_numpy()
        sets = join(sets, positions.to_numpy()[has_key], positions.groupby(key).transform("min").to_numpy()[has_key])

    # The name decides the group's split, so choose the one that is least likely to change as images are added.
    names = rows["id"].groupby(sets).transform("first")
    for better in (scan, patient):
        names = better.mask(better == "").groupby(sets).transform("first").fillna(names)
    # A folder's name may equal another patient's DICOM id.
    clash = pd.Series(sets).groupby(names).transform("nunique") > 1
    names = names.mask(clash, names + "-" + pd.Series(sets).astype(str))
    return Groups(names.to_numpy(object), kept_together, notices)


def _two_labels(images: ImageSet, sets: np.ndarray) -> list[str]:
    alike = _has_two_labels(images.rows, sets)
    images, sets = images.where(alike), sets[alike]
    if not len(images):
        return []
    # Two films of one patient can look alike, and rightly differ in their labels.
    rows, sets = images.rows, duplicates_within(sets, images.thumbnails, images.pixels, images.boxes)
    disputed = _has_two_labels(rows, sets)
    if not disputed.any():
        return []
    one_of_each = rows.assign(set=sets)[disputed & (rows["label"] != "")].drop_duplicates(["set", "label"])
    cases = one_of_each.groupby("set", sort=False)["path"].agg(" = ".join)
    return [
        Concern(
            f"The same image has different labels: {some_of(cases, 2)}. "
            "A model cannot be right about both. `chestlab audit` shows them side by side."
        )
    ]


def _has_two_labels(rows: pd.DataFrame, sets: np.ndarray) -> np.ndarray:
    return rows["label"].mask(rows["label"] == "").groupby(sets).transform("nunique").to_numpy() > 1
