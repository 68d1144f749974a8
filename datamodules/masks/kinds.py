"""How the folders, columns and files of masks are named."""

import re
from typing import NamedTuple


class MaskKind(NamedTuple):
    """How the masks of one structure are named."""

    folders: str  # a pattern for the names of their folders
    headings: str  # a pattern for the `heading_key` of their column
    ending: str  # a pattern for the end of a mask's name, if it lies beside its image
    parts: tuple["MaskKind", ...] = ()  # the kinds that together make one mask, if no file has the whole


def _one_lung(side: str) -> MaskKind:
    return MaskKind(
        rf"{side}[ _-]?(lung[ _-]?)?masks?",
        rf"({side}(lung)?mask|(lung)?mask{side}(lung)?)(path|file|filename)?s?",
        f"[_-]{side}([_-]lung)?[_-]mask",
    )


LUNGS = MaskKind(
    r"((lungs?|manual)[ _-]?)?masks?|seg-lungs.*",
    r"(lungs?)?mask(path|file|filename)?s?",
    "[_-]mask",
    (_one_lung("left"), _one_lung("right")),
)
LESIONS = MaskKind(r"infection[ _-]?masks?", r"(infection|lesion)mask(path|file|filename)?s?", "[_-]infection[_-]mask")


def names_masks(key: str) -> bool:
    """Return whether the column whose `heading_key` is `key` names masks of any kind."""
    return any(re.fullmatch(kind.headings, key) for kind in (LUNGS, *LUNGS.parts, LESIONS))
