"""Finding and reading recipes and studies: the built-in ones by name, and the user's by path."""

from pathlib import Path
from typing import Any

from chestlab.errors import ChestlabError, did_you_mean
from chestlab.yaml_files import read_yaml

_SHIPPED = {"recipe": Path(__file__).parents[1] / "recipes", "study": Path(__file__).parents[1] / "studies"}


def shipped(kind: str) -> list[str]:
    """Return the names of the built-in files of a `kind`, which is `"recipe"` or `"study"`."""
    return sorted(path.stem for path in _SHIPPED[kind].glob("*.yaml"))


def is_shipped(path: Path) -> bool:
    """Return whether `path`, as `locate` gave it, is one of chestlab's own files."""
    return path.parent in _SHIPPED.values()


def locate(kind: str, name: str, beside: Path = Path()) -> Path:
    """Return the path of a recipe or study.

    Args:
        kind: `"recipe"` or `"study"`.
        name: The name of a built-in one, or a path.
        beside: The folder that a relative path starts from.

    Raises:
        ChestlabError: If there is no such file.
    """
    if name in shipped(kind):
        return _SHIPPED[kind] / f"{name}.yaml"
    if not (beside / name).is_file():
        raise ChestlabError(
            f"There is no {kind} '{name}'. Give a YAML file, or one of: {', '.join(shipped(kind))}."
            + did_you_mean(name, shipped(kind))
        )
    return beside / name


def read_document(path: Path) -> dict[str, Any]:
    """Return the settings in the YAML file at `path`.

    Raises:
        ChestlabError: If the file is not a valid YAML mapping.
    """
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise ChestlabError(f"{path} must hold a YAML mapping of settings, such as `seed: 0`.")
    return document
