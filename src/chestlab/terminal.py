"""Messages and progress bars. Of several processes, only the first speaks."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

from rich.console import Console
from tqdm import tqdm

T = TypeVar("T")


def _is_silent() -> bool:
    return os.environ.get("RANK", "0") != "0"


def say(message: Any, style: str | None = None) -> None:
    """Print text or a rich table. Markup is off, so that users' names stay text."""
    if not _is_silent():
        console = Console(markup=False, highlight=False, emoji=False)
        if not console.is_terminal:
            console.width = 200
        console.print(message, style=style, soft_wrap=isinstance(message, str))


def notify(message: str) -> None:
    say(f"Note: {message}", style="yellow")


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, description, total, leave=False, delay=0.5, disable=True if _is_silent() else None)
