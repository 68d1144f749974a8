"""Loading a recipe, with its profile and the user's changes, as a validated `RunConfig`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from chestlab.datamodules.downloads.store import locate as locate_data
from chestlab.errors import ChestlabError
from chestlab.experiments.config.backbone_card import settings_from_checkpoint
from chestlab.experiments.config.backbone_defaults import backbone_defaults
from chestlab.experiments.config.documents import is_shipped, locate, read_document
from chestlab.experiments.config.named_runs import with_addresses, with_local_runs
from chestlab.experiments.config.nesting import merge
from chestlab.experiments.config.schema import OTHER_DATA, RunConfig
from chestlab.validation import validate


def load_config(recipe: str, overrides: Mapping[str, Any] | None = None) -> RunConfig:
    """Load and validate a recipe.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        overrides: Settings that replace the recipe's, nested in the same way.

    Returns:
        The settings of the run. All paths are absolute, so that they work from any folder.

    Raises:
        ChestlabError: If the recipe or its profile does not exist, or a setting is invalid.
    """
    overrides = with_local_runs(overrides or {})
    documents = _with_ancestors(locate("recipe", recipe))
    profile = merge({"profile": "full"}, *documents.values(), overrides)["profile"]
    # A run's config.yaml already has its profile applied, so it offers only that one.
    profiles = {document.get("profile", "full") for document in documents.values()}
    shipped_layers: list[dict[str, Any]] = [{"recipe": Path(recipe).stem}]
    own_layers: list[dict[str, Any]] = []
    for path, document in documents.items():
        sections = document.pop("profiles", None) or {}
        if not isinstance(sections, dict) or not all(isinstance(one, dict | None) for one in sections.values()):
            raise ChestlabError(f"In {recipe}, profiles must map each profile's name to its settings.")
        profiles |= sections.keys()
        layers = shipped_layers if is_shipped(path) else own_layers
        layers += map(with_local_runs, [document, sections.get(str(profile)) or {}])
    if str(profile) not in profiles:
        raise ChestlabError(f"{recipe} has no profile '{profile}', only {', '.join(sorted(profiles))}.")

    settings = merge(*shipped_layers, *own_layers)
    _refuse_dropping_unknown_stages(settings.get("stages"), overrides.get("stages"))
    own = merge(*own_layers, overrides)
    taken_over = settings_from_checkpoint(merge(settings, overrides), own)
    defaults = merge(backbone_defaults(merge(settings, taken_over, own)), taken_over)
    config = validate(RunConfig, merge(*shipped_layers, defaults, *own_layers, overrides))
    checked = config.model_dump()
    if any(stage.leaves_network for stage in config.stages.values()):
        # Training changes the features, so a pretrained lesion output would no longer fit them.
        checked["network"]["lesion_output"] = False
    checked["data"] |= {key: _with_downloads(checked["data"][key]) for key in ("path", *OTHER_DATA)}
    return RunConfig.model_validate(_absolute(checked))


def dump_config(config: RunConfig) -> str:
    """Return `config` as YAML that `load_config` can read back. A fetched model is named by its version."""
    return yaml.safe_dump(with_addresses(config.model_dump(mode="json")), sort_keys=False, allow_unicode=True)


def recipe_names(recipe: str) -> list[str]:
    """Return the names of the built-in recipes that `recipe` is or extends, the nearest first."""
    return [path.stem for path in reversed(_with_ancestors(locate("recipe", recipe))) if is_shipped(path)]


def _with_ancestors(path: Path, descendants: tuple[Path, ...] = ()) -> dict[Path, dict[str, Any]]:
    if path.resolve() in descendants:
        raise ChestlabError(f"{path} extends itself.")
    document = read_document(path)
    parent = document.pop("extends", None)
    if parent is None:
        return {path: document}
    ancestors = _with_ancestors(locate("recipe", str(parent), path.parent), (*descendants, path.resolve()))
    return ancestors | {path: document}


def _refuse_dropping_unknown_stages(stages: Any, changes: Any) -> None:
    if isinstance(stages, dict) and isinstance(changes, dict):
        for name, change in changes.items():
            if change is None and name not in stages:
                raise ChestlabError(f"There is no stage '{name}' to leave out. The recipe has {', '.join(stages)}.")


def _with_downloads(data: Any) -> Any:
    """Replace the name of a downloaded set by its path."""
    if isinstance(data, list):
        return [_with_downloads(one) for one in data]
    return data and locate_data(data.expanduser())


def _absolute(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _absolute(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_absolute(item) for item in value]
    return value.expanduser().absolute() if isinstance(value, Path) else value
