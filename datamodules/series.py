"""Putting a CT series together again after an anonymiser gave each slice its own series UID, or none."""

from collections import defaultdict
from collections.abc import Sequence


def rejoined_series(series: Sequence[str], stacks: Sequence[str], positions: Sequence[float]) -> list[str]:
    """Give lone slices that form one stack that stack's name as their series.

    Args:
        series: Each image's series, or an empty string.
        stacks: Equal for slices with the same patient, study, series number and geometry; empty for other images.
        positions: Along the stack.

    Returns:
        Each image's series. One that has slices at several positions stays as it is, and so do slices whose positions
        mostly repeat, since those are several scans with the same tags.
    """
    spans, lone = defaultdict(set), defaultdict(list)
    for name, position in zip(series, positions, strict=True):
        spans[name].add(position)
    for row, (name, stack) in enumerate(zip(series, stacks, strict=True)):
        if stack and (not name or len(spans[name]) == 1):
            lone[stack].append(row)
    joined = list(series)
    for stack, rows in lone.items():
        slices = {(series[row] or row, positions[row]) for row in rows}  # duplicates of a file count once
        if len(slices) > 1 and len({position for _, position in slices}) > 0.9 * len(slices):
            for row in rows:
                joined[row] = stack
    return joined
