"""Whether an id that two sites both have is one patient, and finding a patient again in another set.

An id's issuer is whoever gave it out. Equal ids from different issuers are different people, so such an id is
written with its issuer in front, as in `east/11`. An id without an issuer holds everywhere.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from chestlab.datamodules.layouts.class_folders import NEUTRAL_FOLDERS
from chestlab.datamodules.layouts.nested_ids import possible_patient
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.layouts.vocabulary import holds_many_patients, is_day, is_month_name, is_scan, is_site, words
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.samples import SampleTable, class_key, split_name
from chestlab.errors import ChestlabError, some_of

_ID_COLUMNS = ("patient", "header_patient")
_FEWEST_SHARED = 3  # fewer shared ids than this are taken for patients who moved between sites
_MOST_BY_CHANCE = 6  # chance explains up to this multiple of the expected number of equal ids
_SEXES = {"m": "m", "male": "m", "f": "f", "female": "f"}
_OCCASIONS = re.compile(r"(pre|post|before|after|inspir|expir|admission|discharge|first|second|original|augmented).*")


class PatientId(NamedTuple):
    """One patient, as a run records them."""

    key: str  # the `patient_key` of the id as it was written
    site: str = ""  # a `class_key`; empty if unknown
    issuer: str = ""  # also a `class_key`; empty if the id is valid everywhere

    def is_from_elsewhere(self, other: "PatientId") -> bool:
        """Return whether this patient and `other` are known to be different people, even if their keys are equal."""
        return bool(self.issuer != other.issuer and self.site and other.site and self.site != other.site)


def with_issuers(rows: pd.DataFrame, table: SampleTable, notices: list[str]) -> pd.DataFrame:
    """Put the issuer in front of each id that has one: the sample's own `issuer`, and its site if ids are per site.

    Args:
        rows: The rows of an `ImageSet`, with the ids as they are written.
        table: The samples that they come from. Its `patient_ids` says whether sites share their ids.
        notices: A list to which any notice is appended.

    Returns:
        The rows with those ids, and with the columns `patient_issuer`, `header_patient_issuer` and `id_site`.

    Raises:
        ChestlabError: If sites have many ids in common, and neither the data nor the user says what that means.
    """
    has_sites = bool((rows["source"] != "").any())
    sites = rows["source"] if has_sites else _site_folders(rows, table)
    sites = sites.groupby(sites.map(class_key)).transform("first")
    changes = {"id_site": sites}
    for column in _ID_COLUMNS:
        keys = rows[column].map({name: patient_key(name) for name in rows[column].unique()})
        issuers = rows["issuer"]
        ids = pd.DataFrame({"issuer": issuers, "key": keys, "site": sites, "file": rows["file"]})[keys != ""]
        for issuer, own in ids.groupby("issuer"):
            rule = table.patient_ids_of(str(issuer))
            if rule == "per_site" or (rule == "auto" and _are_per_site(own, table, has_sites, notices)):
                # An image without a site could be from any site, so its id is taken for one patient everywhere.
                placed = own.index[~own["key"].isin(own["key"][own["site"] == ""])]
                issuers = issuers.mask(issuers.index.isin(placed), (issuers + "/" + sites).str.lstrip("/"))
        issuers = issuers.where(keys != "", "")
        one_spelling = rows[column].groupby(keys).transform("first")
        changes[column] = rows[column].mask(issuers != "", issuers + "/" + one_spelling)
        changes[f"{column}_issuer"] = issuers
    return rows.assign(**changes)


def patients_of(rows: pd.DataFrame) -> set[PatientId]:
    """Return all patients in an `ImageSet`'s `rows`, by the ids of its table and of its DICOM headers."""
    return {one for ids in _ids_by_row(rows) for one in ids if one.key}


def are_among(rows: pd.DataFrame, patients: Iterable[PatientId], by_key_alone: bool = False) -> np.ndarray:
    """Return which rows could show one of `patients`, who come from another set.

    Args:
        rows: The rows of an `ImageSet`.
        patients: What `patients_of` returned for the other set.
        by_key_alone: Ignore sites and issuers, because the user says that all sites share their ids.

    Returns:
        A bool for each row.
    """
    by_key, by_wider_key = defaultdict(list), defaultdict(list)
    for patient in patients:
        by_key[patient.key].append(patient)
        by_wider_key[possible_patient(patient.key)].append(patient)

    def is_known(one: PatientId) -> bool:
        # One set may have shown that 7a is a scan of patient 7, where the other had too few scans to tell.
        alike = [*by_key[one.key], *by_key[possible_patient(one.key)], *by_wider_key[one.key]]
        return any(by_key_alone or not one.is_from_elsewhere(other) for other in alike)

    known = {one for one in patients_of(rows) if is_known(one)}
    return np.array([not known.isdisjoint(ids) for ids in _ids_by_row(rows)], bool)


def _ids_by_row(rows: pd.DataFrame) -> list[list[PatientId]]:
    each_row = zip(*(_ids(rows, column) for column in _ID_COLUMNS), rows["aliases"], strict=True)
    return [
        [own, in_header, *(own._replace(key=patient_key(alias)) for alias in aliases)]
        for own, in_header, aliases in each_row
    ]


def share_more_than_by_chance(ours: set[str], theirs: set[str]) -> bool:
    """Return whether the `patient_key`s `ours` and `theirs` overlap too much for two independent numberings."""
    common = len(ours & theirs)
    return common >= _FEWEST_SHARED and common > _MOST_BY_CHANCE * _common_by_chance(ours, theirs)[0]


def _ids(rows: pd.DataFrame, column: str) -> list[PatientId]:
    cells = list(zip(*(rows[name].tolist() for name in (column, "id_site", f"{column}_issuer")), strict=True))
    distinct = {
        (name, site, issuer): PatientId(
            patient_key(name.removeprefix(f"{issuer}/")), class_key(site), class_key(issuer)
        )
        for name, site, issuer in set(cells)
    }
    return [distinct[one] for one in cells]


def _site_folders(rows: pd.DataFrame, table: SampleTable) -> pd.Series:
    """Where no column gives sites, the folders above a patient's own that could be sites."""
    classes = set(map(class_key, rows["label"].unique())) - {""} if table.label_kind.are_classes else set()

    def could_be_site(name: str) -> bool:
        if is_site(name):
            return True
        if not classes or class_key(name) in classes | NEUTRAL_FOLDERS or split_name(name):
            return False
        is_other = holds_many_patients(name) or is_day(name) or is_month_name(name) or is_scan(name)
        return not (is_other or re.search(r"\d{3}|^\d+$", name) or _OCCASIONS.fullmatch(words(name)))

    def site_of(folder: str, patient: str) -> str:
        parts = folder.split("/")
        own = next((place for place, part in enumerate(parts) if patient and patient in part), len(parts))
        return "/".join(part for part in parts[:own] if part in candidates)

    folders = [file.rpartition("/")[0] for file in rows["file"]]
    candidates = set(filter(could_be_site, {part for folder in set(folders) for part in folder.split("/") if part}))
    patients = (patient.rpartition("/")[2] for patient in rows["patient"])
    sites = pd.Series(list(map(site_of, folders, patients)), rows.index, dtype=str)
    return sites if sites.nunique() > 1 else rows["source"]


def _are_per_site(ids: pd.DataFrame, table: SampleTable, has_sites: bool, notices: list[str]) -> bool:
    ids = ids[ids["site"] != ""]
    shared = ids[ids.groupby("key")["site"].transform("nunique") > 1]
    if shared["key"].nunique() < _FEWEST_SHARED:
        return False
    if differing := _count_differing_in_sex(shared, table):
        notices.append(
            f"Each site numbers its own patients, since {differing} ids are a man at one site and a woman at another. "
            "--data.patient_ids decides otherwise."
        )
        return True
    if _have_one_folder_each(shared, ids):
        return False
    counts = shared.groupby("site")["key"].nunique()
    keys = ids[ids["site"].isin(counts.index[counts >= _FEWEST_SHARED])].groupby("site")["key"].agg(set)
    # That a folder is a site is only a guess, so it takes stronger evidence to stop the run for folders.
    are_suspect = _could_coincide if has_sites else _both_count_from_one
    for (first, ours), (second, theirs) in combinations(keys.items(), 2):
        if len(common := ours & theirs) >= _FEWEST_SHARED and are_suspect(ours, theirs):
            raise ChestlabError(
                f"In {table.name}, the sites {first} and {second} have {len(common)} patient ids in common "
                f"({some_of(sorted(common, key=lambda key: (len(key), key)), 3)}), and the data does not show whether "
                "these are the same people. If each site numbers its own patients, add --data.patient_ids per_site. "
                "If an id is one person at every site, add --data.patient_ids shared."
            )
    return False


def _have_one_folder_each(shared: pd.DataFrame, ids: pd.DataFrame) -> bool:
    """Whether each shared id's files, from all its sites, lie together in a folder that holds no other patient's."""
    folders = ids["file"].str.rpartition("/")[0]
    is_own = ids["key"].groupby(folders).transform("nunique") == 1
    is_only = folders.groupby(ids["key"]).transform("nunique") == 1
    return bool((is_own & is_only)[ids["key"].isin(shared["key"])].all())


def _count_differing_in_sex(shared: pd.DataFrame, table: SampleTable) -> int:
    """How many ids are of another sex at another site, or 0 if typing errors could explain that many."""
    headings = [name for name in table.attributes if re.fullmatch("(patients?)?(sex|gender)", heading_key(name))]
    if not headings:
        return 0
    cells = table.attributes[headings[0]]
    known = shared.assign(sex=[_SEXES.get(cells.get(file, "").casefold()) for file in shared["file"]]).dropna()
    sexes = known.drop_duplicates(["key", "site"]).groupby("key")["sex"].agg(["size", "nunique"])
    differing = int((sexes["nunique"] > 1).sum())
    return differing if differing >= max(_FEWEST_SHARED, 0.2 * (sexes["size"] > 1).sum()) else 0


def _could_coincide(ours: set[str], theirs: set[str]) -> bool:
    """Whether two sites that counted independently would have about as many ids in common as these do.

    Sites with one numbering avoid each other's ids, and long or random ids are never equal by chance.
    """
    by_chance, in_common_range = _common_by_chance(ours, theirs)
    common = len(ours & theirs)
    # A few patients who moved lie within the other site's range of numbers, while the rest of their site does not.
    are_many = common >= 0.25 * min(len(ours), len(theirs)) or (in_common_range / [len(ours), len(theirs)]).min() >= 0.3
    return bool(are_many and 0.6 * by_chance <= common <= _MOST_BY_CHANCE * by_chance)


def _common_by_chance(ours: set[str], theirs: set[str]) -> tuple[float, np.ndarray]:
    """How many equal ids to expect of two independent numberings, and how many of each lie in their common range."""
    by_chance, in_common_range = 0.0, np.zeros(2)
    our_numbers, their_numbers = _numbers_by_form(ours), _numbers_by_form(theirs)
    for form in our_numbers.keys() & their_numbers.keys():
        both = our_numbers[form], their_numbers[form]
        low, high = max(map(min, both)), min(map(max, both))
        if low <= high:
            counts = [sum(low <= number <= high for number in numbers) for numbers in both]
            by_chance += counts[0] * counts[1] / (high - low + 1)
            in_common_range += counts
    return by_chance, in_common_range


def _both_count_from_one(ours: set[str], theirs: set[str]) -> bool:
    numbers = [[one for found in _numbers_by_form(keys).values() for one in found] for keys in (ours, theirs)]
    count_from_one = all(found and min(found) <= 2 and len(found) >= 0.8 * max(found) for found in numbers)
    return count_from_one and len(ours & theirs) >= 0.8 * min(len(ours), len(theirs))


def _numbers_by_form(keys: set[str]) -> dict[tuple[str, str], list[int]]:
    """Return the last number in each id, grouped by the text before and after it."""
    numbers = defaultdict(list)
    for found in filter(None, (re.fullmatch(r"(.*?)(\d{1,18})(\D*)", key) for key in keys)):
        numbers[found[1], found[3]].append(int(found[2]))
    return numbers
