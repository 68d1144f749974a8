"""Deciding which of a manifest's labels are classes, and which rows have one."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from chestlab.datamodules.findings import NO_FINDING
from chestlab.datamodules.layouts.entries import NO_LABEL, Entries, Entry, is_blank
from chestlab.datamodules.layouts.vocabulary import is_placeholder
from chestlab.datamodules.samples import class_key, class_names, whole_number
from chestlab.datamodules.skipped import SKIP_ADVICE
from chestlab.errors import ChestlabError, did_you_mean, some_of

_UNCERTAIN = "-1"
_MANY_CLASSES = 20
_MINUS = str.maketrans("\u2212\u2013", "--")


def name_classes(rows: list[Entry]) -> None:
    """Change the label of each of `rows` to one spelling of its class, or to an empty string if it is blank.

    A dash is blank too, unless another label is a plus.
    """
    written = {row.label for row in rows}
    has_plus = any(re.fullmatch(r"\++", label) for label in written)
    tidy = {}
    for label in written:
        signed = whole_number(label.translate(_MINUS)) if re.fullmatch(r"\W[\d.,]*", label) else whole_number(label)
        tidy[label] = "" if is_blank(label) and not (has_plus and signed == "-") else signed
    names = class_names(tidy.values())
    for row in rows:
        row.label = names[tidy[row.label]]


def labelled_rows(
    manifest: Path,
    entries: Entries,
    rows: list[Entry],
    wanted: Sequence[str] | None,
    notices: list[str],
    skip_bad: bool,
) -> list[Entry]:
    """Return the rows that have exactly one class, and record the others in `entries` as left out.

    Args:
        manifest: The file, for messages.
        entries: All of its rows.
        rows: The rows to choose from.
        wanted: The classes to keep, or None for all. A label named here is a class, whatever it looks like.
        notices: A list to which any notice is appended.
        skip_bad: Leave out rows with several findings instead of refusing them.

    Raises:
        ChestlabError: If no row has a class, a wanted class is missing, most labels differ, or rows have several
            findings.
    """
    if unlabelled := [entries.place(row) for row in rows if not row.label]:
        notices.append(
            f"Left out {count_rows(len(unlabelled))} of the manifest without a label: lines {some_of(unlabelled)}."
        )
    counts = Counter(row.label for row in rows if row.label)
    if not counts:
        raise ChestlabError(f"{manifest} lists no labelled images. --data.columns.label names the column of labels.")
    everywhere = {class_key(row.label) for row in entries.rows}
    chosen = set() if wanted is None else matching_classes(manifest, set(counts), wanted)
    several = [label for label in counts if len(findings_in(label, everywhere)) > 1 and label not in chosen]
    undecided = [label for label in counts if is_placeholder(label) and label not in chosen]
    uncertain = [_UNCERTAIN] if _UNCERTAIN in counts.keys() - chosen and _marks_doubt(everywhere) else []
    for labels, kind in [(undecided, "marked as"), (uncertain, "marked as uncertain with")]:
        if labels:
            notices.append(f"Left out {count_rows(sum(counts[one] for one in labels))} {kind} {some_of(labels, 3)}.")
    single = counts.keys() - {*several, *undecided, *uncertain}
    if several:
        found = f"{count_rows(sum(counts[one] for one in several))} with several findings, such as {several[0]}"
        if wanted is None and not skip_bad:
            raise ChestlabError(
                f"{manifest} has {found}, but here an image can have only one class. {SKIP_ADVICE} "
                f"To train a model of several findings, add --data.findings true. {_advice(counts, single)}"
            )
        notices.append(f"Left out {found}.")
    if not (kept := chosen or single):
        raise ChestlabError(f"{manifest} lists no labelled images, only {some_of(counts)}.")
    if wanted is None and len(kept) > max(_MANY_CLASSES, counts.total() / 2):
        raise ChestlabError(
            f"Most labels in {manifest} differ, so they are no classes: {some_of(sorted(kept), 3)}. "
            f"Name another column with --data.columns.label, or the classes with --data.classes."
        )
    reasons = {"": NO_LABEL}
    if wanted is None:
        reasons |= {label: f"'{label}' is no class" for label in undecided + uncertain}
        reasons |= {label: f"'{label}' lists several findings" for label in several}
    entries.left_out.extend((row, reasons[row.label]) for row in rows if row.label in reasons)
    return [row for row in rows if row.label in kept]


def matching_classes(data: Path | str, present: set[str], wanted: Sequence[str]) -> set[str]:
    """Return the labels in `present` that `wanted` names, in any spelling. `data` names the set in messages.

    Raises:
        ChestlabError: If a wanted class is not present.
    """
    by_key = {class_key(label): label for label in present}
    for name in wanted:
        if class_key(name) not in by_key:
            found = some_of(sorted(present), 30)
            raise ChestlabError(f"{data} has no class '{name}', only {found}.{did_you_mean(name, present)}")
    return {by_key[class_key(name)] for name in wanted}


def count_rows(count: int) -> str:
    """Return `count` in words for a message: `1 row` or `3 rows`."""
    return "1 row" if count == 1 else f"{count} rows"


def _marks_doubt(labels: set[str]) -> bool:
    """Return whether -1 means uncertain, as in CheXpert. Without 0 it is the negative class, and beside -2 a grade."""
    return "0" in labels and bool({"1", "+1"} & labels) and "-2" not in labels


def findings_in(label: str, labels: set[str]) -> list[str]:
    """Split `label` into the findings that it lists. A label that lists only one is returned whole.

    A comma, plus or slash may be part of a name, so it separates only findings that also occur alone, which means that
    their `class_key` is in `labels`.
    """
    if re.fullmatch(r"\[.*\]", label):  # a list, as pandas writes it
        return [name.strip("'\" ") for name in label[1:-1].split(",") if name.strip()] or [NO_FINDING]
    if re.search(r"\w\W*[|;]\W*\w", label):
        return [name.strip() for name in re.split(r"[|;]", label)]
    parts = [part.strip() for part in re.split(r"[,+&/]| and ", label)]
    return parts if all(class_key(part) in labels and part and not part.isdigit() for part in parts) else [label]


def _advice(counts: Counter[str], single: set[str]) -> str:
    common = [label for label, _ in counts.most_common() if label in single and "," not in label][:3]
    if len(common) < 2:
        return "Add a column with one class for each image, and name it with --data.columns.label."
    return f'To use the images that have just one of some findings, name them: --data.classes "{",".join(common)}"'
