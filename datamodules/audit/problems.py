"""Describing in plain sentences the problems that an audit's figures reveal."""

import math
from collections.abc import Iterator
from typing import Any

from chestlab.datamodules.audit.columns import TOGETHER, column_title

_SHORTCUT_MARGIN = 0.15  # above chance
_LEAK_MARGIN = 0.10  # between a random and a grouped split


def list_problems(audit: dict[str, Any], of_sites: list[str]) -> list[dict[str, str]]:
    """Return the problems of an audit, each as its `kind` and a `text` for the user.

    Args:
        audit: The content of audit.json.
        of_sites: The warnings from `site_gives_away`, which are listed among them.
    """
    found = [
        *_of_files(audit),
        *_of_sets(audit),
        *(("source", text) for text in of_sites),
        *_of_labels(audit, of_sites),
    ]
    return [{"kind": kind, "text": text} for kind, text in found]


def _of_sets(audit: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for pair in audit["shared_between_sets"]:
        first, second = pair["sets"]
        if pair["duplicates"][0]:
            yield (
                "shared_between_sets",
                f"{first} and {second} share images: {pair['duplicates'][0]} in {first}, and "
                f"{pair['duplicates'][1]} in {second}.",
            )


def _of_files(audit: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if count := len(audit["unreadable"]):
        yield "unreadable", f"{_many(count, 'file')} cannot be read. A run refuses to start until that is mended."
    if count := len(audit["conflicting_labels"]):
        yield "conflicting_labels", f"The same image has different labels in {_many(count, 'case')}."
    if count := len(audit["given_split_leaks"]):
        yield (
            "given_split_leaks",
            f"The given split puts a patient or an image in two splits in {_many(count, 'case')}. "
            "A run keeps the test set whole and leaves their other images unused.",
        )
    if sets := audit["duplicates"]:
        yield (
            "duplicates",
            f"{sum(map(len, sets))} images are exact or near duplicates, in {_many(len(sets), 'set')}. "
            "A grouped split keeps each set in one split.",
        )
    if count := len(audit["shared_with_second_set"]):
        yield (
            "shared_with_second_set",
            f"The second set also holds {_many(count, 'image')} of this one, or very similar ones.",
        )


def _of_labels(audit: dict[str, Any], of_sites: list[str]) -> Iterator[tuple[str, str]]:
    counts, leakage, shortcuts = audit["counts"], audit["leakage"], audit["shortcuts"]
    if shortcuts is None:
        return
    chance = shortcuts["chance"]
    noise = 3 * math.sqrt(chance * (1 - chance) / counts["groups"])  # small sets beat chance by luck
    if leakage["random"] - leakage["grouped"] > _LEAK_MARGIN and leakage["random"] > chance + noise:
        yield (
            "leakage",
            f"A random split leaks: looking up the nearest thumbnail scores {leakage['random']:.0%} on it, "
            f"and {leakage['grouped']:.0%} on a grouped split. Figures from a random split are inflated.",
        )
    for kind, what in [("border", "The image border alone"), ("file_properties", "Size and file format alone")]:
        if shortcuts[kind] > chance + max(_SHORTCUT_MARGIN, noise):
            yield (
                kind,
                f"{what} can tell the class {shortcuts[kind]:.0%} of the time, against {chance:.0%} by chance. "
                "A model can score that much without looking at the lungs.",
            )
    headings = audit["shortcut_columns"]
    telling = [key for key in [*headings, TOGETHER] if shortcuts.get(key, 0) > chance + max(_SHORTCUT_MARGIN, noise)]
    for key in [key for key in telling if key != TOGETHER] or telling:
        if key != "site" or not of_sites:
            yield (
                "column",
                f"The class can be told {shortcuts[key]:.0%} of the time from {column_title(key, headings)} alone, "
                f"against {chance:.0%} by chance. A model can learn that in place of the disease.",
            )


def _many(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
