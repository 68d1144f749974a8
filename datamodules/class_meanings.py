"""Telling from the names of the classes which one is positive and which are healthy."""

import re
from collections.abc import Sequence

from chestlab.errors import ChestlabError, did_you_mean

_HEALTHY = re.compile(
    r"normal|healthy|controls?|clear|well|benign|unremarkable|neg|negative|absent|false|no|none|0|-|-1|正常|阴性"
    r"|(no|non|not|without|negative for|absence of)[ _-].+|.+[ _-](neg|negative|free|absent)|.+-"
    r"|(normal|healthy)[ _-](controls?|lungs?|chest|cases?|patients?|subjects?)"
)
_POSITIVE = re.compile(r"pos|positive|present|true|yes|abnormal|\+|.+[ _-](pos|positive|present)|.+\+")


def positive_class(classes: Sequence[str], chosen: str | None = None) -> str | None:
    """Return the name of the positive class.

    Args:
        classes: The names of all classes.
        chosen: The user's choice, if there is one.

    Returns:
        The first of these that exists: `chosen`, `covid`, the only class that does not sound healthy, and the only
        class with a name like `positive`. Otherwise None.

    Raises:
        ChestlabError: If `chosen` is not among the classes.
    """
    if chosen is not None and chosen not in classes:
        raise ChestlabError(
            f"The positive class '{chosen}' is not among {', '.join(classes)}.{did_you_mean(chosen, classes)}"
        )
    if chosen or "covid" in classes:
        return chosen or "covid"
    ill = [name for name in classes if not sounds_healthy(name, classes)]
    candidates = ill if len(ill) == 1 else [name for name in ill if _POSITIVE.fullmatch(name.casefold())]
    return candidates[0] if len(candidates) == 1 else None


def sounds_healthy(name: str, classes: Sequence[str]) -> bool:
    """Return whether `name` is a word for healthy, such as `normal`, or negates another of `classes`."""
    negations = {prefix + other.casefold() for other in classes for prefix in ("no", "non", "not")}
    return name.casefold() in negations or _HEALTHY.fullmatch(name.casefold()) is not None
