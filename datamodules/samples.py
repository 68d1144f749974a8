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
WITHOUT_LABEL = "without a label that is used"  # a reason in `SampleTable.excluded`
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
    """One file and what is known of it. An empty field is unknown, and `source` is the site."""

    path: str  # relative to the table's root, with forward slashes
    label: str = ""
    patient: str = ""
    source: str = ""
    split: str = ""  # as given with the data
    scan_id: str = ""  # the narrower id that `patient` was derived from, which tells that patient's scans apart
    issuer: str = ""  # who issued the patient id, such as its set, if the id is valid only there
    aliases: tuple[str, ...] = ()  # the patient's other ids, where one file is listed under several


@dataclass(frozen=True)
class SampleTable:
    """The files of a data set and what is known of them, before any is decoded.

    `root` is the folder at which the samples' paths start, `layout` names how the set was arranged, and `notices` tell
    the user what was assumed in reading it. `numbered_by_patient` says that the set has no patient ids, but that each
    patient's files are numbered consecutively.
    """

    root: Path
    layout: str
    samples: list[Sample]
    notices: list[str] = field(default_factory=list)
    numbered_by_patient: bool = False
    optional_classes: tuple[str, ...] = ()  # used only when asked for
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)  # a manifest's other columns, by path
    # Like `attributes`, but with every cell, for the files that have several rows which differ in that column.
    repeated_cells: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)  # the names of the findings, if a label can list several
    number: str = ""  # what the labels measure, if they are numbers
    site_headings: tuple[str, ...] = ()
    unused_columns: tuple[str, ...] = ()  # the headings that a notice reports as unused
    patient_ids: PatientIds = "auto"
    # The labels as they were before a label map, if one was applied.
    labels_before_map: list[str] = field(default_factory=list)
    sets: tuple["JoinedSet", ...] = ()  # if it was joined from described sets
    # For the flow of images: how many files reading left out, by reason, and how many were left before labels were
    # mapped or chosen.
    excluded: dict[str, int] = field(default_factory=dict)
    listed: int = 0
    # With `skip_bad`: the rows that were left out, and by path the entry to record if a file proves unusable.
    skipped: list[Skipped] = field(default_factory=list)
    skippable: dict[str, Skipped] = field(default_factory=dict)
    # What a snapshot has recorded. While these are empty, files are taken as they are at the time of reading.
    digests: dict[str, str] = field(default_factory=dict)  # of each sample's content, by path
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, by path
    # Each kind's masks by path, or the reason why they cannot be used.
    masks: "dict[MaskKind, dict[str, Mask] | str]" = field(default_factory=dict)

    def file_size(self, path: str) -> int:
        """Return the size in bytes of the sample at `path`, as a snapshot recorded it or else as it is now."""
        return self.sizes[path] if path in self.sizes else (self.root / path).stat().st_size

    @property
    def label_kind(self) -> LabelKind:
        """Whether the labels are classes, findings or numbers."""
        if self.number:
            return NumberLabels(self.number)
        return FindingLabels(self.findings) if self.findings else ClassLabels()

    def as_classes(self) -> "SampleTable":
        """Return a copy of the table that treats its labels as classes, even if they were findings or numbers."""
        return replace(self, findings=[], number="")

    @property
    def synthetic(self) -> bool:
        """Whether any of the data are chestlab's phantoms."""
        if self.sets:
            return any(one.table.synthetic for one in self.sets)
        return (self.root / SYNTHETIC_MARKER).is_file()

    @property
    def name(self) -> str:
        """The name of the data in messages: the names of its sets, or else its folder."""
        return " + ".join(one.name for one in self.sets) or str(self.root)

    def patient_ids_of(self, issuer: str) -> PatientIds:
        """Return the `patient_ids` setting that applies to the ids from `issuer`."""
        return next((one.table.patient_ids for one in self.sets if one.issuer == issuer), self.patient_ids)


@dataclass(frozen=True)
class JoinedSet:
    """One of the sets that a table was joined from."""

    name: str
    location: Path  # its folder or manifest
    table: SampleTable  # as it was read alone
    prefix: str  # what the joined table puts before its paths
    issuer: str  # who issued its patient ids; empty if they are valid in every set

    def joined_path(self, own_path: str) -> str:
        """Return the path in the joined table of the file that this set calls `own_path`."""
        return posixpath.join(self.prefix, own_path)


def split_name(text: str) -> str:
    """Return `train`, `val` or `test` if `text` spells one, as `Training set` does, or else an empty string."""
    return _SPLIT_NAMES.get(re.sub(r"[\s_+/-]|(data|dataset|set|split|images)$", "", text.strip().casefold()), "")


@lru_cache(maxsize=4096)
def class_key(label: str) -> str:
    """Return a key that is equal for all spellings of `label`, such as `COVID-19` and `covid`.

    Signs, and separators between two digits, are kept, because they tell classes apart.
    """
    key = whole_number(unicodedata.normalize("NFKC", label).casefold().strip().rstrip(".\0"))
    return _PUBLIC_SPELLINGS.get(re.sub(r"(?<=\w)[ _-]+(?=\w)", "", key)) or _WORD_GAP.sub("", key)


def class_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each of `labels` to one name for its class: the public sets' name if any, or else the first spelling."""
    first = {name: name for name in PUBLIC_CLASSES}
    return {label: first.setdefault(class_key(label), label) for label in sorted(set(labels))}


def whole_number(text: str) -> str:
    """Return `text` without a trailing `.0` if it is a whole number, and otherwise unchanged."""
    return re.sub(r"^([-+]?\d+)[.,]0+$", r"\1", text)  # pandas writes 1 as 1.0 in a column that has gaps


def natural_order(path: str) -> tuple[list[str | int], str]:
    """Return a sort key for `path` that ignores case and puts 2 before 10."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", path))], path
