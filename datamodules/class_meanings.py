"""Which class is the positive one, where the names settle it."""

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
    """The chosen class; else `covid`; else the only one that is not healthy, or is called positive. Else None."""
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
    negations = {prefix + other.casefold() for other in classes for prefix in ("no", "non", "not")}
    return name.casefold() in negations or _HEALTHY.fullmatch(name.casefold()) is not None
