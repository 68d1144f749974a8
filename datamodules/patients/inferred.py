"""Inferring the patients of a set that has no ids, but numbers its slices patient by patient."""

import re

import numpy as np
import pandas as pd

from chestlab.datamodules.duplicates.search import join, signatures
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.samples import class_names

_RUN_LENGTHS = (30, 70)  # SARS-CoV-2 CT has some 10 to 50 slices a patient
_FEWEST_RUNS = 7
_SAME_PATIENT = 0.85
_BLOCK = 512


def infer_patients(images: ImageSet, notices: list[str]) -> pd.Series:
    """Return the patient of each of `images`: inferred if its set is numbered by patient, and otherwise as given.

    A warning is appended to `notices` if a class has too few slices for realistic patients.
    """
    patients = images.rows["patient"].to_numpy(object, copy=True)
    for table, own in images.each_set():
        if table.numbered_by_patient and own.any():
            issuer = images.set_names[own].iloc[0] + "/" if images.table.sets else ""
            patients[own] = issuer + _runs_of(images.where(own), notices)
    return pd.Series(patients, dtype=str)


def are_numbered(images: ImageSet) -> np.ndarray:
    """Return a boolean mask of the `images` that come from a set which is numbered by patient."""
    return np.any([own & table.numbered_by_patient for table, own in images.each_set()], axis=0)


def _runs_of(images: ImageSet, notices: list[str]) -> np.ndarray:
    """Cut each class, in file number order, into runs that end where neighbouring slices are least alike."""
    rows, vectors = images.rows, signatures(images.thumbnails)
    numbers = np.array([int((re.findall(r"\((\d+)\)", path.rsplit("/")[-1]) or [0])[0]) for path in rows["path"]])
    patients = np.empty(len(rows), object)
    # Files are numbered within the class in their name, which a label map may since have changed.
    stems = pd.Series([path.rsplit("/")[-1].partition("(")[0].strip() for path in rows["path"]])
    classes = stems.map(class_names(stems))
    for label in sorted(set(classes)):
        members = np.flatnonzero(classes == label)
        members = members[np.argsort(numbers[members], kind="stable")]
        shrink = min(1, len(members) / (_FEWEST_RUNS * _RUN_LENGTHS[0]))
        if shrink < 1:
            notices.append(f"With only {len(members)} {label} slices, inferred patients are shorter than real ones.")
        shortest, longest = (max(1, round(length * shrink)) for length in _RUN_LENGTHS)
        runs = np.split(members, _weakest_links(vectors[members], shortest, max(longest, 2 * shortest)))
        for number, run in enumerate(runs, 1):
            patients[run] = f"inferred-{label}-{number}"
    return patients


def join_lookalikes(sets: np.ndarray, thumbnails: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Merge the sets of similar slices, because a patient's second scan often has distant file numbers.

    Args:
        sets: A set number for each image.
        thumbnails: The images' thumbnails.
        among: A boolean mask of the images to compare.

    Returns:
        The new set numbers.
    """
    vectors, row = signatures(thumbnails[among]), np.flatnonzero(among)
    for start in range(0, len(vectors), _BLOCK):
        first, second = np.nonzero(vectors[start : start + _BLOCK] @ vectors.T > _SAME_PATIENT)
        sets = join(sets, row[start + first], row[second])
    return sets


def _weakest_links(vectors: np.ndarray, shortest: int, longest: int) -> list[int]:
    def link(cut: int) -> float:
        return float((vectors[max(0, cut - 3) : cut] @ vectors[cut : cut + 3].T).max())

    cuts, start = [], 0
    while len(vectors) - start > longest:
        start = min(range(start + shortest, min(start + longest, len(vectors) - shortest) + 1), key=link)
        cuts.append(start)
    return cuts
