"""Where a data set is and how it is read, and the YAML file that lists several."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from chestlab.datamodules.downloads.store import locate
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.readers import Preprocessing
from chestlab.errors import ChestlabError
from chestlab.validation import validate
from chestlab.yaml_files import read_yaml

_EXAMPLE = "sets:\n  children: {path: kermany, map: {PNEUMONIA: ill, NORMAL: healthy}}"


class DataSet(Selection):
    """One entry of a sets.yaml: a path, and any of the `data` settings that choose and label its images."""

    path: Path = Field(description="A folder, a manifest or a downloaded set. A relative path starts at the sets.yaml")
    site: str | None = Field(
        default=None, description="The site of all its images; by default its own sites, or else its name"
    )
    credit: str | None = Field(default=None, description="Who made the set, and under which licence")

    @property
    def selection(self) -> Selection:
        """The settings that `find_samples` takes."""
        return Selection(**{name: getattr(self, name) for name in Selection.model_fields})

    def beneath(self, folder: Path) -> Self:
        """Return a copy whose relative path starts at `folder`, unless the path names a downloaded set."""
        return self.model_copy(update={"path": locate(self.path.expanduser(), folder)})

    def with_defaults(self, defaults: Selection) -> Self:
        """Return a copy that takes from `defaults` the settings, columns and filters that it does not give itself."""
        changes = {name: value for name, value in defaults if name not in self.model_fields_set}
        changes["columns"] = defaults.columns.model_copy(update=self.columns.named)
        changes["where"] = defaults.where | self.where
        return self.model_copy(update=changes)


def is_sets_file(path: Path) -> bool:
    """Return whether `path` names a YAML file, which is taken for a list of sets."""
    return path.suffix.lower() in (".yaml", ".yml") and not path.is_dir()


def read_sets_file(path: Path) -> dict[str, DataSet]:
    """Read the sets.yaml at `path`.

    Returns:
        Each set by its name, in the file's order, with paths that start at the file's folder.

    Raises:
        ChestlabError: If the file is missing, or does not describe at least one set.
    """
    if not path.is_file():
        raise ChestlabError(f"{path} does not exist. Expected a YAML file that lists sets, such as:\n{_EXAMPLE}")
    document = read_yaml(path)
    if not isinstance(document, dict) or not isinstance(document.get("sets"), dict) or not document["sets"]:
        raise ChestlabError(f"{path} must list its sets by name under `sets`, such as:\n{_EXAMPLE}")
    if others := sorted(document.keys() - {"sets"}):
        raise ChestlabError(
            f"{path} can hold only `sets`, but has `{others[0]}`. Indent it under the set that it is for."
        )
    try:
        return {name: _described(name, entry).beneath(path.parent) for name, entry in document["sets"].items()}
    except ChestlabError as error:
        raise ChestlabError(f"In {path}: {error}") from None


def _described(name: str, entry: Any) -> DataSet:
    if not re.search(r"\w", name) or "/" in name:
        raise ChestlabError(f"'{name}' cannot name a set. A name needs a letter or a digit, and has no slash.")
    values = entry if isinstance(entry, dict) else {"path": entry}
    if for_all := sorted(values.keys() & Preprocessing.model_fields.keys()):
        raise ChestlabError(
            f"sets.{name}.{for_all[0]} cannot differ between sets, because a model reads every image in one way. "
            f"Give it as --data.{for_all[0]}."
        )
    if values.get("path") in (None, ""):
        raise ChestlabError(f"sets.{name} needs a path, which is a folder of images or a manifest.")
    return validate(DataSet, values | {"path": _as_path(values["path"])}, f"sets.{name}")


def _as_path(value: Any) -> Any:
    return str(value) if isinstance(value, int) else value  # a folder named 2024
