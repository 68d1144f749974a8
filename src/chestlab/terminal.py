"""Messages and progress bars. In a distributed run, only rank 0 prints them."""

import os
import sys
from collections.abc import Iterable, Iterator, Sized
from time import monotonic
from typing import Any, TypeVar

from rich.console import Console
from tqdm import tqdm

T = TypeVar("T")

_BAR = "{l_bar}{bar}| {remaining} left"
_SECONDS_BETWEEN_LINES = 30


def _is_silent() -> bool:
    return os.environ.get("RANK", "0") != "0"


def say(message: Any, style: str | None = None) -> None:
    """Print `message`, which is text or a rich table, in a rich `style`. Brackets in it are not read as markup."""
    if not _is_silent():
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 200
        console.print(message, style=style, soft_wrap=isinstance(message, str))


def notify(message: str) -> None:
    """Print `message` as a highlighted note."""
    say(f"Note: {message}", style="yellow")


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Show how far `items` have got, and the time left, under `description`. Give `total` if they have no length.

    A terminal gets a bar. A log, such as that of a SLURM job, gets a plain line now and then.
    """
    if _is_silent():
        return items
    if sys.stderr.isatty():
        return tqdm(
            items,
            description,
            total,
            leave=False,
            delay=0.5,
            bar_format=_BAR if total or isinstance(items, Sized) else None,
        )
    return _with_lines(items, description, len(items) if isinstance(items, Sized) else total)


def time_left(elapsed: float, done: int, remaining: int) -> str:
    """Return words such as "about 5 min left", if `done` steps took `elapsed` seconds and `remaining` are to come."""
    seconds = elapsed * remaining / done
    if seconds < 90:
        return f"about {max(1, round(seconds))} s left"
    return f"about {seconds / 60:.0f} min left" if seconds < 90 * 60 else f"about {seconds / 3600:.1f} h left"


def _with_lines(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    started = last_line = monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = monotonic()
        if now - last_line >= _SECONDS_BETWEEN_LINES and done != total:
            state = f"{done} done"
            if total and done < total:
                state = f"{done / total:.0%}, {time_left(now - started, done, total - done)}"
            print(f"{description}: {state}", file=sys.stderr, flush=True)
            last_line = now
