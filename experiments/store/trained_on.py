"""Recording the images and patients that a run trained or validated on, and recognising them in another set."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from chestlab.datamodules.duplicates.hashes import HASH_BYTES, have_hash_among, image_hashes
from chestlab.datamodules.duplicates.kept import kept_matches
from chestlab.datamodules.duplicates.scan_slices import scan_thumbnails
from chestlab.datamodules.duplicates.search import is_blank
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.patients.sites import PatientId, are_among, patients_of
from chestlab.errors import ChestlabError
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.migrations import format_1_patients, lists_its_patients, scans_recorded_in_part
from chestlab.experiments.store.tables import read_csv
from chestlab.storage import FORMAT, atomic_write, read_versioned_json, write_json

_THUMBNAILS = "trained_on.npy"
_IDS = "trained_on.json"
_DECODER_NOISE = 2  # grey levels
KNOWN_BY_HASHES = (
    "A fetched model came with hashes of its training images, and without their patients' ids. Those images and the "
    "rest of their groups are recognised, but not a cropped copy, nor a patient who has only other images here. Its "
    "owner can upload the whole record with `--wandb.upload trained_on`."
)


@dataclass(frozen=True)
class Seen:
    """The thumbnails, patient ids and series UIDs by which some images are recognised. `|` gives the union of two.

    Of a model that was shared without its thumbnails, only `hashes` are known: its `image_hashes`, in hexadecimal.
    """

    thumbnails: np.ndarray
    patients: set[PatientId]
    series: set[str]
    hashes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, sets: Iterable[ImageSet], whole_volumes: bool = True) -> Self:
        """Return the record of some sets.

        Args:
            sets: Sets of single images or of scans.
            whole_volumes: Count a whole volume as seen even where a set has only some of its slices. This must be false
                for a random split, which tests on other slices of the same volume.
        """
        sets = list(sets)
        thumbnails = [images.thumbnails for images in sets if images.level == "image"]
        thumbnails += [scan_thumbnails(images)[0] for images in sets if whole_volumes or images.level == "scan"]
        rows = pd.concat(images.single_images()[0].rows for images in sets)
        return cls(np.concatenate(thumbnails), patients_of(rows), set(rows["series"]) - {""})

    @staticmethod
    def is_in(folder: RunFolder) -> bool:
        """Return whether `folder` has a record of what its model was trained on."""
        return (folder / _THUMBNAILS).is_file()

    @classmethod
    def as_recorded(cls, folder: RunFolder) -> Self:
        """Read the record in `folder` exactly as it was written.

        Raises:
            ChestlabError: If it is missing or damaged.
        """
        if not cls.is_in(folder):
            raise ChestlabError(f"{folder.path} has no {_THUMBNAILS}, which says what the model was trained on.")
        thumbnails = _read_thumbnails(folder)
        if not (folder / _IDS).is_file() and not lists_its_patients(folder):
            return cls(thumbnails, set(map(PatientId, format_1_patients(folder.path))), set())
        ids = read_versioned_json(folder / _IDS)
        patients = (
            map(PatientId._make, ids["patient_sites"]) if "patient_sites" in ids else map(PatientId, ids["patients"])
        )
        return cls(thumbnails, set(patients), set(ids["series"]), frozenset(ids.get("hashes", [])))

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Read the record in `folder`, and complete any partly recorded scans from the run's data.

        Raises:
            ChestlabError: If it is missing or damaged.
        """
        seen = cls.as_recorded(folder)
        if slices := scans_recorded_in_part(folder, seen.series):
            return replace(seen, thumbnails=np.concatenate([seen.thumbnails, scan_thumbnails(slices)[0]]))
        return seen

    def __or__(self, other: "Seen") -> "Seen":
        known = {thumbnail.tobytes() for thumbnail in self.thumbnails}
        added = other.thumbnails[[thumbnail.tobytes() not in known for thumbnail in other.thumbnails]]
        thumbnails, hashes = np.concatenate([self.thumbnails, added]), self.hashes | other.hashes
        return Seen(thumbnails, self.patients | other.patients, self.series | other.series, hashes)

    def as_hashes(self) -> "Seen":
        """Return a record that shows no image and names no patient, and so may leave the machine.

        Ids are left out rather than hashed, because they are short enough to be found again by trying them all.
        """
        hashes = {one.tobytes().hex() for one in image_hashes(self.thumbnails[~is_blank(self.thumbnails)])}
        return Seen(self.thumbnails[:0], set(), set(), self.hashes | hashes)

    def write(self, folder: RunFolder) -> None:
        """Write trained_on.npy and trained_on.json into `folder`."""
        with atomic_write(folder / _THUMBNAILS) as file:
            np.save(file, self.thumbnails)
        ids = {"format": FORMAT, "patients": sorted({one.key for one in self.patients}), "series": sorted(self.series)}
        if any(one.site or one.issuer for one in self.patients):
            ids["patient_sites"] = sorted(self.patients)
        if self.hashes:
            ids["hashes"] = sorted(self.hashes)
        write_json(folder / _IDS, ids)

    def images_in(self, images: ImageSet, groups: np.ndarray | None) -> np.ndarray:
        """Return for each of `images` whether it was seen.

        With `groups`, one seen image or series flags its whole group.
        """
        asked = [(images.thumbnails, np.arange(len(images)))]
        if groups is not None or images.level == "scan":
            asked.append(scan_thumbnails(images))
        thumbnails, owner = map(np.concatenate, zip(*asked, strict=True))
        hashes = np.frombuffer(bytes.fromhex("".join(self.hashes)), np.uint8).reshape(-1, HASH_BYTES)
        is_known = (kept_matches(thumbnails, self.thumbnails, images.cache) >= 0) | have_hash_among(thumbnails, hashes)
        found = np.bincount(owner, is_known, len(images)) > 0
        if groups is None:
            return found
        return _whole_groups(found | images.rows["series"].isin(self.series).to_numpy(), groups)

    def patients_in(self, images: ImageSet, groups: np.ndarray) -> np.ndarray:
        """Return for each of `images` whether its group in `groups` has the id of a patient who was seen.

        An id that is known to belong to another site's patient does not count.
        """
        return _whole_groups(are_among(images.rows, self.patients, images.table.patient_ids == "shared"), groups)


def saw_other_pixels(folder: RunFolder, images: ImageSet) -> bool:
    """Return whether the thumbnails recorded in `folder` differ from those that the same `images` give now."""
    if not Seen.is_in(folder) or not (folder / "splits.csv").is_file() or images.level == "scan":
        return False
    rows = read_csv(folder / "splits.csv")
    now = pd.Index(images.rows["id"]).get_indexer(rows["id"][rows["split"].isin(["train", "val"])])
    then = _read_thumbnails(folder)[: len(now)]  # the labelled set comes first
    gap = np.abs(then[now >= 0].astype(np.int16) - images.thumbnails[now[now >= 0]]).mean(axis=(1, 2))
    return bool((gap > _DECODER_NOISE).any())


def _read_thumbnails(folder: RunFolder) -> np.ndarray:
    try:
        return np.load(folder / _THUMBNAILS, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ChestlabError(f"{folder / _THUMBNAILS} is damaged. The run's command writes it again.") from error


def _whole_groups(found: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return pd.Series(found).groupby(groups).transform("any").to_numpy()
