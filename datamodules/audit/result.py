"""The content of audit.json as typed objects. Its scores are balanced accuracies."""

from pydantic import BaseModel


class Counts(BaseModel):
    """How many images and groups a set has, and how its images divide by class, split, site and set."""

    images: int
    groups: int
    by_class: dict[str, int]
    by_split: dict[str, dict[str, int]]
    by_source: dict[str, dict[str, int]]
    by_set: dict[str, int] = {}


class SharedImages(BaseModel):
    """What two sets have in common. Each count is a pair: of images in the first set, and in the second."""

    sets: tuple[str, str]
    duplicates: tuple[int, int]
    similar: tuple[int, int]
    paths: list[tuple[str, str]]  # of each duplicate in the first set, and of one of its duplicates in the second


class Leakage(BaseModel):
    """The score of copying the nearest training thumbnail's label, on a random and on a grouped split."""

    random: float
    grouped: float


class Shortcuts(BaseModel):
    """The scores of guessing by chance, and from the image border, file properties or the table's columns alone.

    A column that the table lacks has no score. `table` is that of all its columns together.
    """

    chance: float
    border: float
    file_properties: float
    site: float | None = None
    view: float | None = None
    sex: float | None = None
    age: float | None = None
    table: float | None = None


class Problem(BaseModel):
    """One problem that the audit found: a short name for its `kind`, and a `text` for the user."""

    kind: str
    text: str


class AuditResult(BaseModel):
    """What an audit found. The field `findings` lists its problems, and images are named by their paths."""

    layout: str
    synthetic: bool
    kept_together: str
    counts: Counts
    sizes: dict[str, int]
    modes: dict[str, int]
    unreadable_reasons: dict[str, str]
    duplicates: list[list[str]]
    similar: list[list[str]] = []
    conflicting_labels: list[list[str]]
    shared_with_second_set: list[list[str]]
    shared_between_sets: list[SharedImages] = []
    given_split_leaks: list[list[str]]
    leakage: Leakage | None
    shortcuts: Shortcuts | None
    shortcut_columns: dict[str, str] = {}  # the heading of each column in `shortcuts`
    notices: list[str]
    findings: list[Problem]
