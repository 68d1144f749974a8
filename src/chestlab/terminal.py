"""Messages and progress bars. In a distributed run, only rank 0 prints them."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

from rich.console import Console
from tqdm import tqdm

T = TypeVar("T")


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
    """Wrap `items` in a progress bar named `description`. Give `total` if they have no length."""
    return tqdm(items, description, total, leave=False, delay=0.5, disable=True if _is_silent() else None)
