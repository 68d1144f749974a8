"""Errors that users see as a message and not as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ChestlabError(ValueError):
    """Something the user can put right. The message says what was found and what to do."""


class DataChangedError(ChestlabError):
    """Files are no longer what they were when the command first read them."""

    @classmethod
    def of(cls, files: Iterable[object]) -> "DataChangedError":
        """Return the error with a message that names the changed `files`."""
        return cls(
            f"These files were changed or deleted after the command first read them: {some_of(map(str, files))}. "
            "Nothing was made from their new content. Put them back and repeat the command, or choose another --out."
        )


class ReportedByLeader(Exception):
    """Ends a process of a distributed run silently, because rank 0 prints the same error."""


class ProcessFailed(RuntimeError):
    """A process that chestlab started has ended with `exit_code`, after an error that it printed or a signal."""

    def __init__(self, exit_code: int) -> None:
        super().__init__(f"The run's processes ended with exit code {exit_code}. Their output has the cause.")
        self.exit_code = exit_code


def bullet_list(items: Iterable[str]) -> str:
    """Return `items` as an indented list to append to a message, each on a new line."""
    return "".join(f"\n  - {item}" for item in items)


def some_of(items: Iterable[str], most: int = 5) -> str:
    """Join the first `most` of `items` with commas, and say how many more there are."""
    names = list(items)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the one of `choices` closest to `word`, or an empty string if none is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{close[0]}'?" if close else ""


class Concern(str):
    """A notice that affects how far the results can be trusted. The report's verdict repeats such notices."""
