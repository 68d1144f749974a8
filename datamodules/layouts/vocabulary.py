"""Recognising what a folder's name or a cell's text stands for, such as a date, a site, a scan or a view."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache

from chestlab.datamodules.samples import PUBLIC_CLASSES, class_key

_YEAR, _MONTH_NUMBER, _DAY_NUMBER = r"(19[89]\d|20[0-3]\d)", r"(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?"
    r"|dec(ember)?)"
)
_STORE = r"(images|imgs|files|scans|studies|volumes|slices|dicoms|batch|part|subset|fold|chunk|shard|archive)"
_FORMAT = r"(image|img|data|dataset|dicom|dcm|png|jpe?g|nifti|raw|processed|export|patients|cases|subjects)"
_SITE = r"(site|hospital|hosp|clinic|cent(re|er)|institution|collection|cohort|source|scanner|vendor)"
_COLLECTIONS = (
    r"(rsna|sirm|nih|bimcv|ricord|github|kaggle|radiopaedia|eurorad|chexpert|mimic|padchest|shenzhen|montgomery"
    r"|actualmed|ieee 8023|figure 1|siemens|ge|philips|toshiba|canon)"
)
_VIEWS = {
    "frontal": r"(pa|ap|frontal)( (supine|erect|semi erect|portable|view))?",
    "lateral": r"(l|ll|rl|lat|(left |right )?lateral)( view)?",
    "CT": r"ct|ct scans?|axial|coronal|sagittal",
    "X-ray": r"x ?rays?|cxr|cr|dx|xr",
}


@lru_cache(maxsize=4096)
def words(name: str) -> str:
    """Return `name` as lower-case words and numbers, so that `Batch_02b` becomes `batch 02 b`."""
    return " ".join(re.findall(r"\d+|[^\W\d_]+", name.casefold()))


def _named(*patterns: str) -> Callable[[str], bool]:
    pattern = re.compile("|".join(patterns))
    return lambda name: bool(pattern.fullmatch(words(name)))


is_year = _named(_YEAR)
is_month_name = _named(_MONTH)
is_day = _named(
    rf"{_YEAR}{_MONTH_NUMBER}{_DAY_NUMBER}( \d+)*",
    rf"{_YEAR} (\d\d?|{_MONTH}) \d\d?( t)?( \d+)*",
    rf"(\d\d? (\d\d?|{_MONTH})|{_MONTH} \d\d?) {_YEAR}",
)
# A date that could also be a patient's number, so that only the names beside it can tell.
is_numeric_date = _named(rf"{_YEAR}({_MONTH_NUMBER}{_DAY_NUMBER}?)?", rf"{_YEAR} {_MONTH_NUMBER}")
is_period = _named(
    rf"({_YEAR}|\d\d?) {_MONTH}|{_MONTH} ({_YEAR}|\d\d)|{_YEAR} \d\d? {_MONTH}|{_MONTH_NUMBER} {_YEAR}",
    rf"({_YEAR} )?(year|quarter|month|week|day|visit|timepoint|wave|phase|round) \d+",
    rf"{_YEAR} [qhw] \d\d?|q [1-4] {_YEAR}|baseline|follow ?up( \d+)?",
)
# A part of a download: `images_001`, `subset3`, `stage_2_train_images`.
is_storage = _named(
    rf"((stage \d|train|test|val|all|{_FORMAT}) )*{_STORE}( \d+| [a-z])?", rf"{_FORMAT}( {_FORMAT})*|(train|test) \d+"
)
is_site = _named(rf"([^\d ]+ )*{_SITE}( \d\d?|( [^\d ]+)*)", _COLLECTIONS)
# One of a patient's scans: `SR_2`, `study1`, or a DICOM UID.
is_scan = _named(r"(series|ser|sr|se|st|s|session|ses|study|scan|exam|acq|run|ct)( [a-z])? \d+.*", r"[12]( \d+){5,}")
is_placeholder = _named(
    r"to ?do|tb[acd]|pending|unknown|unk|uncertain|unsure|unclear|missing|undefined|unsorted|unassigned",
    r"(un|not |not yet )(label+ed|reviewed|read|annotated|classified)|no label|not (available|known|done)",
    r"to (be )?(label+(ed)?|review(ed)?|check(ed)?|sort(ed)?|determined|confirmed)|needs? review|awaiting .*",
)


def view_kind(name: str) -> str:
    """Return `frontal`, `lateral`, `CT` or `X-ray` if `name` is such a view or modality, or else an empty string."""
    return next((kind for kind, pattern in _VIEWS.items() if re.fullmatch(pattern, words(name))), "")


def is_public_class(name: str) -> bool:
    """Return whether `name` spells a class of the public sets, such as `COVID-19` or `Normal`."""
    return class_key(name) in PUBLIC_CLASSES


def holds_many_patients(name: str) -> bool:
    """Return whether a folder with this `name` is a batch, site, period, view or class, and so not one patient's."""
    is_view = len(name) > 1 and bool(view_kind(name))
    return is_storage(name) or is_site(name) or is_period(name) or is_view or is_public_class(name)


def has_digit(name: str) -> bool:
    """Return whether `name` contains a digit."""
    return any(map(str.isdigit, name))


def mostly(answers: Iterable[object]) -> bool:
    """Return whether more than half of `answers` are true. It is False if there are none."""
    found = list(map(bool, answers))
    return 2 * sum(found) > len(found)
