"""Summing up what the readers had to say about many files."""

from collections import Counter
from collections.abc import Iterable


class Notes:
    """Collects the readers' notes, and merges equal ones into one notice. A note is a sentence with `{files}` in it."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, file: str, notes: Iterable[str]) -> None:
        """Record that each of `notes` applies to `file`. Empty notes are ignored."""
        for note in filter(None, notes):
            self._counts[note] += 1
            self._examples.setdefault(note, file)

    def notices(self) -> list[str]:
        """Return each different note once, with the number of its files and one example."""
        return [note.replace("{files}", self._files(note)) for note in self._counts]

    def _files(self, note: str) -> str:
        count, example = self._counts[note], self._examples[note]
        return f"1 file ({example})" if count == 1 else f"{count:,} files (such as {example})"
