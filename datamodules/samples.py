"""The sample table: what every layout yields, before any file is decoded."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from chestlab.datamodules.label_kinds import ClassLabels, FindingLabels, LabelKind, NumberLabels
from chestlab.datamodules.skipped import Skipped

if TYPE_CHECKING:
    from chestlab.datamodules.masks.finding import Mask, MaskKind

SPLITS = ("train", "val", "test")
SET_COLUMN = "set"  # the attribute that names each image's set, in a table that joins several
SYNTHETIC_MARKER = "SYNTHETIC.txt"

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
_PUBLIC_SPELLINGS = {
    **dict.fromkeys(["covid", "covid19", "ctcovid"], "covid"),
    **dict.fromkeys(["noncovid", "noncovid19", "ctnoncovid"], "non_covid"),
    "normal": "normal",
    "viralpneumonia": "viral_pneumonia",
    "lungopacity": "lung_opacity",
}
_LETTER, _GAP = r"[^\W\d_]", r"(?:[\s_]+|-| - )"
_WORD_GAP = re.compile(rf"(?<={_LETTER}){_GAP}(?=[^\W_])|(?<=\d){_GAP}(?={_LETTER})")

PUBLIC_CLASSES = frozenset(_PUBLIC_SPELLINGS.values())

PatientIds = Literal["auto", "shared", "per_site"]  # whether an id is one person at every site


class Sample(NamedTuple):
    """One file. An empty field is unknown."""

    path: str  # relative to the table's root, with forward slashes
    label: str = ""
    patient: str = ""
    source: str = ""
    split: str = ""  # as given with the data
    scan_id: str = ""  # the narrower id that `patient` was widened from, which still tells that patient's scans apart
    issuer: str = ""  # who gave out the patient id, such as its set, if the id holds only there
    aliases: tuple[str, ...] = ()  # the patient's other ids, where one file is listed under several


@dataclass(frozen=True)
class SampleTable:
    root: Path
    layout: str
    samples: list[Sample]
    notices: list[str] = field(default_factory=list)
    numbered_by_patient: bool = False
    optional_classes: tuple[str, ...] = ()  # used only when asked for
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)  # a manifest's other columns, by path
    # Like `attributes`, but with every cell, for the files that have several rows which differ in that column.
    repeated_cells: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)  # if a label can list several
    number: str = ""  # what the labels measure, if they are numbers
    site_headings: tuple[str, ...] = ()
    unused_columns: tuple[str, ...] = ()  # the headings that a notice calls so
    patient_ids: PatientIds = "auto"
    labels_before_map: list[str] = field(default_factory=list)  # all that a map could name, if one was applied
    sets: tuple["JoinedSet", ...] = ()  # if it was joined from described sets
    # With `skip_bad`: the rows that were left out, and by path the entry that a sample gets if its file is of no use.
    skipped: list[Skipped] = field(default_factory=list)
    skippable: dict[str, Skipped] = field(default_factory=dict)
    # What a snapshot has fixed. While these are empty, the files count as they are whenever they are read.
    digests: dict[str, str] = field(default_factory=dict)  # of each sample's content, by path
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by path
    masks: "dict[MaskKind, dict[str, Mask] | str]" = field(default_factory=dict)  # or why they cannot be used

    def file_size(self, path: str) -> int:
        """A sample's size in bytes, as a snapshot fixed it or else as it is now."""
        return self.sizes[path] if path in self.sizes else (self.root / path).stat().st_size

    @property
    def label_kind(self) -> LabelKind:
        """What its labels stand for."""
        if self.number:
            return NumberLabels(self.number)
        return FindingLabels(self.findings) if self.findings else ClassLabels()

    def as_classes(self) -> "SampleTable":
        """Return the table that takes its labels for classes, whatever they stood for."""
        return replace(self, findings=[], number="")

    @property
    def synthetic(self) -> bool:
        if self.sets:
            return any(one.table.synthetic for one in self.sets)
        return (self.root / SYNTHETIC_MARKER).is_file()

    @property
    def name(self) -> str:
        """What a message calls it."""
        return " + ".join(one.name for one in self.sets) or str(self.root)

    def patient_ids_of(self, issuer: str) -> PatientIds:
        """Whether the ids from this issuer hold at all of its sites."""
        return next((one.table.patient_ids for one in self.sets if one.issuer == issuer), self.patient_ids)


@dataclass(frozen=True)
class JoinedSet:
    """One of the sets that a table was joined from."""

    name: str
    location: Path  # its folder or manifest
    table: SampleTable  # as it was read alone
    prefix: str  # what the joined table puts before its paths
    issuer: str  # of its patient ids; empty if they hold everywhere

    def joined_path(self, own_path: str) -> str:
        return posixpath.join(self.prefix, own_path)


def split_name(text: str) -> str:
    """`train`, `val` or `test` for their usual spellings, such as `Training set`; otherwise empty."""
    return _SPLIT_NAMES.get(re.sub(r"[\s_+/-]|(data|dataset|set|split|images)$", "", text.strip().casefold()), "")


@lru_cache(maxsize=4096)
def class_key(label: str) -> str:
    """Equal for the spellings of one class. Signs, and whatever lies between two digits, tell classes apart."""
    key = whole_number(unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".\0"))
    return _PUBLIC_SPELLINGS.get(re.sub(r"(?<=\w)[ _-]+(?=\w)", "", key)) or _WORD_GAP.sub("", key)


def class_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each spelling to one class name: the public name if there is one, else the first spelling."""
    first = {name: name for name in PUBLIC_CLASSES}
    return {label: first.setdefault(class_key(label), label) for label in sorted(set(labels))}


def whole_number(text: str) -> str:
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", text)  # 1.0 is how a column with gaps comes back from pandas


def natural_order(path: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", path))], path
