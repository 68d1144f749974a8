"""Merging nested settings, and converting them to and from dotted keys."""

from collections.abc import Mapping
from typing import Any

from chestlab.errors import ChestlabError
from chestlab.yaml_files import MAX_DEPTH


def merge(base: Mapping[str, Any], *overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with each of `overrides` applied in turn.

    Mappings are merged key by key. Any other value, and the class `tree`, is replaced whole.
    """
    result = dict(base)
    for override in overrides:
        for key, value in override.items():
            old = result.get(key)
            both_mappings = isinstance(old, Mapping) and isinstance(value, Mapping) and key != "tree"
            result[key] = merge(result[key], value) if both_mappings else value
    return result


def nest(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested mappings, so that `{"a.b": 1}` becomes `{"a": {"b": 1}}`.

    A later key overrides an earlier one, which a study's variants rely on.

    Raises:
        ChestlabError: If a key is nested too deeply.
    """
    result: dict[str, Any] = {}
    for key, value in dotted.items():
        if str(key).count(".") > MAX_DEPTH:
            raise ChestlabError(f"A dotted key is nested more than {MAX_DEPTH} deep, which is the limit.")
        for part in reversed(str(key).split(".")):
            value = {part: value}
        result = merge(result, value)
    return result


def unite(first: Mapping[str, Any], second: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Merge two groups of settings, neither of which may override the other.

    Args:
        first: Nested settings.
        second: More nested settings.
        prefix: The dotted path of both, for the error message.

    Raises:
        ChestlabError: If they give one setting different values.
    """
    result = dict(first)
    for key, value in second.items():
        old = result.setdefault(key, value)
        if isinstance(old, Mapping) and isinstance(value, Mapping) and key != "tree":
            result[key] = unite(old, value, f"{prefix}{key}.")
        elif old is not value and old != value:
            raise given_twice(f"{prefix}{key}", old, value)
    return result


def given_twice(name: str, first: object, second: object) -> ChestlabError:
    """Return the error for the setting `name` when its values `first` and `second` cannot be combined."""
    first, second = ("null" if value is None else value for value in (first, second))
    return ChestlabError(f"{name} is given twice, as {first} and as {second}. It takes one value, so remove one.")


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return `nested` as a flat mapping with dotted keys, each starting with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
