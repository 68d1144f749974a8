"""Finding and reading YAML files: the shipped ones by name, and users' own by path."""

from pathlib import Path
from typing import Any

from chestlab.errors import ChestlabError, did_you_mean
from chestlab.yaml_files import read_yaml

_SHIPPED = {"recipe": Path(__file__).parents[1] / "recipes", "study": Path(__file__).parents[1] / "studies"}


def shipped(kind: str) -> list[str]:
    return sorted(path.stem for path in _SHIPPED[kind].glob("*.yaml"))


def is_shipped(path: Path) -> bool:
    """Return whether `path`, as `locate` gave it, is one of chestlab's own files."""
    return path.parent in _SHIPPED.values()


def locate(kind: str, name: str, beside: Path = Path()) -> Path:
    if name in shipped(kind):
        return _SHIPPED[kind] / f"{name}.yaml"
    if not (beside / name).is_file():
        raise ChestlabError(
            f"There is no {kind} '{name}'. Give a YAML file, or one of: {', '.join(shipped(kind))}."
            + did_you_mean(name, shipped(kind))
        )
    return beside / name


def read_document(path: Path) -> dict[str, Any]:
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise ChestlabError(f"{path} must hold a YAML mapping of settings, such as `seed: 0`.")
    return document
