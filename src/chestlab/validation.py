"""Checking settings, and saying all that is wrong with them at once, in plain words."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from chestlab.errors import ChestlabError, bullet_list, did_you_mean
from chestlab.settings import Settings

S = TypeVar("S", bound=Settings)


def validate(kind: type[S], values: Mapping[str, Any], where: str = "") -> S:
    """Build a group of settings from what the user gave.

    Args:
        kind: The class of the settings.
        values: The settings by name.
        where: The dotted key of the group, which the message puts before each name.

    Raises:
        ChestlabError: If any value is wrong. The message lists every problem.
    """
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for problem in error.errors():
            key = _dotted_key(problem["loc"], values, problem["type"] == "missing")
            problems.setdefault(".".join(filter(None, [where, key])), _in_words(problem, values))
        listed = bullet_list(f"{key}: {words}" if key else words for key, words in problems.items())
        raise ChestlabError(f"Settings that cannot be used:{listed}") from None


def _dotted_key(location: tuple[int | str, ...], values: Any, missing: bool) -> str:
    """Return the key as the user would type it. Pydantic's location also holds the names of a union's types."""
    parts = []
    for part in location:
        if isinstance(values, Mapping) and part in values:
            parts.append(str(part))
            values = values[part]
    return ".".join([*parts, str(location[-1])] if missing else parts)


def _in_words(problem: Mapping[str, Any], values: Mapping[str, Any]) -> str:
    match problem["type"]:
        case "extra_forbidden":
            key = str(problem["loc"][-1])
            hint = did_you_mean(key, _known_keys(Settings) - {key})
            return f"no such setting here.{hint}"
        case "no_kind":
            stages = [name for name, stage in values["stages"].items() if isinstance(stage, dict) and "kind" in stage]
            return f"no such stage; the recipe has {', '.join(stages) or 'none'}. {problem['msg']}"
        case "value_error":
            return f"{problem['ctx']['error']}."
        case "missing":
            return "is required."
        case "model_type" | "model_attributes_type":
            return f"is a group of settings, not {problem['input']!r}."
    return f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r}."


def _known_keys(kind: type[Settings]) -> set[str]:
    return set(kind.model_fields).union(*map(_known_keys, kind.__subclasses__()))
