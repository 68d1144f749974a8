"""The rows and files that `data.skip_bad` leaves out."""

from collections.abc import Sequence
from typing import NamedTuple

from chestlab.errors import ChestlabError

SKIP_ADVICE = "To go on without them, add --data.skip_bad true."


class BadRowsError(ChestlabError):
    """A manifest has rows that cannot be used."""


class Skipped(NamedTuple):
    """A row of `skipped.csv`."""

    data: str  # the manifest or the folder
    line: str  # of the manifest; empty for a folder
    path: str
    label: str
    reason: str = ""


def skipped_notices(skipped: Sequence[Skipped], noun: str) -> list[str]:
    """Return a notice that counts the `skipped`, or none if it is empty. `noun` is `row` or `file`."""
    if not skipped:
        return []
    count = f"1 {noun}" if len(skipped) == 1 else f"{len(skipped)} {noun}s"
    return [f"--data.skip_bad left out {count}. The first: {skipped[0].reason}."]
