"""The sample table: what every layout yields, before any file is decoded."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

SPLITS = ("train", "val", "test")
SYNTHETIC_MARKER = "SYNTHETIC.txt"

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_PUBLIC_SPELLINGS = {
    **dict.fromkeys(["covid", "covid19", "ctcovid"], "covid"),
    **dict.fromkeys(["noncovid", "noncovid19", "ctnoncovid"], "non_covid"),
    "normal": "normal",
    "viralpneumonia": "viral_pneumonia",
    "lungopacity": "lung_opacity",
}


PUBLIC_CLASSES = frozenset(_PUBLIC_SPELLINGS.values())


class Sample(NamedTuple):
    """One file. An empty field is unknown."""

    path: str  # relative to the table's root, with forward slashes
    label: str = ""
    patient: str = ""
    source: str = ""
    split: str = ""  # as given with the data


@dataclass(frozen=True)
class SampleTable:
    root: Path
    layout: str
    samples: list[Sample]
    notices: list[str] = field(default_factory=list)
    numbered_by_patient: bool = False
    optional_classes: tuple[str, ...] = ()  # used only when asked for

    @property
    def synthetic(self) -> bool:
        return (self.root / SYNTHETIC_MARKER).is_file()


def split_name(text: str) -> str:
    """`train`, `val` or `test` for their usual spellings; otherwise empty."""
    return _SPLIT_NAMES.get(text.strip().casefold(), "")


def class_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each spelling to one class name: the public name if there is one, else the first in any letter case."""
    first: dict[str, str] = {}
    keys = {label: unicodedata.normalize("NFKC", label).casefold().rstrip(".\0") for label in sorted(set(labels))}
    return {
        label: _PUBLIC_SPELLINGS.get(re.sub(r"(?<=\w)[ _-]+(?=\w)", "", key)) or first.setdefault(key, label)
        for label, key in keys.items()
    }


def natural_order(path: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", path))], path
