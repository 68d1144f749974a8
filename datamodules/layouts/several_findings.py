"""Reading several findings for an image: as `A|B`, as a column for each finding, or as a row for each."""

from collections import Counter, defaultdict
from pathlib import Path

from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.datamodules.layouts.columns import state_of
from chestlab.datamodules.layouts.entries import NO_LABEL, Entries, Entry
from chestlab.datamodules.layouts.labels import count_rows, findings_in, matching_classes
from chestlab.datamodules.layouts.majority import Votes, findings_of_majority
from chestlab.datamodules.layouts.selection import Selection
from chestlab.datamodules.layouts.vocabulary import is_placeholder, mostly
from chestlab.datamodules.samples import class_key, class_names
from chestlab.errors import ChestlabError, some_of

MAX_FINDINGS = 200
_FEWEST_REPEATED, _LEAST_SHARE = 3, 0.05  # if fewer images have two labels, those are more likely mistakes or remarks
_POLICIES = {
    "unknown": "left out of the loss and the figures",
    "present": "taken as present",
    "absent": "taken as absent",
}


def has_several_findings(entries: Entries, rows: list[Entry], selection: Selection) -> bool:
    """Return whether the labels of `rows` are findings, of which an image can have several, and not classes.

    `selection` decides if it says so. Otherwise it is inferred from the columns of `entries` and from the labels.
    """
    if selection.findings is not None or selection.target:
        return bool(selection.findings)
    if any(roles.findings for roles in entries.roles.values()):
        return True
    known, wanted = {class_key(row.label) for row in entries.rows}, selection.classes
    if wanted and (len(wanted) < 2 or any(sounds_healthy(name, wanted) or "|" in name for name in wanted)):
        return False  # the wanted labels are classes, of which each chosen image has one
    labels = defaultdict(set)
    for row in rows:
        labels[row.image, row.reader].update([row.label] if row.label else [])
    repeated = [names for names in labels.values() if len(names) > 1]
    contradict = mostly(any(sounds_healthy(name, list(names)) for name in names) for names in repeated)
    by_rows = len(repeated) >= max(_FEWEST_REPEATED, _LEAST_SHARE * len(labels)) and not contradict
    counts = Counter(row.label for row in rows if row.label)
    several = [label for label in counts if len(findings_in(label, known)) > 1]
    # A bar or a list is a format for findings, but `COVID-19, ARDS` in a few rows is just how people write.
    is_format = any("|" in label or label.startswith("[") for label in several)
    return by_rows or is_format or sum(counts[label] for label in several) > _LEAST_SHARE * counts.total()


def rows_with_findings(
    manifest: Path, entries: Entries, rows: list[Entry], selection: Selection, notices: list[str]
) -> tuple[list[Entry], list[str]]:
    """Label each row with all findings of its image. Unusable rows are recorded in `entries`.

    Args:
        manifest: The file, for messages.
        entries: All of its rows.
        rows: The rows to label.
        selection: Which findings to use, and what uncertain and blank cells count as.
        notices: A list to which any notice is appended.

    Returns:
        The rows that have a label, and the names of the findings.

    Raises:
        ChestlabError: If a wanted finding is missing, or there are fewer than two or more than `MAX_FINDINGS`.
    """
    known = {class_key(row.label) for row in entries.rows}
    rows = [row for row in rows if _has_valid_states(row, entries, selection.classes)]
    said = [_said_in(row, entries, known) for row in rows]
    spelling = class_names(name for states in said for name in states)
    if unlabelled := [row for row, states in zip(rows, said, strict=True) if not states]:
        notices.append(f"Left out {count_rows(len(unlabelled))} of the manifest without a label.")
        entries.left_out.extend((row, NO_LABEL) for row in unlabelled)
    seen = {spelling[name] for states in said for name, state in states.items() if state == "present"}
    findings = {name for name in seen if not sounds_healthy(name, list(seen))}
    findings = matching_classes(manifest, findings, selection.classes) if selection.classes else findings
    if not 2 <= len(findings) <= MAX_FINDINGS:
        raise ChestlabError(
            f"Several findings for an image need from 2 to {MAX_FINDINGS} findings, and {manifest} gives "
            f"{len(findings)}: {some_of(sorted(findings))}. --data.columns.label names one column of classes."
        )

    policy = {"uncertain": selection.uncertain, "blank": selection.unmentioned}
    votes: dict[tuple[str, ...], Votes] = defaultdict(set)
    for row, states in zip(rows, said, strict=True):
        votes[row.image] |= {(row.reader, spelling[name], policy.get(state, state)) for name, state in states.items()}
    kept = [row for row, states in zip(rows, said, strict=True) if states]
    for row in kept:
        row.label = findings_of_majority(votes[row.image], findings)
    notices.append(f"An image can have several of {len(findings)} findings: {some_of(sorted(findings), 15)}.")
    for state, option in [("uncertain", "uncertain"), ("blank", "unmentioned")]:
        if count := sum(one == state and spelling[name] in findings for states in said for name, one in states.items()):
            notices.append(f"{count} {state} values are {_POLICIES[policy[state]]}. --data.{option} decides otherwise.")
    return kept, sorted(findings)


def _has_valid_states(row: Entry, entries: Entries, wanted: list[str] | None) -> bool:
    """Whether each wanted finding's cell can be read. If not, the row is recorded as bad."""
    for place in entries.roles[row.sheet].findings:
        heading, cell = row.sheet.header[place], row.cells[place]
        if not state_of(cell) and (not wanted or class_key(heading) in map(class_key, wanted)):
            entries.bad.append((row, f"{heading} is '{cell}', but a finding is 1, 0, -1 or blank"))
            return False
    return True


def _said_in(row: Entry, entries: Entries, known: set[str]) -> dict[str, str]:
    """For each finding that the row speaks of: present, absent, uncertain or blank."""
    roles = entries.roles[row.sheet]
    if columns := roles.findings or roles.one_hot:
        return {row.sheet.header[p].replace("|", "/").rstrip("?"): state_of(row.cells[p]) for p in columns}
    names = [] if is_placeholder(row.label) else findings_in(row.label, known)
    return {name.rstrip("? "): "uncertain" if name.endswith("?") else "present" for name in names if name.rstrip("? ")}
