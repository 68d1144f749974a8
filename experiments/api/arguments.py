"""Turning the arguments of the commands into paths and nested settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from chestlab.errors import ChestlabError
from chestlab.experiments.config.nesting import flatten, merge, nest, unite
from chestlab.experiments.config.options import by_dotted_key
from chestlab.experiments.distributed.launch import launched_processes

if TYPE_CHECKING:
    from chestlab.datamodules.layouts import Selection
    from chestlab.experiments.api.results import RunResult, SegmenterResult
    from chestlab.experiments.commands.adapt import AdaptResult
    from chestlab.experiments.tuning.outcome import SearchResult

    Stored: TypeAlias = "Location | RunResult | SegmenterResult | AdaptResult | SearchResult"

Location = str | os.PathLike[str]
Locations = Location | Sequence[Location]
LabelNames = Mapping[str, str | Sequence[str] | None]


def overrides_of(settings: Mapping[str, Any] | None, mapping: LabelNames | None, **options: Any) -> dict[str, Any]:
    """Combine the arguments into nested settings. `options` are keyed by the names in `SHORT_NAMES`."""
    from chestlab.experiments.config.named_runs import with_local_runs

    # An alias such as `latest` is looked up once here, so that it is one version for all the runs of a command.
    given = with_local_runs(with_map(unite(nest(by_dotted_key(options)), nest(settings or {})), mapping))
    from_launcher = nest(by_dotted_key({"devices": launched_processes()}))
    return merge(from_launcher, given)


def with_map(settings: dict[str, Any], mapping: LabelNames | None) -> dict[str, Any]:
    """Return the nested `settings` with `mapping` as their `data.map`, if there is one."""
    return unite(settings, {"data": {"map": _meanings(mapping)}}) if mapping else settings


def for_a_model(settings: dict[str, Any], mapping: LabelNames | None) -> tuple["Selection", dict[str, list[str]]]:
    """Return the rows to read, and the model's classes for each label.

    With the key `*`, the mapping renames labels while the data is read, as in `run`.
    """
    from chestlab.datamodules.layouts.label_map import EVERY_OTHER

    if EVERY_OTHER in (mapping or {}):
        return selection_of(with_map(settings, mapping)), {}
    return selection_of(settings), _meanings(mapping)


def selection_of(settings: Mapping[str, Any] | None) -> "Selection":
    """Return the rows to read. A key of `settings` that does not select rows raises a ChestlabError."""
    from chestlab.datamodules.layouts import Selection
    from chestlab.validation import validate

    nested, known = nest(settings or {}), [["data", name] for name in Selection.model_fields]
    if unknown := [key for key in flatten(nested) if key.split(".")[:2] not in known]:
        raise ChestlabError(f"This command has no option --{unknown[0]}. See its --help.")
    return validate(Selection, nested.get("data", {}), "data")


def _meanings(mapping: LabelNames | None) -> dict[str, list[str]]:
    return {name: [ours] if isinstance(ours, str) else list(ours or []) for name, ours in (mapping or {}).items()}


def folder_of(run: "Stored") -> Path:
    """Return the folder of `run`, which is a path, the address of a model on a hub, or a result."""
    from chestlab.experiments.hubs.names import locate_run

    return locate_run(run if isinstance(run, str | os.PathLike) else run.path)


def data_paths(locations: Locations) -> list[Path]:
    """Return the paths of `locations`, among which may be the names of downloaded sets."""
    from chestlab.datamodules.downloads.store import locate

    return list(map(locate, as_paths(locations)))


def as_path(location: Location | None) -> Path | None:
    """Return `location` as a path, or None."""
    return None if location is None else Path(location)


def as_paths(locations: Locations) -> list[Path]:
    """Return one or several `locations` as a list of paths."""
    return [Path(locations)] if isinstance(locations, str | os.PathLike) else list(map(Path, locations))
