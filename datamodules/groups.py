"""Which pictures must stay on one side of a split."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from chestlab.datamodules.duplicates import duplicate_sets, join, signatures, similar_pairs
from chestlab.datamodules.image_set import ImageSet

KeptTogether = Literal["patients", "inferred patients", "duplicates only", "nothing"]

_RUN_LENGTHS = (30, 70)  # SARS-CoV-2 CT has some 10 to 50 slices a patient
_FEWEST_RUNS = 7
_SAME_PATIENT = 0.85


class Groups(NamedTuple):
    names: np.ndarray  # one per row
    kept_together: KeptTogether
    notices: list[str]


def find_groups(images: ImageSet, duplicates: np.ndarray | None = None) -> Groups:
    """Join rows that share a patient, a scan or a picture, directly or through others."""
    rows = images.rows
    sets = duplicate_sets(images.thumbnails) if duplicates is None else duplicates
    patient = rows["patient"].mask(rows["patient"] == "", rows["header_patient"])
    scan = ("scan-" + rows["series"]).where(rows["series"] != "", "")
    known = (patient != "") | (rows["slice"] >= 0) | (scan.duplicated(keep=False) & (scan != ""))
    kept_together: KeptTogether = "patients" if known.all() else "duplicates only"
    notices: list[str] = []
    if images.table.numbered_by_patient:
        patient, kept_together = _infer_patients(images, notices), "inferred patients"
        for first, second in similar_pairs(signatures(images.thumbnails), None, _SAME_PATIENT):
            sets = join(sets, first, second)  # a patient's second scan often lies in another run
    elif known.any() and not known.all():
        notices.append(f"{(~known).sum()} of {len(rows)} images have no patient id. Known patients are kept together.")

    positions = pd.Series(np.arange(len(rows)))
    for key in (patient.str.casefold(), rows["header_patient"].str.casefold(), scan):
        has_key = (key != "").to_numpy()
        sets = join(sets, positions.to_numpy()[has_key], positions.groupby(key).transform("min").to_numpy()[has_key])

    own_name = patient.mask(patient == "", scan.mask(scan == "", rows["id"]))
    names = own_name.groupby(sets).transform("first")
    # A folder's name may equal another patient's DICOM id.
    clash = pd.Series(sets).groupby(names).transform("nunique") > 1
    names = names.mask(clash, names + "-" + pd.Series(sets).astype(str))
    return Groups(names.to_numpy(object), kept_together, notices)


def _infer_patients(images: ImageSet, notices: list[str]) -> pd.Series:
    """Cut each class, in file number order, into runs that end where neighbouring slices are least alike."""
    rows, vectors = images.rows, signatures(images.thumbnails)
    numbers = np.array([int((re.findall(r"\((\d+)\)", path.rsplit("/")[-1]) or [0])[0]) for path in rows["path"]])
    patients = np.empty(len(rows), object)
    for label in images.classes:
        members = np.flatnonzero(rows["label"] == label)
        members = members[np.argsort(numbers[members], kind="stable")]
        shrink = min(1, len(members) / (_FEWEST_RUNS * _RUN_LENGTHS[0]))
        if shrink < 1:
            notices.append(f"With only {len(members)} {label} slices, inferred patients are shorter than real ones.")
        shortest, longest = (max(1, round(length * shrink)) for length in _RUN_LENGTHS)
        runs = np.split(members, _weakest_links(vectors[members], shortest, max(longest, 2 * shortest)))
        for number, run in enumerate(runs, 1):
            patients[run] = f"inferred-{label}-{number}"
    return pd.Series(patients, dtype=str)


def _weakest_links(vectors: np.ndarray, shortest: int, longest: int) -> list[int]:
    def link(cut: int) -> float:
        return float((vectors[max(0, cut - 3) : cut] @ vectors[cut : cut + 3].T).max())

    cuts, start = [], 0
    while len(vectors) - start > longest:
        start = min(range(start + shortest, min(start + longest, len(vectors) - shortest) + 1), key=link)
        cuts.append(start)
    return cuts
