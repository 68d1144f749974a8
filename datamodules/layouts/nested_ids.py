"""Ids that name one scan or visit of a patient, and the wider id of that patient within them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from chestlab.datamodules.layouts.vocabulary import is_day, mostly
from chestlab.datamodules.patients.ids import patient_key

_OCCASION = r"scan|study|series|exam|visit|session|ses|recon|day|week|month|time(?:point)?|tp|follow[ _-]?up|fu|ct|cxr"
_NAMED_PART = re.compile(
    rf"(.*?\d.*?|[^\W\d]+)[ _.-]+(?:(?:{_OCCASION})[ _-]?\d+|baseline|follow[ _-]?up|pre|post|[vt]\d\d?)(?:[ _.-].*)?",
    re.IGNORECASE,
)
_DATED_PART = re.compile(r"(.+?)[ _.-]((?:19|20)\d\d[_.-]?\d\d[_.-]?\d\d)")
_LETTERED_PART = re.compile(r"((?:.*[\W_])?[a-z]*\d+)[ _.-]?([a-z])(?:[ _.-]\d\d?)?", re.IGNORECASE)
_NUMBERED_PART = re.compile(r"(.*\d)[ _.-](\d\d?)")
_FEWEST_PATIENTS = 5
_MOST_SCANS = 6  # a typical patient has at most this many scans; a site or a batch has more


def wider_ids(ids: Iterable[str], *, may_be_scans: bool) -> dict[str, str]:
    """Find the ids that are one patient's, such as `7a` and `7b`, or `K7_scan1` and `K7_scan2`.

    Args:
        ids: All the ids of a set.
        may_be_scans: True if nothing says that they name patients. Only then is `7_2` read as the second scan of
            patient 7, since a trial numbers the second patient of site 7 in the same way.

    Returns:
        The patient's id for each id that has a wider one. Other ids are left out.
    """
    names = set(ids) - {""}
    named = {name: found[1] for name in names if (found := _NAMED_PART.fullmatch(name))}
    named |= {name: found[1] for name in names if (found := _DATED_PART.fullmatch(name)) and is_day(found[2])}
    wider = named if _are_patients(named) else {}
    wider |= lettered_ids(names - wider.keys())
    if may_be_scans:
        numbered = _counted(names - wider.keys(), _NUMBERED_PART, "1")
        wider |= numbered if len(set(numbered.values())) >= _FEWEST_PATIENTS and _are_patients(numbered) else {}
    return wider


def lettered_ids(ids: Iterable[str]) -> dict[str, str]:
    """Map `ids` such as `7a`, `7b` and `7_c_1` to `7`, if the set's letters count scans. Other ids are left out."""
    return _counted(set(ids), _LETTERED_PART, "a")


def possible_patient(key: str) -> str:
    """Return `key` without an ending that could name a scan, judging by this id alone."""
    found = _NAMED_PART.fullmatch(key) or _LETTERED_PART.fullmatch(key)
    return found[1] if found else key


def hold_few_each(sizes: Collection[int]) -> bool:
    """Return whether ids that hold `sizes` narrower ids each are patients with scans, and not sites with patients."""
    return len(sizes) >= _FEWEST_PATIENTS and mostly(size <= min(_MOST_SCANS, len(sizes) - 1) for size in sizes)


def _are_patients(wider: dict[str, str]) -> bool:
    """Return whether the wider ids could be patients. `covid_ct1` to `covid_ct80` are not one patient's scans."""
    members = defaultdict(list)
    for name, patient in wider.items():
        members[patient].append(name)
    sizes = list(map(len, members.values()))
    is_short_list = all(re.search(r"\d", patient) for patient in members) and all(size <= 3 for size in sizes)
    return is_short_list or hold_few_each(sizes)


def _counted(names: set[str], pattern: re.Pattern[str], first: str) -> dict[str, str]:
    """Map names to their stems if the endings count scans, which means that they mostly start at `first`.

    That rules out a check letter, or M and F.
    """
    parts = {name: (found[1], patient_key(found[2])) for name in names if (found := pattern.fullmatch(name))}
    endings = defaultdict(set)
    for stem, ending in parts.values():
        endings[stem].add(ending)
    for stem in endings.keys() & names:  # 7 and 7b
        endings[stem] |= {first, ""}
    repeated = [found for found in endings.values() if len(found) > 1]
    if not all(mostly(found & {first, "0"} for found in some) for some in (repeated, endings.values())):
        return {}
    if first == "a" and not mostly(max(found) <= chr(ord("a") + len(found)) for found in repeated):
        return {}
    return {name: stem for name, (stem, _) in parts.items()}
