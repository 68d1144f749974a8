"""The ways to name a backbone."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from chestlab.component import Component
from chestlab.settings import Settings

RANET = "ranet:"
TIMM_HUB = ("hf-hub:", "hf_hub:", "local-dir:")
TRANSFORMERS = "transformers:"


class Architecture(Settings):
    """What a name on a hub stood for. A stored model holds this, so that loading it needs no network."""

    library: Literal["timm", "transformers"]
    name: str
    config: dict[str, Any]
    ranet: bool = False
    pools_itself: bool = False  # its own pooled features are used, and not the mean of its feature map
    known_as: str | None = None  # its key in `CHEST_MODELS`

    def __str__(self) -> str:
        return (RANET if self.ranet else "") + (self.known_as or self.name)


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return "Architecture" if "library" in value else "Component"
    return type(value).__name__ if isinstance(value, Component | Architecture) else "name"


Source = Annotated[
    Annotated[str, Tag("name")] | Annotated[Component, Tag("Component")] | Annotated[Architecture, Tag("Architecture")],
    Discriminator(_form),
]


def users_class(source: Source) -> Component | None:
    """Return the user's class that `source` names, or None if it names a network of a library.

    `package.module:Name` and `package.module.Name` are short for a `class_path`. timm's tags have no capitals.
    """
    if isinstance(source, str):
        name = source.removeprefix(RANET)
        if name.startswith((*TIMM_HUB, TRANSFORMERS)):
            return None
        return Component(class_path=name) if ":" in name or re.fullmatch(r"[\w.]+\.[A-Z]\w*", name) else None
    return source if isinstance(source, Component) else None


def local_folder(source: Source) -> Path | None:
    """Return the folder of a downloaded model, if `source` names one that exists, and else None."""
    name = str(source).removeprefix(RANET)
    folder = Path(name.partition(":")[2]).expanduser()
    return folder if name.startswith(("local-dir:", TRANSFORMERS)) and folder.is_dir() else None


def without_path(name: Any) -> Any:
    """Return a backbone's name with a local folder's path cut to its last part, which is the same on any machine."""
    folder = isinstance(name, str) and local_folder(name)
    return f"{name.rpartition(':')[0]}:{folder.name}" if folder else name
