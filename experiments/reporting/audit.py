"""`chestlab audit`: audit.json, audit.html and a summary in the terminal."""

from pathlib import Path

import numpy as np
from PIL import Image
from rich.table import Table

from chestlab.datamodules.audit.checks import audit_images
from chestlab.datamodules.audit.columns import TOGETHER, column_title
from chestlab.datamodules.audit.result import AuditResult
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.sets import Data, as_paths, find_sets, find_sets_to_audit, places_of
from chestlab.experiments.reporting.rendering import image_url, write_page
from chestlab.experiments.store.skipped_rows import write_skipped
from chestlab.ownership import check_outside_data, check_replaceable, locked, staged
from chestlab.storage import write_json
from chestlab.terminal import notify, say

PREVIEW = Preprocessing(image_size=96)
_SETS_SHOWN, _DUPLICATES_SHOWN, _SAMPLES_SHOWN, _PAIRS_SHOWN = 60, 6, 20, 6


def write_audit(data: Data, out: Path, against: Path | None = None, selection: Selection | None = None) -> AuditResult:
    """Audit a set, write audit.json and audit.html, and print a summary.

    Args:
        data: The set or sets.
        out: The output folder.
        against: A second set, to look for images that are in both.
        selection: Which rows and columns to read.

    Returns:
        The contents of audit.json.

    Raises:
        ChestlabError: If the data cannot be read, or `out` is inside it or holds files that the user changed.
    """
    check_replaceable([out / "audit.html", out / "audit.json"])
    selection = selection or Selection()
    table = find_sets_to_audit(data, selection)
    check_outside_data(out, places_of(data, (sample.path for sample in table.samples)))
    check_outside_data(out, places_of(against) if against else [])
    # The second set's ids are not used.
    for_other = Selection(patient_ids="shared", skip_bad=selection.skip_bad)
    other_table = against and find_sets(against, for_other, labelled=False)
    images = load_images(table, PREVIEW, allow_unreadable=True).with_one_label()
    if not table.label_kind.are_classes:
        table.notices.append(f"The audit takes each image's {table.label_kind.stratum} as its class.")
    others = load_images(other_table, PREVIEW, allow_unreadable=True) if other_table else None
    audit = audit_images(images, others)
    result = AuditResult(**audit.content)

    shared = np.flatnonzero(audit.matches >= 0)[:_SETS_SHOWN]
    with locked(out), staged(out) as staging:
        write_page(
            staging / "audit.html",
            "audit.html",
            name=table.name if table.sets else as_paths(data)[0].resolve().name,
            audit=audit.content,
            columns=_column_scores(result),
            sheets={name: _sheet(images, name) for name in images.classes[:_SETS_SHOWN] or [""] if len(images)},
            duplicates=[
                [_tile(images, row) for row in rows[:_DUPLICATES_SHOWN]] for rows in audit.duplicate_rows[:_SETS_SHOWN]
            ],
            similar=[
                [_tile(images, row) for row in rows[:_DUPLICATES_SHOWN]] for rows in audit.similar_rows[:_SETS_SHOWN]
            ],
            shared=[[_tile(images, row), _tile(others, audit.matches[row])] for row in shared] if others else [],
            overlaps={
                " and ".join(one.sets): [[_tile(images, row) for row in pair] for pair in one.rows[:_PAIRS_SHOWN]]
                for one in audit.overlaps
            },
        )
        write_json(staging / "audit.json", audit.content)
        write_skipped(out, images.skipped if others is None else images.skipped + others.skipped)
    _print_summary(result)
    if against and not len(shared):
        say(f"No image is shared with {against}.")
    say(f"Report: {out / 'audit.html'}")
    return result


def _tile(images: ImageSet, row: int) -> dict[str, str]:
    facts = images.rows.iloc[row]
    image = image_url(Image.fromarray(images.pixels([row])[0]))
    return {"image": image, "path": facts["path"], "label": facts["label"], "split": facts["split"]}


def _sheet(images: ImageSet, label: str) -> list[dict[str, str]]:
    members = np.flatnonzero(images.rows["label"] == label)
    return [_tile(images, part[0]) for part in np.array_split(members, min(_SAMPLES_SHOWN, len(members)))]


def _column_scores(audit: AuditResult) -> dict[str, float]:
    scores = audit.shortcuts.model_dump(exclude_none=True) if audit.shortcuts else {}
    keys = [key for key in [*audit.shortcut_columns, TOGETHER] if key in scores]
    return {column_title(key, audit.shortcut_columns): scores[key] for key in keys}


def _print_overlaps(audit: AuditResult) -> None:
    say("Images by set: " + ", ".join(f"{count} {name}" for name, count in audit.counts.by_set.items()))
    if not audit.shared_between_sets:
        say("No two sets share an image.")
        return
    table = Table("Sets", "Duplicates in each", "Very similar in each", box=None)
    for pair in audit.shared_between_sets:
        table.add_row(*(f"{first} and {second}" for first, second in (pair.sets, pair.duplicates, pair.similar)))
    say(table)


def _print_summary(audit: AuditResult) -> None:
    counts = audit.counts
    classes = ", ".join(f"{count} {name}" for name, count in counts.by_class.items()) or "no labels"
    say(f"{audit.layout}: {counts.images} images ({classes})", "bold")
    say(f"{counts.groups} groups; a grouped split keeps together {audit.kept_together}.")
    if audit.similar:
        say(f"Sets of very similar images, which are not duplicates but are kept together: {len(audit.similar)}.")
    for notice in audit.notices:
        notify(notice)
    if audit.leakage and (shortcuts := audit.shortcuts):
        say(
            f"Without seeing the lungs: border {shortcuts.border:.0%}, file properties "
            f"{shortcuts.file_properties:.0%}, chance {shortcuts.chance:.0%}. Nearest thumbnail: "
            f"{audit.leakage.random:.0%} on a random split, {audit.leakage.grouped:.0%} on a grouped one."
        )
        if columns := _column_scores(audit):
            say(f"From the table alone: {'; '.join(f'{title} {score:.0%}' for title, score in columns.items())}.")
    else:
        say("Leakage and shortcuts were not measured: that takes two classes, and five groups of each.")
    if len(counts.by_set) > 1:
        _print_overlaps(audit)
    for finding in audit.findings:
        say(f"! {finding.text}", "red")
    for path, reason in list(audit.unreadable_reasons.items())[:20]:
        say(f"  - {path} {reason}")
    if not audit.findings:
        say("No problems found.", "green")
